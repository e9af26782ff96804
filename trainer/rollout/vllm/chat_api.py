"""Reads the requests of OpenAI's chat completions and writes their responses, with vLLM's protocol types."""

import copy
import json
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import from_json
from vllm.entrypoints.generate.base import protocol as base
from vllm.entrypoints.openai.chat_completion import protocol
from vllm.entrypoints.serve.engine.protocol import UsageInfo
from vllm.exceptions import VLLMValidationError

from trainer.data.messages import Message, parse_messages
from trainer.environments.chat import MODEL, ChatCall, ChatReply, RefusalError

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
# The fields that are obeyed, or that ask nothing of the policy.
OBEYED = {"messages", "tools", "stop", "max_tokens", "max_completion_tokens", "stream", "stream_options"}
OBEYED |= {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
# The values with which the other fields ask for what is done anyway.
HARMLESS: dict[str, tuple[Any, ...]] = {
    "model": (MODEL,),
    "n": (1,),
    "tool_choice": ("auto", "none"),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("logprobs", "frequency_penalty", "presence_penalty"), (0,)),
}


class Parsed(NamedTuple):
    call: ChatCall
    stream: bool
    stream_usage: bool


def read(body: bytes) -> Parsed:
    """Return what a request asks for. Raises RefusalError if it is malformed, or asks for what cannot be given."""
    try:
        given = from_json(body, allow_inf_nan=False)
        if not (isinstance(given, dict) and isinstance(given.get("messages"), list)):
            raise ValueError("it must be a JSON object with a list `messages`")
        given = {name: value for name, value in given.items() if value is not None}
        if "functions" in given:
            raise ValueError("`functions` is not supported; give them as `tools`")
        messages = _messages(given["messages"])
        # The template gets the tools as they were written, and vLLM's checks change what they are given.
        own = {name: copy.deepcopy(given[name]) for name in given.keys() & OBEYED - {"messages"}}
        request = protocol.ChatCompletionRequest(
            **{name: value for name, value in own.items() if value != []}, messages=[]
        )
        stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
        if len(stop) > MAX_STOPS or not all(0 < len(each) <= MAX_STOP_CHARACTERS for each in stop):
            raise ValueError(f"`stop` may have {MAX_STOPS} strings, each of 1 to {MAX_STOP_CHARACTERS} characters")
        limit = request.max_completion_tokens if "max_completion_tokens" in given else vars(request)["max_tokens"]
        if limit is not None and limit < 1:
            raise ValueError("`max_tokens` must be at least 1")
    except ValidationError as error:
        first = error.errors()[0]
        raise RefusalError(f"The request is not valid: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, TypeError, AttributeError, VLLMValidationError) as error:
        raise RefusalError(f"The request is not valid: {error!s:.500}") from None
    overridden = tuple(name for name in sorted(given.keys() - OBEYED) if given[name] not in HARMLESS.get(name, ()))
    call = ChatCall(
        messages, given.get("tools") or None, given.get("tool_choice") != "none", limit, tuple(stop), overridden
    )
    return Parsed(call, bool(request.stream), bool(request.stream_options and request.stream_options.include_usage))


def _messages(given: list[Any]) -> list[Message]:
    """Return the messages as templates expect them. An empty reply comes back from many clients without `content`."""
    filled = [each | {"content": each.get("content") or ""} if isinstance(each, dict) else each for each in given]
    messages = parse_messages("messages", filled, "user")
    for message in messages:
        calls = message.get("tool_calls", [])
        if not (isinstance(calls, list) and all(isinstance(call, dict) and _is_named(call) for call in calls)):
            raise ValueError("each of a message's `tool_calls` needs a `function` with a `name`")
        if message.get("reasoning"):
            message.setdefault("reasoning_content", message["reasoning"])
    return messages


def _is_named(call: dict[str, Any]) -> bool:
    return isinstance(call.get("function"), dict) and isinstance(call["function"].get("name"), str)


def completion(reply: ChatReply) -> str:
    """Return the body of a response that is not streamed."""
    calls = [
        base.ToolCall(id=call.id, function=base.FunctionCall(name=call.name, arguments=_arguments(call.arguments)))
        for call in reply.calls
    ]
    message = protocol.ChatMessage(
        role="assistant", content=_content(reply), reasoning=reply.reasoning or None, tool_calls=calls
    )
    choice = protocol.ChatCompletionResponseChoice(index=0, message=message, finish_reason=_finish_reason(reply))
    return protocol.ChatCompletionResponse(
        id=reply.id, model=MODEL, choices=[choice], usage=_usage(reply)
    ).model_dump_json()


def events(reply: ChatReply, with_usage: bool) -> str:
    """Return the body of a streamed response: a chunk for each part of the reply."""
    deltas = [base.DeltaMessage(role="assistant", content=None if reply.calls else "")]
    deltas += [base.DeltaMessage(reasoning=reply.reasoning)] * bool(reply.reasoning)
    deltas += [base.DeltaMessage(content=reply.content)] * bool(reply.content)
    for index, call in enumerate(reply.calls):
        function = base.DeltaFunctionCall(name=call.name, arguments=_arguments(call.arguments))
        delta = base.DeltaToolCall(id=call.id, type="function", index=index, function=function)
        deltas.append(base.DeltaMessage(tool_calls=[delta]))
    choice = protocol.ChatCompletionResponseStreamChoice
    parts: list[dict[str, Any]] = [{"choices": [choice(index=0, delta=delta)]} for delta in deltas]
    parts.append({"choices": [choice(index=0, delta=base.DeltaMessage(), finish_reason=_finish_reason(reply))]})
    parts += [{"choices": [], "usage": _usage(reply)}] * with_usage
    chunks = (protocol.ChatCompletionStreamResponse(id=reply.id, model=MODEL, **part) for part in parts)
    lines = [*(chunk.model_dump_json(exclude_none=True) for chunk in chunks), "[DONE]"]
    return "".join(f"data: {line}\n\n" for line in lines)


def _content(reply: ChatReply) -> str | None:
    return reply.content or (None if reply.calls else "")


def _arguments(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def _finish_reason(reply: ChatReply) -> str:
    return "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"


def _usage(reply: ChatReply) -> UsageInfo:
    prompt, sampled = reply.prompt_tokens, reply.completion_tokens
    return UsageInfo(prompt_tokens=prompt, completion_tokens=sampled, total_tokens=prompt + sampled)
