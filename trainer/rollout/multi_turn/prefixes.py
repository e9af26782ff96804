"""Finds the earlier turn whose conversation an agent's call continues.

Messages are compared, and not tokens, because the text of a reply need not encode to the tokens that were sampled.
"""

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from trainer.data.messages import Message
from trainer.environments.chat import ChatCall, ChatReply
from trainer.rollout.episode import Turn


class Prefixes:
    """The digest of each beginning of a call's messages, together with its tools."""

    def __init__(self, call: ChatCall) -> None:
        self._messages = call.messages
        self._digests = list(
            itertools.accumulate(map(_essence, call.messages), _digest, initial=_digest("", call.tools))
        )
        self.key = _digest(self._digests[-1], [call.may_call_tools, call.max_tokens, call.stop])

    def with_reply(self, reply: ChatReply) -> str:
        """Return the digest of the whole conversation, once the agent has added the reply to it."""
        calls, last = [[call.name, call.arguments] for call in reply.calls], self._messages[-1]
        if last["role"] == "assistant":  # the reply continues this message
            return _digest(self._digests[-2], ["assistant", (last["content"] + reply.content).strip(), calls])
        return _digest(self._digests[-1], ["assistant", reply.content.strip(), calls])

    def continued(self, turns: Sequence[Turn]) -> tuple[Turn | None, list[Message]]:
        """Return the turn that the call's last assistant's message repeats, and the messages after it.

        Without such a turn, return all messages. Of equal turns, one that is the last of its branch is preferred.
        """
        roles = [message["role"] for message in self._messages]
        length = len(roles) - roles[::-1].index("assistant") if "assistant" in roles[:-1] else len(roles)
        equal = [turn for turn in turns if turn.exchange and turn.exchange.prefix == self._digests[length]]
        if length == len(roles) or not equal:
            return None, self._messages
        last = {turn.exchange.branch: turn for turn in turns if turn.exchange}.values()
        return next((turn for turn in equal if any(turn is each for each in last)), equal[-1]), self._messages[length:]


def _essence(message: Message) -> list[Any]:
    """Return what counts of a message. Clients drop or add reasoning, ids and white space as they keep a reply."""
    calls = [[call["function"]["name"], call["function"].get("arguments")] for call in message.get("tool_calls", ())]
    content = message["content"]
    return [message["role"], content.strip() if message["role"] == "assistant" else content, calls]


def _digest(earlier: str, value: Any) -> str:
    return hashlib.sha256((earlier + json.dumps(value, sort_keys=True)).encode()).hexdigest()[:32]
