"""An episode: one sample in the making, with its seeds, what was said in it, and its score."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from trainer.batch.samples import Sample
from trainer.core import seeds
from trainer.data.messages import Message
from trainer.environments.chat import ChatReply
from trainer.environments.protocol import Environment, StepResult, ToolCall
from trainer.prompts.stream import Prompt
from trainer.records.samples import End
from trainer.rewards import Score
from trainer.rewards.faults import Fault
from trainer.rollout.engine import Completion, Request, Sampling
from trainer.rollout.scoring import Verdict

# The split of some episodes and when they are played, such as ("train", 3). It is a part of their seeds.
Label = tuple[Any, ...]


@dataclass
class Exchange:
    """How a turn came about and was answered, in the episode of an agent."""

    key: str  # a digest of the call
    prefix: str  # a digest of the call's tools and messages with the reply, which a later call may begin with
    messages: list[Message]  # those that the call adds to its branch
    branch: int  # 0 is the sample itself
    end: int  # of the reply in that branch's response
    reply: ChatReply


@dataclass
class Turn:
    """One reply of the policy, and the environment's answer to it."""

    reply: str
    calls: list[ToolCall]
    start: int  # of its tokens in the sample's response
    cut_off: bool  # by a limit on tokens
    result: StepResult | None = None
    exchange: Exchange | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        calls, result = [ToolCall(**call) for call in record["calls"]], record["result"]
        if exchange := record.get("exchange"):
            reply = exchange["reply"] | {"calls": [ToolCall(**call) for call in exchange["reply"]["calls"]]}
            exchange = Exchange(**exchange | {"reply": ChatReply(**reply)})
        result = result and StepResult(**result)
        return cls(record["reply"], calls, record["start"], record["cut_off"], result, exchange)


@dataclass
class Transcript:
    """The course of an episode of several turns. With the sample, it is enough to continue the episode."""

    opening: list[Message] = field(default_factory=list)  # the prompt's messages, as the environment has made them
    turns: list[Turn] = field(default_factory=list)
    end: End | None = None
    final_score: Score = field(default_factory=lambda: Score(0.0))  # the environment's, beside its steps' rewards
    restarted: bool = False
    fault: Fault | None = None  # if it has failed
    open_turn: int | None = None  # where a reply begins in the response, if it has been left unfinished
    notices: dict[str, str] = field(default_factory=dict)  # by their kind, of which an attempt gives each once

    @property
    def results(self) -> list[StepResult]:
        return [turn.result for turn in self.turns if turn.result]

    @property
    def score(self) -> Score:
        """Return the sum of the environment's rewards."""
        reward = sum(result.reward for result in self.results) + self.final_score.reward
        return Score(reward, self.final_score.details)

    @property
    def conversation(self) -> list[Message]:
        """Return the messages that follow the prompt. The policy has not read the last turn's observation."""
        messages: list[Message] = []
        for turn in self.turns:
            reply = {"role": "assistant", "content": turn.reply, "reward": turn.result and turn.result.reward}
            if exchange := turn.exchange:  # an agent's messages come before the reply
                own = [*exchange.messages[len(self.opening) * (not messages) :], reply]
                messages += [each | {"branch": exchange.branch + 1} for each in own] if exchange.branch else own
                continue
            messages.append(reply)
            messages += turn.result.observation if turn.result else []
        return messages

    def to_record(self) -> dict[str, Any]:
        """Return the transcript as JSON. A failed episode counts as unfinished, so the next attempt tries it again."""
        return asdict(self) | {"end": None if self.fault else self.end, "fault": None}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        turns = [Turn.from_record(turn) for turn in record["turns"]]
        end, score = record["end"] and End(record["end"]), Score(**record["final_score"])
        return cls(record["opening"], turns, end, score, record["restarted"], open_turn=record.get("open_turn"))


@dataclass
class Episode:
    run_seed: int
    label: Label
    prompt: Prompt  # as it was drawn
    sample: Sample  # its response is empty until it has been generated
    transcript: Transcript | None = None  # only with tools, an environment or an agent
    pending: Future[Verdict] | None = None  # the call of the reward function, which may be for the whole group
    verdict: Verdict | None = None
    max_new_tokens: int | None = None  # the limit of its source, in a mixture
    # These are for partial rollouts.
    round_tokens: int = 0  # that it has sampled in the current round
    allowance: int | None = None  # the `round_tokens` at which it is left unfinished
    unfinished: bool = False
    environment: Environment | None = None  # it stays open while the episode is unfinished

    def limited(self, sampling: Sampling) -> Sampling:
        return replace(sampling, max_new_tokens=self.max_new_tokens) if self.max_new_tokens else sampling

    def request(
        self, id: int, sampling: Sampling, turn: Sequence[int] = (), inserted: Sequence[int] = (), written: int = 0
    ) -> Request:
        """Ask for a reply, or for the rest of one if the response ends in its first `written` tokens."""
        sample, tokens = self.sample, sampling.max_new_tokens - written
        if self.allowance is not None:
            tokens = min(tokens, self.allowance - self.round_tokens)
        # With its old seed, the rest of a reply might be sampled with the same random numbers as its start.
        seed = self.seed("continue", *turn, written) if written else self.seed("sample", *turn)
        context = [*sample.prompt, *sample.response, *inserted]
        routed = 0 if sample.routes is None or self._is_stale else len(sample.routes)
        return Request(id, context, seed, replace(sampling, max_new_tokens=tokens), sample.images, routed, written)

    def take(self, completion: Completion, room: int, inserted: Sequence[int] = ()) -> None:
        """Add a completion to the sample. `room` is how many more tokens the reply could have had."""
        if self._is_stale:  # the engine has read the sample again, and may have chosen other experts this time
            self.sample.routes = None
        completion.add_to(self.sample, inserted)
        self.round_tokens += len(completion.tokens)
        self.unfinished = completion.truncated and self.round_tokens == self.allowance and len(completion.tokens) < room

    @property
    def _is_stale(self) -> bool:
        """Whether the sample's last token comes from older weights."""
        lags = self.sample.lags or []
        return len(lags) == len(self.sample.response) > 0 and lags[-1] > 0

    def seed(self, purpose: str, *within: int) -> int:
        """Return a seed that depends only on the run's seed and on this episode's place in the run."""
        return seeds.derive(self.run_seed, purpose, *self.label, self.sample.group, self.sample.index, *within)

    @property
    def environment_seed(self) -> int:
        """Return the seed that a group's environments share. Every evaluation plays the same games."""
        when = self.label[:1] if self.split == "eval" else self.label
        return seeds.derive(self.run_seed, "environment", *when, self.sample.group) % 2**31

    @property
    def split(self) -> str:
        return str(self.label[0])

    @property
    def score(self) -> Score | None:
        """Return the score, which is None if the episode was not scored, or its reward or environment failed."""
        return self.verdict.score if self.verdict else None

    @property
    def end(self) -> End | None:
        if self.transcript:
            return self.transcript.end
        return End.LENGTH if self.sample.truncated else End.STOP

    @property
    def length(self) -> int:
        """Return the number of tokens that were sampled."""
        return self.sample.trained_tokens
