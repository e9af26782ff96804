"""The course of an agent's episode. Each of its calls extends one of the episode's sequences, or begins a branch."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.data.messages import OWN_KEYS, Message
from trainer.data.rendering import RowError
from trainer.environments.chat import CONTEXT_FULL, Agent, Agents, ChatCall, ChatReply, RefusalError
from trainer.environments.protocol import EnvironmentFaultError, ToolCall
from trainer.prompts.chat import TooLongError
from trainer.prompts.seams import Seams
from trainer.records.samples import End
from trainer.rewards import Score
from trainer.rewards.faults import Fault
from trainer.rollout.engine import Completion, Sampling
from trainer.rollout.episode import Episode, Exchange, Transcript, Turn
from trainer.rollout.multi_turn.course import Course, DivergedError, Steps, as_saved
from trainer.rollout.multi_turn.prefixes import Prefixes

OUT_OF_TURNS = "max_turns_exceeded"
LIMITS = {OUT_OF_TURNS: End.MAX_TURNS, CONTEXT_FULL: End.MAX_EPISODE_TOKENS}  # by the code of the refusal
# What an agent's error says if it has not caught the refusal at a limit. Some clients give only the status.
UNCAUGHT = {OUT_OF_TURNS: "rollout.max_turns", CONTEXT_FULL: "maximum context length"}
STATUS = re.compile(r"\b400\b")
MAX_REFUSALS = 16  # in a row. An agent that goes on asking is ended


class Parts(NamedTuple):
    """A turn of the policy, as text. If a call is malformed, `calls` is one call with an error."""

    reasoning: str
    content: str
    calls: list[ToolCall]


class Replies(Protocol):
    def check_tools(self) -> list[str]:
        """Raise RefusalError if the model cannot be given tools, and return notices."""

    def read(self, context: list[int], tokens: list[int], tools: list[dict[str, Any]] | None) -> Parts:
        """Divide the `tokens` that follow `context`. Without `tools`, it finds no calls."""


class _Context(NamedTuple):
    """What the policy reads for a call."""

    parent: Turn | None  # the turn that it continues
    messages: list[Message]  # after that turn
    earlier: list[int]  # the tokens up to the end of that turn, as they were sampled
    added: list[int]
    room: int


@dataclass(frozen=True)
class AgentRules(Course):
    """The episodes of a source with an agent."""

    config: Config
    agents: Agents
    seams: Seams
    replies: Replies
    decode: Callable[[list[int]], str]
    longest: int  # the most tokens of a prompt and its response together

    @property
    def replays(self) -> bool:
        return self.agents.description.replay

    def _try(self, episode: Episode, transcript: Transcript, sampling: Sampling) -> Steps[None]:
        agent = self.agents.open(episode.prompt.row, episode.environment_seed)
        try:
            end, transcript.final_score = yield from self._serve(agent, episode, transcript, sampling)
        finally:
            agent.close()
        transcript.end, episode.sample.truncated = end, end is End.MAX_EPISODE_TOKENS

    def _serve(
        self, agent: Agent, episode: Episode, transcript: Transcript, sampling: Sampling
    ) -> Steps[tuple[End, Score]]:
        """Answer the agent's calls, at first with the recorded turns, and return why it has ended and its reward."""
        answered, refusals = list[Turn](), list[RefusalError]()
        refused = set[str]()  # the codes of all refusals, since a concurrent call may be answered after one
        while True:
            limit = LIMITS.get(refusals[-1].code) if refusals and answered else None
            if len(refusals) == MAX_REFUSALS:
                if not limit:
                    raise EnvironmentFaultError(
                        Fault(f"the agent's calls were refused again and again: {refusals[-1]}")
                    )
                return limit, Score(0.0)
            try:
                call = yield agent.next()
            except EnvironmentFaultError as error:
                if not (answered and (limit := _fatal_limit(error.fault, refused, limit))):
                    raise
                call = Score(0.0)
            if isinstance(call, Score):
                if len(answered) < len(transcript.turns):
                    raise DivergedError
                if not answered:
                    advice = "it must call chat completions at the base URL that it gets"
                    why = f"its last was refused: {refusals[-1]}" if refusals else advice
                    raise EnvironmentFaultError(Fault(f"the agent has ended without a reply to any call; {why}"))
                return limit or End.DONE, call
            try:
                turn = yield from self._turn(call, answered, episode, transcript, sampling)
            except RefusalError as refusal:
                refusals.append(refusal)
                refused.add(refusal.code)
                agent.answer(refusal)
            else:
                assert turn.exchange
                answered, refusals = [*answered, turn], []
                agent.answer(turn.exchange.reply)

    def _turn(
        self, call: ChatCall, answered: Sequence[Turn], episode: Episode, transcript: Transcript, sampling: Sampling
    ) -> Steps[Turn]:
        """Return the recorded turn for a call, or generate one. Raises RefusalError if the call can have none."""
        prefixes, limit = Prefixes(call), self.config.rollout.max_turns
        equal = [turn for turn in transcript.turns if turn.exchange and turn.exchange.key == prefixes.key]
        repeats = sum(bool(turn.exchange and turn.exchange.key == prefixes.key) for turn in answered)
        if repeats < len(equal):
            return equal[repeats]
        if len(answered) >= limit:
            raise RefusalError(f"The episode has had its rollout.max_turns={limit} replies.", OUT_OF_TURNS)
        context = self._context(call, prefixes, answered, episode, transcript)
        if len(answered) < len(transcript.turns):
            raise DivergedError

        most = min(episode.limited(sampling).max_new_tokens, context.room, call.max_tokens or context.room)
        limited = replace(sampling, max_new_tokens=most, stop=(*sampling.stop, *call.stop))
        number, branch, inserted = self._branch(context, episode, transcript)
        # The seed does not depend on the order in which an agent's concurrent calls arrive.
        within, own = [int(prefixes.key, 16), repeats], replace(episode, sample=branch)
        completion: Completion = yield own.request(len(answered) << 32 | episode.sample.id, limited, within, inserted)

        if number > len(episode.sample.branches):
            episode.sample.branches.append(branch)
        start = len(branch.response) + len(inserted)
        completion.add_to(branch, inserted)
        branch.loss_mask = [*(branch.loss_mask or ()), *[False] * len(inserted), *[True] * len(completion.tokens)]
        tokens = context.earlier + context.added
        parts = self.replies.read(
            tokens, completion.tokens, call.tools if call.may_call_tools and not completion.truncated else None
        )
        reply = _reply(parts, call, completion, len(tokens), own.seed("reply", *within))
        messages = as_saved([{k: v for k, v in each.items() if k not in OWN_KEYS} for each in context.messages])
        transcript.opening = transcript.opening if answered else messages
        exchange = Exchange(prefixes.key, prefixes.with_reply(reply), messages, number, len(branch.response), reply)
        transcript.turns.append(
            Turn(self.decode(completion.tokens), parts.calls, start, completion.truncated, None, exchange)
        )
        return transcript.turns[-1]

    def _context(
        self, call: ChatCall, prefixes: Prefixes, answered: Sequence[Turn], episode: Episode, transcript: Transcript
    ) -> _Context:
        self._note(call, transcript)
        parent, given = prefixes.continued(answered)
        window, earlier, longest_response = self.longest, [], self.config.response_tokens(episode.split)
        if answered:
            window = min(window, len(episode.sample.prompt) + longest_response)
        # As in any episode, an observation is what follows a reply.
        first = 0 if parent else next((at for at, each in enumerate(given) if each["role"] == "assistant"), len(given))
        observed = {at for at in range(first, len(given)) if given[at]["role"] != "assistant"}
        try:
            messages = [self.seams.shortened([each])[0] if at in observed else each for at, each in enumerate(given)]
            if parent and (exchange := parent.exchange):
                branch = episode.sample.branch(exchange.branch)
                earlier = branch.prompt + branch.response[: exchange.end]
                window = min(window, len(branch.prompt) + longest_response)
                self.seams.check_length("".join(each["content"] for each in messages), window)
                added = self.seams.between(earlier[-1], *_with_calls(parent, messages), call.tools)
            else:
                added = self.seams.whole(messages, call.tools, observed, window)
        except TooLongError:
            raise _context_full(window, "far more") from None
        except RowError as error:
            raise RefusalError(f"The messages cannot be used: {error}") from None
        if (length := len(earlier) + len(added)) >= window:
            raise _context_full(window, str(length))
        if not length:
            raise RefusalError("The messages are empty.")
        if messages != given:
            limit = f"rollout.max_observation_tokens={self.config.rollout.max_observation_tokens}"
            transcript.notices["shortened"] = (
                f"a message has more than {limit}, and the policy reads it without its middle"
            )
        return _Context(parent, messages, earlier, added, min(window - length, longest_response))

    def _note(self, call: ChatCall, transcript: Transcript) -> None:
        if call.overridden:
            transcript.notices.setdefault(
                "overridden",
                f"its calls set {', '.join(call.overridden):.300}, which the run overrides: each call gets one reply "
                "of the policy, sampled as the recipe says",
            )
        for number, notice in enumerate(self.replies.check_tools() if call.tools else ()):
            transcript.notices[f"tools {number}"] = notice

    def _branch(self, context: _Context, episode: Episode, transcript: Transcript) -> tuple[int, Sample, list[int]]:
        """Return the number and the sample of the sequence that a reply joins, and the tokens to insert before it.

        A new branch has the whole context as its prompt, so the sampled tokens in it are not trained on again.
        """
        sample, tokens = episode.sample, context.earlier + context.added
        if not transcript.turns:
            sample.prompt = tokens
            return 0, sample, []
        if exchange := context.parent and context.parent.exchange:
            branch = sample.branch(exchange.branch)
            if exchange.end == len(branch.response):
                return exchange.branch, branch, context.added
        new = Sample(sample.id, tokens, [], row=sample.row, group=sample.group, index=sample.index)
        return 1 + len(sample.branches), new, []


def _fatal_limit(fault: Fault, refused: Collection[str], last: End | None) -> End | None:
    """Return the limit whose refusal has ended the agent, if any has. `last` is the one that its last call has met."""
    for code, words in UNCAUGHT.items():
        if code in refused and (code in fault or words in fault):
            return LIMITS[code]
    return last if STATUS.search(fault) else None


def _context_full(window: int, length: str) -> RefusalError:
    """Return the error in OpenAI's words, which libraries look for."""
    message = (
        f"This model's maximum context length is {window} tokens. However, your messages resulted in {length} tokens."
    )
    return RefusalError(f"{message} Shorten them, or raise rollout.max_episode_tokens.", CONTEXT_FULL)


def _with_calls(turn: Turn, messages: list[Message]) -> tuple[list[ToolCall], list[Message]]:
    """Return a turn's calls in the order in which `messages` answer them, and the messages with the tools' names."""
    assert turn.exchange
    calls = {given.id: own for given, own in zip(turn.exchange.reply.calls, turn.calls, strict=False)}
    ids = [str(each.get("tool_call_id")) for each in messages if each["role"] == "tool"]
    ordered = [calls[id] for id in ids] if ids and calls.keys() >= set(ids) else list(calls.values())
    names = (call.name for call in ordered)
    return ordered, [each | {"name": next(names, "")} if each["role"] == "tool" else each for each in messages]


def _reply(parts: Parts, call: ChatCall, completion: Completion, prompt_tokens: int, seed: int) -> ChatReply:
    """Return what the agent gets. Its own stop strings are left out, as in OpenAI's API."""
    content = parts.content[: min((at for stop in call.stop if (at := parts.content.find(stop)) >= 0), default=None)]
    calls = [
        replace(each, id=each.id or f"{(seed + number) % 16**9:09x}")  # Mistral's template insists on nine characters
        for number, each in enumerate(parts.calls)
        if not each.error
    ]
    sampled = len(completion.tokens)
    return ChatReply(
        f"chatcmpl-{seed:x}", content, parts.reasoning, calls, completion.truncated, prompt_tokens, sampled
    )
