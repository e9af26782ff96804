"""Makes up the turns of the policy for the episode that `preview` plays."""

from collections.abc import Sequence
from typing import Any

from trainer.data import Row
from trainer.data.rendering import Renderer
from trainer.environments.protocol import Description
from trainer.preview.scoring import correct_response

PLAIN_REPLIES = ("1", "yes", "I do not know.")
EXAMPLES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}, "null": None}


def first_call(description: Description, renderer: Renderer) -> str | None:
    """Return a call of the first tool as the template writes it, or None if there is none that is safe to make."""
    if not (description.tools and description.replay):
        return None
    function = description.tools[0]["function"]
    parameters = function.get("parameters") or {}
    arguments = {name: _example(parameters["properties"].get(name, {})) for name in parameters.get("required") or ()}
    return renderer.written_call(function["name"], arguments, description.tools)


def replies(description: Description, row: Row) -> Sequence[str]:
    """Return the turns that call no tool."""
    return PLAIN_REPLIES if description.takes_text else [correct_response(row)]


def _example(schema: dict[str, Any]) -> Any:
    for key in ("examples", "enum"):
        if schema.get(key):
            return schema[key][0]
    if schema.get("anyOf"):
        return _example(schema["anyOf"][0])
    kind = schema.get("type") or "string"
    return EXAMPLES.get(kind[0] if isinstance(kind, list) else kind, "1")
