"""Turns samples into optimizer updates."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from trainer.algorithms import Algorithm
from trainer.backends.base import Policy
from trainer.backends.teacher import Teacher
from trainer.batch.packed import PackedBatch, collate
from trainer.batch.samples import Sample
from trainer.config import Config
from trainer.core.attempt import Attempt
from trainer.learner.balancer import LoadBalancer
from trainer.learner.objective import micro_batch_loss
from trainer.records import metrics
from trainer.runtime.distributed import ControlGroup


class Learner:
    """Runs samples through the policy.

    Every method is collective: all training ranks call it together, each with the samples that it owns. The sums that
    they return are over all ranks.
    """

    def __init__(
        self, config: Config, algorithm: Algorithm, policy: Policy, world: ControlGroup, micro_batch_tokens: int
    ) -> None:
        """`micro_batch_tokens` is the device's default, for a config that gives none."""
        self.policy, self.algorithm = policy, algorithm
        self.optimizer_steps_begun = 0  # in this attempt; while it stays the same, so do the weights
        self._settings, self._world = config.algorithm, world
        self._loss_metrics, self._length_limit = metrics.of_loss(config), config.response_tokens("train")
        self._records_routes = config.train.routing_replay == "trainer"
        self._cuts = config.rollout.cuts_distribution
        self._balancer = LoadBalancer(world, policy.layout)
        self._training_tokens = config.train.micro_batch_tokens or micro_batch_tokens * config.train.cp
        self._forward_tokens = config.train.logprob_batch_tokens or 2 * self._training_tokens
        if not policy.packs:
            self._training_tokens = self._forward_tokens = 1
            given = config.train.model_dump(include={"micro_batch_tokens", "logprob_batch_tokens"}, exclude_none=True)
            for key, value in given.items():
                Attempt.from_environment().notice(
                    f"train.{key}={value} has no effect: this model's samples cannot be packed, so each runs alone"
                )

    def update(self, samples: Sequence[Sample], lr: float) -> dict[str, float]:
        """Make one optimizer update on a minibatch, and return the sums for its metrics."""
        if self.algorithm.needs_reference:
            with self.policy.as_reference():
                for sample, logprobs in self._forward(self.policy.logprobs, samples):
                    sample.reference_logprobs = logprobs.tolist()
        sums = self.forward_backward(samples, self._has_gradient)
        self.optimizer_steps_begun += 1
        norm = self.policy.step(lr)
        applied = math.isfinite(norm)
        return sums | {"grad_norm": norm if applied else 0.0, "skipped_updates": float(not applied)}

    def measure(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Return the loss and the other sums of some samples, without computing a gradient."""
        return self.forward_backward(samples, None)

    def forward_backward(
        self, samples: Sequence[Sample], has_gradient: Callable[[Sample], bool] | None
    ) -> dict[str, float]:
        """Return the sums of all samples, and leave in the policy the gradient of those that `has_gradient` selects."""
        sequences = _sequences(samples)
        backward = [sample for sample in sequences if has_gradient and has_gradient(sample)]
        forward = [sample for sample in sequences if not (has_gradient and has_gradient(sample))]
        counts = self._world.sum_by_name(self._counts(samples, sequences) | {"forward_only": len(forward)})
        weight = functools.partial(self._token_weight, counts)
        loss = functools.partial(micro_batch_loss, loss=self.algorithm.loss, in_table=self._loss_metrics)
        passes = [(forward, self._forward_tokens, False)] if counts["forward_only"] else []
        passes += [(backward, self._training_tokens, True)] if has_gradient else []
        own = dict.fromkeys(("loss", "entropy", "prob_error", *self._loss_metrics), 0.0)
        for members, budget, train in passes:
            batches = [collate(batch, weight) for batch in self._balancer.balance(members, budget).batches]
            for name, value in self.policy.run(batches, loss, train).items():
                own[name] = own.get(name, 0.0) + value
        return counts | self._world.sum_by_name(own | {"flops": self.policy.spent()})

    def compute_old_logprobs(self, samples: Sequence[Sample]) -> None:
        """Store each sample's log-probs under the current weights, before an update changes them.

        If the trainer's own routes are to be replayed, this pass records them.
        """
        if not self._records_routes:
            for sample, logprobs in self._forward(self.policy.logprobs, samples, replay=True):
                sample.old_logprobs = logprobs.tolist()
            return
        for sample, (logprobs, routes) in self._by_sample(self._logprobs_and_routes, samples):
            sample.old_logprobs, sample.routes = sample.aligned(logprobs).tolist(), routes

    def teacher_forward(self, teacher: Teacher, samples: Sequence[Sample]) -> None:
        """Store the teacher's most likely tokens and their logits in each sample."""
        for sample, top_k in self._forward(teacher.top_k_logits, samples, teacher.packs):
            sample.teacher_tokens, sample.teacher_logits = top_k.transpose(1, 0, 2)

    def _logprobs_and_routes(self, batches: list[PackedBatch]) -> list[list[tuple[np.ndarray, np.ndarray]]]:
        with self.policy.recording_routes() as routes:
            logprobs = _split(batches, self.policy.logprobs(batches))
        return [
            [(values, whole[rows]) for values, rows in zip(by_sample, batch.sample_rows, strict=True)]
            for batch, by_sample, whole in zip(batches, logprobs, routes, strict=False)
        ]

    def _forward(
        self,
        network: Callable[[list[PackedBatch]], list[Tensor]],
        samples: Sequence[Sample],
        packs: bool = True,
        replay: bool = False,
    ) -> list[tuple[Sample, np.ndarray]]:
        """Run a pass without gradients, and return each sample with its results, aligned with its response."""
        results = self._by_sample(lambda batches: _split(batches, network(batches)), samples, packs, replay)
        return [(sample, sample.aligned(values)) for sample, values in results]

    def _by_sample[T](
        self,
        run: Callable[[list[PackedBatch]], list[list[T]]],
        samples: Sequence[Sample],
        packs: bool = True,
        replay: bool = False,
    ) -> list[tuple[Sample, T]]:
        """Return each of this rank's samples with its result. Without `replay`, the routers choose the experts."""
        samples = _sequences(samples)
        sent = samples if replay else [replace(sample, routes=None) for sample in samples]
        micro_batches = self._balancer.balance(sent, self._forward_tokens if packs else 1)
        batches = [collate(batch, lambda _: 0.0) for batch in micro_batches.batches]
        results = {
            id: result
            for batch, by_sample in zip(batches, run(batches), strict=False)
            for id, result in zip(batch.sample_ids, by_sample, strict=False)
        }
        returned = self._balancer.return_to_owners(micro_batches, results)
        return [(sample, returned[sample.id]) for sample in samples]

    def _in_loss(self, sample: Sample) -> bool:
        return not (sample.truncated and self._settings.mask_truncated)

    def _has_gradient(self, sample: Sample) -> bool:
        return self._in_loss(sample) and not (self.algorithm.skip_zero_advantage and sample.advantage == 0)

    def _counts(self, samples: Sequence[Sample], sequences: Sequence[Sample]) -> dict[str, float]:
        """Return the denominators. An episode counts as one sample, however many branches it has."""
        samples = [sample for sample in samples if sample.response]
        counted = [sample for sample in samples if self._in_loss(sample)]
        return {
            "samples": len(samples),
            "response_tokens": sum(sample.trained_tokens for sample in samples),
            "prompt_tokens": sum(len(sample) + 1 - len(sample.target_positions) for sample in sequences),
            "truncated": sum(sample.truncated for sample in samples),
            "zero_advantage": sum(not sample.advantage for sample in samples),
            "counted_samples": len(counted),
            "counted_tokens": sum(sample.trained_tokens for sample in counted),
        } | ({"kept_tokens": sum(len(s.kept.tokens) for s in sequences if s.kept)} if self._cuts else {})

    def _token_weight(self, counts: dict[str, float], sample: Sample) -> float:
        """Return the weight in the loss of each of a sample's trained tokens."""
        if not self._in_loss(sample):
            return 0.0
        if self._settings.average == "sequence":
            return 1 / (counts["counted_samples"] * (sample.episode_targets or len(sample.target_positions)))
        if self._settings.average == "constant":
            return 1 / (counts["counted_samples"] * self._length_limit)
        return 1 / counts["counted_tokens"]


def _split(batches: Sequence[PackedBatch], results: Sequence[Tensor]) -> list[list[np.ndarray]]:
    """Split each batch's rows by sample. On a rank that does not report for its replica there are no results."""
    return [
        [rows.numpy() for rows in result.cpu().split(batch.response_lengths)]
        for batch, result in zip(batches, results, strict=False)
    ]


def _sequences(samples: Sequence[Sample]) -> list[Sample]:
    """Return what goes through the model: each branch, and nothing of an episode that failed before its first turn."""
    return [each for sample in samples if sample.response for each in sample.sequences()]
