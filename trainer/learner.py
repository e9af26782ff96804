"""Turns scored samples into optimizer updates."""

import functools
import math
from collections.abc import Sequence

from trainer.algorithms.losses import grpo_loss
from trainer.batch import PackedBatch, collate, pack
from trainer.config import Config
from trainer.control.world import World
from trainer.policy.megatron import Policy
from trainer.samples import Sample


class Learner:
    def __init__(self, config: Config, policy: Policy, world: World, micro_batch_tokens: int) -> None:
        self._algorithm = config.algorithm
        self._policy = policy
        self._world = world
        self._budget = config.train.micro_batch_tokens or micro_batch_tokens

    def remember_logprobs(self, samples: Sequence[Sample], version: int) -> None:
        """Keep the log-probs under the weights that generated, before an earlier update changes them."""
        logprobs = self._policy.logprobs(self._batches(samples, None, 1.0, version))
        for sample in samples:
            sample.old_logprobs = logprobs[sample.id]

    def backward(self, samples: Sequence[Sample], advantages: Sequence[float], version: int) -> dict[str, float]:
        """Leave one update's gradients in the policy, from this rank's share of its samples. Returns global sums."""
        if self._algorithm.kl_coef:
            with self._policy.as_reference():
                logprobs = self._policy.logprobs(self._batches(samples, None, 1.0, version))
            for sample in samples:
                sample.reference_logprobs = logprobs[sample.id]
        counts = self._world.sum_by_name(
            {
                "response_tokens": sum(len(sample.response) for sample in samples),
                "prompt_tokens": sum(len(sample.prompt) for sample in samples),
                "truncated": sum(sample.truncated for sample in samples),
            }
        )
        batches = self._batches(samples, advantages, 1 / counts["response_tokens"], version)
        sums = self._policy.backward(batches, functools.partial(grpo_loss, algorithm=self._algorithm))
        return counts | self._world.sum_by_name({"kl": 0.0} | sums)

    def update(
        self, samples: Sequence[Sample], advantages: Sequence[float], version: int, lr: float
    ) -> dict[str, float]:
        sums = self.backward(samples, advantages, version)
        norm = self._policy.optimizer.step(lr)
        applied = math.isfinite(norm)
        return sums | {"grad_norm": norm if applied else 0.0, "skipped_updates": float(not applied)}

    def _batches(
        self, samples: Sequence[Sample], advantages: Sequence[float] | None, weight: float, version: int
    ) -> list[PackedBatch]:
        """Every rank gets the same number of micro-batches, so that none waits in a collective for ever."""
        groups = pack(samples, self._budget)
        groups += [[]] * (int(self._world.max([len(groups)])[0]) - len(groups))
        return [collate(group, advantages, weight, version) for group in groups]
