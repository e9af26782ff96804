"""Rewrites ShareGPT's and Alpaca's layouts as chat messages.

A bad record raises ValueError with the remedy. The caller adds the file and the line.
"""

from collections.abc import Collection
from typing import Any

from pydantic_core import from_json

SHAREGPT_COLUMNS = ("conversations", "conversation")
COLUMNS = (*SHAREGPT_COLUMNS, "instruction")  # the main column of each layout
SPEAKERS = {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"}
SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")


def take(record: dict[str, Any], rest: dict[str, Any], read: Collection[str]) -> tuple[str, Any] | None:
    """Remove the columns of either layout from `rest`, and return the name of the main one with the messages.

    The columns in `read` are left alone, because a setting places them. Returns None if the row has neither layout.
    An empty row has no messages.
    """
    names = {name.strip().lower(): name for name in record}
    free = {column: name for column, name in names.items() if name not in read}

    def pop(column: str) -> Any:
        return rest.pop(free[column], "") if column in free else ""

    for column in SHAREGPT_COLUMNS:
        if names.get(column) in rest:
            return column, rest.pop(names[column])
    if names.get("instruction") not in rest and names.get("input") not in rest:
        return next(((column, []) for column in COLUMNS if column in names), None)
    asked = "\n\n".join(filter(str.strip, [_text(column, pop(column)) for column in ("instruction", "input")]))
    if not asked and not {names.get("instruction"), names.get("input")} & set(read):
        return "instruction", []
    answered = [reply(pop("output"))] if "output" in free else []
    return "instruction", [*_history(pop("history")), {"role": "user", "content": asked}, *answered]


def alpaca_output(record: dict[str, Any]) -> str | None:
    """Return the name of the column `output`, as the record spells it, if the record has Alpaca's layout."""
    names = {name.strip().lower(): name for name in record}
    return names.get("output") if "instruction" in names else None


def reply(output: Any) -> dict[str, Any]:
    """Return Alpaca's `output` as the assistant's turn."""
    return {"role": "assistant", "content": _text("output", output)}


def from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a turn with `from` and `value` as a message. Its other keys, such as `weight`, are kept."""
    message = dict(turn)
    speaker, value = str(message.pop("from")).strip().lower(), message.pop("value", None)
    message |= {"role": SPEAKERS.get(speaker, speaker), "content": value}
    if speaker != "function_call":
        return message
    try:
        calls = from_json(value) if isinstance(value, str) else value
        calls = [{"name": call["name"]} | call for call in (calls if isinstance(calls, list) else [calls])]
    except (ValueError, TypeError, KeyError):
        raise ValueError(
            f"has the `function_call` {value!r:.60}; write it as a JSON object with `name` and `arguments`"
        ) from None
    return message | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}


def _text(column: str, value: Any) -> str:
    if type(value) not in (str, int, float):
        raise ValueError(
            f"`{column}` has {value!r:.60}; give text, or name the column of messages in data.prompt_column"
        )
    return str(value)


def _history(pairs: Any) -> list[dict[str, Any]]:
    """Return the earlier exchanges of an Alpaca row, which LLaMA-Factory writes as pairs of question and reply."""
    try:
        pairs = from_json(pairs or "[]") if isinstance(pairs, str) else pairs
        if all(isinstance(pair, list) for pair in pairs):
            roles = ("user", "assistant")
            return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    except (ValueError, TypeError):
        pass
    raise ValueError(f"`history` has {pairs!r:.60}; give a list of [question, reply] pairs")
