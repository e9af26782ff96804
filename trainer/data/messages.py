"""Chat messages, checked and put in the form that chat templates expect. Raises ValueError with the remedy."""

import contextlib
import re
from typing import Any

from pydantic_core import from_json

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

Message = dict[str, Any]


def parse(column: str, value: Any, role: str) -> list[Message]:
    """Text becomes one message of `role`."""
    if isinstance(value, str) and value.strip():
        if not MESSAGES_AS_TEXT.match(value):
            return [{"role": role, "content": value}]
        try:
            value = from_json(value)
        except ValueError:
            raise ValueError(f"`{column}` holds messages as text that is not JSON; write it with json.dumps") from None
    if not (isinstance(value, list) and value):
        raise _malformed(column, value)
    return [_message(column, message) for message in value]


def trained(messages: list[Message]) -> list[int]:
    """The places of the assistant's turns, but for a greeting that nothing has asked for."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else len(roles)
    return [place for place in range(asked, len(roles)) if roles[place] == "assistant"]


def check_conversation(messages: list[Message]) -> None:
    if not (places := trained(messages)):
        raise ValueError("has no assistant's turn after a user's, so there is nothing to learn; add one")
    for place in places:
        message = messages[place]
        if messages[place - 1]["role"] == "assistant":
            raise ValueError("has two assistant's turns in a row; merge them")
        if not message["content"].strip() and not message.get("tool_calls"):
            raise ValueError("has an empty assistant's turn; fill it in, or drop the row")
        if message.get("weight", 1) != 1:
            raise ValueError(f"has a turn with weight={message['weight']}, but every turn is trained on; drop the key")


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, and templates ask whether a key is there."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(column: str, given: Any) -> Message:
    if not isinstance(given, dict):
        raise _malformed(column, given)
    role, content = given.get("role"), given.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"`{column}` has a message with a part that is not text; drop that part")
        content = "".join(part["text"] for part in content)
    elif content is None and given.get("tool_calls"):
        content = ""
    if not isinstance(content, str) or role is None:
        raise _malformed(column, given)
    if role not in ROLES:  # some chat templates leave such a message out without a word
        raise ValueError(f"`{column}` has a message whose role is {role!r:.60}; use one of {', '.join(ROLES)}")
    message = {"role": role, "content": content}
    if len(given) > 2 or "content" not in given:
        message |= {
            key: without_nulls(value) for key, value in given.items() if key not in message and value is not None
        }
        if not message.get("tool_calls", True):
            del message["tool_calls"]
        for call in message.get("tool_calls", ()) if isinstance(message.get("tool_calls"), list) else ():
            # OpenAI's files hold the arguments as JSON text, which a template would quote a second time.
            with contextlib.suppress(ValueError, TypeError, KeyError):
                call["function"]["arguments"] = from_json(call["function"]["arguments"])
    return message


def _malformed(column: str, value: Any) -> ValueError:
    return ValueError(f"`{column}` has {value!r:.60}; give text, or a list of messages with `role` and `content`")
