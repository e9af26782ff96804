"""Checks chat messages and converts them to the form that chat templates expect.

A bad message raises ValueError with the remedy. The caller adds the file and the line.
"""

import contextlib
import re
from typing import Any

from pydantic_core import from_json

ROLES = ("system", "developer", "user", "assistant", "tool")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")

Message = dict[str, Any]


def parse_messages(column: str, value: Any, role: str) -> list[Message]:
    """Return the messages in one column's value. Plain text becomes a single message of `role`."""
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


def trained_turns(messages: list[Message]) -> list[int]:
    """Return the indices of the assistant's turns, except for a greeting before the user's first message."""
    roles = [message["role"] for message in messages]
    first_user = roles.index("user") if "user" in roles else len(roles)
    return [index for index in range(first_user, len(roles)) if roles[index] == "assistant"]


def check_conversation(messages: list[Message]) -> None:
    """Check that a conversation can be used for SFT."""
    if not (indices := trained_turns(messages)):
        raise ValueError("has no assistant's turn after a user's, so there is nothing to learn; add one")
    for index in indices:
        message = messages[index]
        if messages[index - 1]["role"] == "assistant":
            raise ValueError("has two assistant's turns in a row; merge them")
        if not message["content"].strip() and not message.get("tool_calls"):
            raise ValueError("has an empty assistant's turn; fill it in, or remove the row")
        if message.get("weight", 1) != 1:
            raise ValueError(
                f"has a turn with weight={message['weight']}, but all turns are trained on; remove the key"
            )


def without_nulls(value: Any) -> Any:
    """Remove null entries from nested objects.

    Parquet gives each object the keys of all the others, and chat templates test whether a key is present.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(column: str, given: Any) -> Message:
    if not isinstance(given, dict):
        raise _malformed(column, given)
    role, content = given.get("role"), given.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"`{column}` has a message with a part that is not text; remove that part")
        content = "".join(part["text"] for part in content)
    elif content is None and given.get("tool_calls"):
        content = ""
    if not isinstance(content, str) or role is None:
        raise _malformed(column, given)
    if role not in ROLES:  # some chat templates would silently leave such a message out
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
