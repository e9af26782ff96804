"""Checks chat messages and converts them to the form that chat templates expect.

A bad message raises ValueError with the remedy. The caller adds the file and the line.
"""

import contextlib
import re
from typing import Any

from pydantic_core import from_json

from trainer.data import layouts

ROLES = ("system", "developer", "user", "assistant", "tool")
TEXT_TYPES = (None, "text", "input_text", "output_text")  # of the parts of a content
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

# The keys with which data sets say whether a turn is trained on, each with the value that means yes.
MASK_KEYS = dict.fromkeys(("weight", "train", "training", "trainable", "learn", "loss", "has_loss"), True)
MASK_KEYS |= dict.fromkeys(("loss_mask", "step_loss_mask", "loss_weight", "loss_scale"), True) | {"masked": False}
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PREFILL_KEYS = ("prefix", "partial")  # as in the APIs of Mistral, DeepSeek and Kimi

# Keys that parsing adds to a message. A chat template never sees them.
MASKED = "_masked"  # the turn is not trained on
GIVEN = "_given"  # the start of the turn's content that belongs to the prompt, and so is not trained on
ARGUMENT_TEXTS = "_argument_texts"  # for each call, its arguments if the file has them as JSON text, or else None
OWN_KEYS = frozenset((MASKED, GIVEN, ARGUMENT_TEXTS))

Message = dict[str, Any]


class NothingToLearnError(ValueError):
    """A conversation is well formed, but its turns are missing, empty or out of order."""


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


def assistant_turns(messages: list[Message]) -> list[int]:
    """Return the indices of the assistant's turns, except for a greeting before the user's first message."""
    roles = [message["role"] for message in messages]
    first_user = roles.index("user") if "user" in roles else len(roles)
    return [index for index in range(first_user, len(roles)) if roles[index] == "assistant"]


def trained_turns(messages: list[Message]) -> list[int]:
    """Return the indices of the assistant's turns that SFT trains on."""
    return [index for index in assistant_turns(messages) if MASKED not in messages[index]]


def apply_masks(messages: list[Message]) -> None:
    """Replace every spelling of a turn's loss mask with `MASKED`.

    A key that asks to train on another role's message is left in place, so the row check reports it as unused.
    """
    for message in messages:
        for key in [key for key in message if key in MASK_KEYS or key == "mask"]:
            flag = FLAGS.get(str(message[key]).lower())
            if message["role"] != "assistant":
                if flag is not MASK_KEYS.get(key):
                    del message[key]
            elif key == "mask":
                raise ValueError("has a turn with `mask`, which data sets use in both senses; write `weight: 0` or 1")
            elif flag is None:
                remedy = "give all its parts the same flag" if isinstance(message[key], list) else "write 1 or 0"
                raise ValueError(
                    f"has a turn with {key}={message[key]!r:.40}, but a turn is either trained on or not; {remedy}"
                )
            else:
                del message[key]
                message |= {} if flag is MASK_KEYS[key] else {MASKED: True}


def check_conversation(messages: list[Message]) -> None:
    """Check that a conversation can be used for SFT."""
    if not (indices := assistant_turns(messages)):
        raise NothingToLearnError("has no assistant's turn after a user's, so there is nothing to learn; add one")
    if all(MASKED in messages[index] for index in indices):
        raise NothingToLearnError(
            "masks every assistant's turn, as weight=0 does, so there is nothing to learn; unmask one"
        )
    for index in indices:
        message = messages[index]
        if messages[index - 1]["role"] == "assistant":
            raise NothingToLearnError("has two assistant's turns in a row; merge them")
        if not message["content"].strip() and not message.get("tool_calls") and MASKED not in message:
            raise NothingToLearnError("has an empty assistant's turn; fill it in, or remove the row")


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
    if "from" in given and given.get("role") is None:
        given = layouts.from_sharegpt(given)
    role, content = given.get("role"), given.get("content")
    if isinstance(content, list):
        given = given | _keys_of_parts(column, given)
        content = "".join(part["text"] for part in content)
    elif content is None and given.get("tool_calls"):
        content = ""
    elif content is None and role is not None and column in layouts.COLUMNS:
        raise NothingToLearnError("has a turn without text; fill it in, or remove the row")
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
        if isinstance(calls := message.get("tool_calls"), list) and any(texts := [_unquote(call) for call in calls]):
            message[ARGUMENT_TEXTS] = texts
    return message


def _keys_of_parts(column: str, message: Message) -> Message:
    """Check that the parts of a message's content are text, and return their other keys as keys of the message.

    A loss mask on which the parts disagree becomes a list, which SFT refuses. The row check reports the other keys.
    """
    parts, keys = message["content"], dict[str, Any]()
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if not (isinstance(part, dict) and isinstance(part.get("text"), str) and kind in TEXT_TYPES):
            named = f" (its type is {kind!r:.40})" * (kind not in TEXT_TYPES)
            raise ValueError(f"`{column}` has a message with a part that is not text{named}; remove that part")
        keys |= {key: value for key, value in part.items() if key not in ("type", "text") and value is not None}
    lifted = {}
    for key, value in keys.items():
        if key not in MASK_KEYS and key != "mask":
            lifted[f"content.{key}"] = value
            continue
        default = MASK_KEYS.get(key) if message.get(key) is None else message[key]
        flags = [default if part.get(key) is None else part[key] for part in parts]
        flags += [] if message.get(key) is None else [default]
        lifted[key] = value if len({FLAGS.get(str(flag).lower()) for flag in flags}) == 1 else flags
    return lifted


def _unquote(call: Any) -> str | None:
    """Parse a call's arguments in place if they are JSON text, as in OpenAI's files, and return that text.

    Most templates would quote the text a second time.
    """
    with contextlib.suppress(ValueError, TypeError, KeyError):
        text: str = call["function"]["arguments"]
        call["function"]["arguments"] = from_json(text)
        return text
    return None


def _malformed(column: str, value: Any) -> ValueError:
    return ValueError(f"`{column}` has {value!r:.60}; give text, or a list of messages with `role` and `content`")
