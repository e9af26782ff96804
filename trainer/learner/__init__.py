"""Turns samples into optimizer updates."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from trainer.algorithms import losses
from trainer.backends.base import Policy
from trainer.backends.teacher import Teacher
from trainer.batch.packed import PackedBatch, collate
from trainer.batch.samples import Likeliest, Sample
from trainer.config import Config
from trainer.core.attempt import Attempt
from trainer.learner.balancer import LoadBalancer
from trainer.runtime.distributed import ControlGroup


class Learner:
    """All ranks call it together, each with the samples that it keeps. Sums are over all of them."""

    def __init__(self, config: Config, policy: Policy, world: ControlGroup, micro_batch_tokens: int) -> None:
        self._algorithm, self._policy, self._world = config.algorithm, policy, world
        self._dealer = LoadBalancer(world, policy.layout)
        self._loss = functools.partial(losses.loss, algorithm=config.algorithm)
        self._budget = config.train.micro_batch_tokens or micro_batch_tokens * config.train.cp
        self._logprob_budget = config.train.logprob_batch_tokens or 2 * self._budget
        if not policy.packs:
            self._budget = self._logprob_budget = 1
            given = config.train.model_dump(include={"micro_batch_tokens", "logprob_batch_tokens"}, exclude_none=True)
            for key, value in given.items():
                Attempt.from_environment().notice(
                    f"train.{key}={value} has no effect: this model's samples cannot be packed, so each runs alone"
                )

    def update(self, samples: Sequence[Sample], version: int, lr: float) -> dict[str, float]:
        if self._algorithm.kl_coef:
            with self._policy.as_reference():
                logprobs = self._read(self._policy.logprobs, samples, version)
            for sample in samples:
                sample.reference_logprobs = logprobs[sample.id].tolist()
        sums = self.run(samples, version, self._has_gradient)
        norm = self._policy.step(lr)
        applied = math.isfinite(norm)
        return sums | {"grad_norm": norm if applied else 0.0, "skipped_updates": float(not applied)}

    def run(
        self, samples: Sequence[Sample], version: int, learned: Callable[[Sample], bool] | None = None
    ) -> dict[str, float]:
        """Measure all samples, and leave the gradient of those that are `learned` in the policy."""
        backward = [sample for sample in samples if learned and learned(sample)]
        forward = [sample for sample in samples if not (learned and learned(sample))]
        counts = self._world.sum_by_name(self._counts(samples) | {"forward_only": len(forward)})
        weight, own = functools.partial(self._weight, counts), dict.fromkeys(losses.MEASURES, 0.0)
        passes = [(forward, self._logprob_budget, False)] if counts["forward_only"] else []
        for members, budget, train in passes + ([(backward, self._budget, True)] if learned else []):
            batches = [collate(batch, weight, version) for batch in self._dealer.deal(members, budget).batches]
            for name, value in self._policy.run(batches, self._loss, train).items():
                own[name] += value
        return counts | self._world.sum_by_name(own | {"flops": self._policy.spent()})

    def remember_logprobs(self, samples: Sequence[Sample], version: int) -> None:
        """Keep the log-probs under the weights that generated, before an earlier update changes them."""
        logprobs = self._read(self._policy.logprobs, samples, version)
        for sample in samples:
            sample.old_logprobs = logprobs[sample.id].tolist()

    def consult(self, teacher: Teacher, samples: Sequence[Sample], version: int) -> None:
        found = self._read(teacher.top_k_logits, samples, version, teacher.packs)
        for sample in samples:
            sample.teacher = Likeliest(*found[sample.id].transpose(1, 0, 2))

    def _read(
        self,
        network: Callable[[list[PackedBatch]], list[Tensor]],
        samples: Sequence[Sample],
        version: int,
        packs: bool = True,
    ) -> dict[int, np.ndarray]:
        """By sample id, an array with a row for each of its targets."""
        hand = self._dealer.deal(samples, self._logprob_budget if packs else 1)
        batches = [collate(batch, lambda _: 0.0, version) for batch in hand.batches]
        results = {
            id: rows.numpy()
            for batch, result in zip(batches, network(batches), strict=False)
            for id, rows in zip(batch.sample_ids, result.cpu().split(batch.response_lengths), strict=False)
        }
        return self._dealer.give_back(hand, results)

    def _counted(self, sample: Sample) -> bool:
        return not (sample.truncated and self._algorithm.mask_truncated)

    def _has_gradient(self, sample: Sample) -> bool:
        algorithm = self._algorithm
        return self._counted(sample) and bool(sample.advantage or algorithm.kl_coef or not algorithm.rewarded)

    def _counts(self, samples: Sequence[Sample]) -> dict[str, float]:
        counted = [sample for sample in samples if self._counted(sample)]
        return {
            "samples": len(samples),
            "response_tokens": sum(len(sample.predicted) for sample in samples),
            "prompt_tokens": sum(len(sample) + 1 - len(sample.predicted) for sample in samples),
            "truncated": sum(sample.truncated for sample in samples),
            "zero_advantage": sum(not sample.advantage for sample in samples),
            "counted_samples": len(counted),
            "counted_tokens": sum(len(sample.predicted) for sample in counted),
        }

    def _weight(self, counts: dict[str, float], sample: Sample) -> float:
        if not self._counted(sample):
            return 0.0
        if self._algorithm.average == "sequence":
            return 1 / (counts["counted_samples"] * len(sample.predicted))
        return 1 / counts["counted_tokens"]
