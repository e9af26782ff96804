"""One batch of prompts, answered and scored: the part that training and evaluation share."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainer.batch.samples import Sample
from trainer.core import seeds
from trainer.core.errors import UserError
from trainer.prompts.stream import Prompt
from trainer.rewards import Score
from trainer.rewards.pool import Outcome
from trainer.rollout.engine import Request, Sampling
from trainer.runtime.monitor import Stop
from trainer.setup import Setup

if TYPE_CHECKING:
    from trainer.rollout.vllm.engine import VllmEngine


@dataclass
class Answers:
    """This rank's share of the answers. `generate` and `score` are collective, and raise Stop on all ranks or none."""

    run: Setup
    label: tuple[Any, ...]  # what they are for, and when: with the sample id, this decides the seeds
    prompts: Mapping[int, Prompt]  # by sample id // group_size
    group_size: int
    scored: bool = True
    samples: list[Sample] = field(default_factory=list)
    _scores: dict[int, Future[Outcome]] = field(default_factory=dict)

    def generate(self, engine: "VllmEngine", ids: Sequence[int], sampling: Sampling) -> None:
        """A batch's make-up moves its numbers, so a part of one is worth nothing."""
        requests = [Request(id, self.prompt(id).tokens, self._seed("sample", id), self.prompt(id).images) for id in ids]
        for sample in engine.generate(requests, sampling, self.run.monitor.keep_going):
            sample.row = self.prompt(sample.id).index
            self.samples.append(sample)
            if self.scored:
                self._submit(sample)
        self.samples.sort(key=lambda sample: sample.id)
        if self.run.world.any(len(self.samples) < len(ids))[0]:
            raise Stop

    def score(self) -> dict[int, Score | None]:
        """By sample id, with None for a fault."""
        monitor, world = self.run.monitor, self.run.world
        for sample in self.samples:
            if sample.id not in self._scores:
                self._submit(sample)
        waiting = set(self._scores.values())
        while waiting:
            done, waiting = wait(waiting, timeout=0.1)
            if done:
                monitor.heartbeat()
            if monitor.should_stop():
                break
        if world.any(bool(waiting))[0]:
            raise Stop

        outcomes = {sample.id: self._scores[sample.id].result() for sample in self.samples}
        faults = [outcome for outcome in outcomes.values() if isinstance(outcome, str)]
        faulted, total = world.sum([len(faults), len(outcomes)])
        if faulted:
            fault = world.broadcast(next(filter(None, world.gather(faults[0] if faults else None)), None))
            if faulted == total:
                raise UserError(f"reward={self.run.config.reward}: failed on every answer ({fault}); mend it")
            monitor.attempt.say(f"{faulted:.0f} reward call(s) failed, such as: {fault}", world.rank == 0)
        return {id: None if isinstance(outcome, str) else outcome for id, outcome in outcomes.items()}

    def readable(self, scores: Mapping[int, Score | None], count: int) -> list[dict[str, Any]]:
        """Up to `count` of this rank's samples, spread over its prompts."""
        chosen = sorted(self.samples, key=lambda sample: (sample.id % self.group_size, sample.id))[:count]
        records = []
        for sample in sorted(chosen, key=lambda sample: sample.id):
            row, score = self.prompt(sample.id).row, scores.get(sample.id)
            where = {"id": sample.id, "row": sample.row, "data_source": row.data_source, "prompt": row.messages}
            where |= {"images": list(map(str, row.images))} if row.images else {}
            answer = {"response": self._text(sample), "truncated": sample.truncated, "ground_truth": row.ground_truth}
            records.append(where | answer | {"reward": score and score.reward, "details": score and score.details})
        return records

    def prompt(self, id: int) -> Prompt:
        return self.prompts[id // self.group_size]

    def _submit(self, sample: Sample) -> None:
        row = self.prompt(sample.id).row
        arguments = {
            "data_source": row.data_source,
            "solution_str": self._text(sample),
            "ground_truth": row.ground_truth,
            "extra_info": {"num_turns": None, "rollout_reward_scores": {}} | row.extra_info,  # as verl passes them
        }
        seed = self._seed("reward", sample.id)
        self._scores[sample.id] = self.run.pool.submit(arguments | self.run.config.reward_kwargs, seed)

    def _text(self, sample: Sample) -> str:
        answer = sample.response if sample.truncated else sample.response[:-1]
        return str(self.run.base.tokenizer.decode(answer, skip_special_tokens=True))

    def _seed(self, purpose: str, id: int) -> int:
        return seeds.derive(self.run.config.seed, purpose, *self.label, *divmod(id, self.group_size))
