"""Turns scored samples into optimizer updates."""

import functools
import math
from collections import Counter
from collections.abc import Sequence

from trainer import packing
from trainer.algorithms.losses import grpo_loss
from trainer.batch import PackedBatch, collate
from trainer.config import Config
from trainer.control.world import World
from trainer.policy.megatron import Policy
from trainer.samples import Sample


class Learner:
    """Each rank brings the samples that it keeps. They are lent to the ranks of whichever replica has room."""

    def __init__(self, config: Config, policy: Policy, world: World, micro_batch_tokens: int) -> None:
        self._algorithm = config.algorithm
        self._policy = policy
        self._world = world
        self._budget = config.train.micro_batch_tokens or micro_batch_tokens * config.train.cp
        self._logprob_budget = config.train.logprob_batch_tokens or 2 * self._budget

    def remember_logprobs(self, samples: Sequence[Sample], version: int) -> None:
        """Keep the log-probs under the weights that generated, before an earlier update changes them."""
        logprobs = self._logprobs(samples, version)
        for sample in samples:
            sample.old_logprobs = logprobs[sample.id]

    def backward(self, samples: Sequence[Sample], advantages: Sequence[float], version: int) -> dict[str, float]:
        """Leave one update's gradients in the policy. Returns global sums."""
        if self._algorithm.kl_coef:
            with self._policy.as_reference():
                logprobs = self._logprobs(samples, version)
            for sample in samples:
                sample.reference_logprobs = logprobs[sample.id]
        counts = self._world.sum_by_name(
            {
                "response_tokens": sum(len(sample.response) for sample in samples),
                "prompt_tokens": sum(len(sample.prompt) for sample in samples),
                "truncated": sum(sample.truncated for sample in samples),
            }
        )
        groups, _ = self._deal(samples, self._budget)
        batches = [collate(group, advantages, 1 / counts["response_tokens"], version) for group in groups]
        own = self._policy.backward(batches, functools.partial(grpo_loss, algorithm=self._algorithm))
        sums = Counter[str]()
        for reported in self._world.all_gather(dict(own)):
            sums.update(reported)
        return counts | {"kl": 0.0} | sums

    def update(
        self, samples: Sequence[Sample], advantages: Sequence[float], version: int, lr: float
    ) -> dict[str, float]:
        sums = self.backward(samples, advantages, version)
        norm = self._policy.optimizer.step(lr)
        applied = math.isfinite(norm)
        return sums | {"grad_norm": norm if applied else 0.0, "skipped_updates": float(not applied)}

    def _logprobs(self, samples: Sequence[Sample], version: int) -> dict[int, list[float]]:
        groups, keepers = self._deal(samples, self._logprob_budget)
        batches: list[PackedBatch] = [collate(group, None, 1.0, version) for group in groups]
        parcels: list[list[tuple[int, list[float]]]] = [[] for _ in range(self._world.size)]
        for id, values in self._policy.logprobs(batches).items():
            parcels[keepers[id]].append((id, values))
        return dict(self._world.exchange(parcels))

    def _deal(self, samples: Sequence[Sample], budget: int) -> tuple[list[list[Sample]], dict[int, int]]:
        """The micro-batches of this rank's replica, and the rank that keeps each sample."""
        world, layout, own = self._world, self._policy.layout, {sample.id: sample for sample in samples}
        kept = world.all_gather({id: len(sample) for id, sample in own.items()})
        plan = packing.balance({id: n for lengths in kept for id, n in lengths.items()}, layout.replicas, budget)
        parcels = [[own[id] for group in groups for id in group if id in own] for groups in plan]
        lent = {sample.id: sample for sample in world.exchange([parcels[layout.replica(r)] for r in range(world.size)])}
        groups = [[lent[id] for id in group] for group in plan[layout.replica(world.rank)]]
        return groups, {id: rank for rank, lengths in enumerate(kept) for id in lengths}
