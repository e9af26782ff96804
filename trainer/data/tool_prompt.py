"""Writes tools, calls and results as plain messages, for a chat template that cannot write them."""

import json
from typing import Any

from trainer.data.messages import Message


def hermes_call(name: str, arguments: Any) -> str:
    """Return a call in the format of Hermes and Qwen."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def with_tools(messages: list[Message], tools: list[Any], example: str, has_system: bool) -> list[Message]:
    """Return the messages with the tools and an `example` of a call in the system message, or else in the first."""
    schemas = "\n".join(json.dumps(_function(tool), ensure_ascii=False) for tool in tools)
    text, first = f"Tools:\n{schemas}\nTo call one, write:\n{example}", messages[0]
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{text}"}, *messages[1:]]
    if has_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Return the messages with each call in its turn's text, and the results of a turn in one user's message."""
    changed: list[Message] = []
    previous = None
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            content = f"<tool_response>\n{content}\n</tool_response>"
        if "tool" in (role, previous) and {role, previous} <= {"tool", "user"}:
            changed[-1] = changed[-1] | {"content": f"{changed[-1]['content']}\n{content}"}
        elif role == "tool":
            changed.append({"role": "user", "content": content})
        elif isinstance(calls := message.get("tool_calls"), list):
            functions = [function for function in map(_function, calls) if isinstance(function, dict)]
            texts = [hermes_call(function.get("name", ""), function.get("arguments", {})) for function in functions]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            changed.append(rest | {"content": "\n".join(filter(None, [content, *texts]))})
        else:
            changed.append(message)
        previous = role
    return changed


def _function(entry: Any) -> Any:
    """Return a tool or a call without OpenAI's wrapper."""
    return entry.get("function", entry) if isinstance(entry, dict) else entry
