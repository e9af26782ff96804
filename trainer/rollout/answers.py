"""One batch of prompts, answered and scored: the part that training and evaluation share."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from trainer import seeds
from trainer.control.monitor import Monitor
from trainer.control.world import World
from trainer.data.prompts import Prompt
from trainer.errors import UserError
from trainer.rewards.pool import Outcome, RewardPool
from trainer.rollout.engine import Engine, Request
from trainer.samples import Sample


@dataclass(frozen=True)
class Tools:
    seed: int
    reward: str
    tokenizer: Any
    pool: RewardPool
    world: World
    monitor: Monitor


@dataclass
class Answers:
    """This rank's share of the answers to `prompts`. `generate` and `score` are collective, and all ranks agree on
    whether a stop request has interrupted them."""

    tools: Tools
    label: tuple[str, int]  # what they are for, and the step: with the sample id, this decides the seeds
    prompts: Sequence[Prompt]
    group_size: int
    samples: list[Sample] = field(default_factory=list)
    _scores: dict[int, Future[Outcome]] = field(default_factory=dict)

    def generate(self, engine: Engine, ids: Sequence[int], temperature: float) -> bool:
        """False if interrupted: a batch's make-up moves its numbers, so a part of one is worth nothing."""
        requests = [Request(id, self._prompt(id).tokens, self._seed("sample", id)) for id in ids]
        for sample in engine.generate(requests, temperature, self.tools.monitor.go_on):
            self.samples.append(sample)
            self._submit(sample)
        self.samples.sort(key=lambda sample: sample.id)
        return not self.tools.world.any(len(self.samples) < len(ids))[0]

    def score(self) -> list[float | None] | None:
        """All ranks' rewards by sample id, with None for a fault. None if interrupted."""
        monitor, world = self.tools.monitor, self.tools.world
        for sample in self.samples:
            if sample.id not in self._scores:
                self._submit(sample)
        waiting = set(self._scores.values())
        while waiting:
            done, waiting = wait(waiting, timeout=0.1)
            if done:
                monitor.beat()
            if monitor.should_stop():
                break
        if world.any(bool(waiting))[0]:
            return None

        outcomes = {id: future.result() for id, future in self._scores.items()}
        values = [outcomes.get(id, 0.0) for id in range(len(self.prompts) * self.group_size)]
        totals = world.sum([math.nan if isinstance(value, str) else value for value in values])
        if any(map(math.isnan, totals)):
            fault = next((outcome for outcome in outcomes.values() if isinstance(outcome, str)), None)
            fault = world.broadcast(next(filter(None, world.gather(fault)), None))
            if all(map(math.isnan, totals)):
                raise UserError(f"reward={self.tools.reward}: failed on every answer ({fault}); mend it")
            monitor.attempt.say(f"{sum(map(math.isnan, totals))} reward call(s) failed, such as: {fault}")
        return [None if math.isnan(total) else total for total in totals]

    def readable(self, rewards: Sequence[float | None], count: int) -> list[dict[str, Any]]:
        """Up to `count` of this rank's samples, spread over its prompts."""
        chosen = sorted(self.samples, key=lambda sample: (sample.id % self.group_size, sample.id))[:count]
        return [
            {
                "id": sample.id,
                "row": self._prompt(sample.id).index,
                "prompt": self._prompt(sample.id).row.messages,
                "response": self._text(sample),
                "ground_truth": self._prompt(sample.id).row.ground_truth,
                "reward": rewards[sample.id],
                "truncated": sample.truncated,
            }
            for sample in sorted(chosen, key=lambda sample: sample.id)
        ]

    def _submit(self, sample: Sample) -> None:
        row = self._prompt(sample.id).row
        arguments = {
            "data_source": row.data_source,
            "solution_str": self._text(sample),
            "ground_truth": row.ground_truth,
            "extra_info": row.extra_info,
        }
        self._scores[sample.id] = self.tools.pool.submit(arguments, self._seed("reward", sample.id))

    def _text(self, sample: Sample) -> str:
        answer = sample.response if sample.truncated else sample.response[:-1]
        return str(self.tools.tokenizer.decode(answer, skip_special_tokens=True))

    def _prompt(self, id: int) -> Prompt:
        return self.prompts[id // self.group_size]

    def _seed(self, purpose: str, id: int) -> int:
        return seeds.derive(self.tools.seed, purpose, *self.label, *divmod(id, self.group_size))
