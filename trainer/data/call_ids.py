"""The ids of tool calls, for chat templates that name a call's tool only within its id, as Kimi K2's does."""

import itertools
import re
from typing import Any

from trainer.data.messages import Message


def with_tool_names(messages: list[Message]) -> list[Message]:
    """Return the messages with ids of the form `functions.NAME:NUMBER`, numbered through the conversation.

    An id that already has this form is kept. A result gets the id of the call that it names, or without an id that of
    the next call which has no result yet.
    """
    changed, numbers = [], itertools.count()
    unanswered: list[tuple[Any, str]] = []  # the old and the new id of each of the last turn's calls
    for message in messages:
        if isinstance(calls := message.get("tool_calls"), list) and all(isinstance(call, dict) for call in calls):
            ids = [_id(call, next(numbers)) for call in calls]
            unanswered = [(call.get("id"), id) for call, id in zip(calls, ids, strict=True)]
            changed.append(message | {"tool_calls": [call | {"id": id} for call, id in zip(calls, ids, strict=True)]})
            continue
        given = message.get("tool_call_id")
        if message["role"] == "tool" and (pair := next((p for p in unanswered if given in (None, p[0])), None)):
            unanswered.remove(pair)
            changed.append(message | {"tool_call_id": pair[1]})
        else:
            changed.append(message)
    return changed


def _id(call: dict[str, Any], number: int) -> str:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    stem, given = f"functions.{function.get('name')}:", str(call.get("id"))
    return given if re.fullmatch(rf"{re.escape(stem)}\d+", given) else f"{stem}{number}"
