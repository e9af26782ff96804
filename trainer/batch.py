"""The one batch type: samples packed end to end, with no padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from trainer.samples import Sample


class TokenStats(NamedTuple):
    """What a policy returns for each target, in float32, at the sampling temperature."""

    logprobs: Tensor
    entropy: Tensor


@dataclass(frozen=True)
class PackedBatch:
    sample_ids: list[int]  # empty in a padding batch
    response_lengths: list[int]
    policy_version: int  # how many steps had been trained when these samples were drawn
    longest: int
    # [tokens]
    tokens: Tensor
    positions: Tensor
    # [samples + 1]: where each sample's queries and keys begin
    query_offsets: Tensor
    key_offsets: Tensor
    # [targets]: one for each response token
    target_rows: Tensor  # the token whose output predicts it
    targets: Tensor
    weights: Tensor
    advantages: Tensor
    rollout_logprobs: Tensor
    old_logprobs: Tensor | None
    reference_logprobs: Tensor | None

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **moved)


def pack(samples: Sequence[Sample], budget: int) -> list[list[Sample]]:
    """First fit, longest first. A sample above the budget goes alone."""
    bins: list[list[Sample]] = []
    room: list[int] = []
    for sample in sorted(samples, key=lambda sample: (-len(sample), sample.id)):
        index = next((index for index, free in enumerate(room) if free >= len(sample)), len(bins))
        if index == len(bins):
            bins.append([])
            room.append(budget)
        bins[index].append(sample)
        room[index] -= len(sample)
    return [sorted(members, key=lambda sample: sample.id) for members in bins]


def collate(samples: Sequence[Sample], advantages: Sequence[float] | None, weight: float, version: int) -> PackedBatch:
    """`advantages` is indexed by sample id. With no samples, the batch has one token of weight 0."""
    real = bool(samples)
    samples = samples or [Sample(0, [0], [0], [0.0], False)]
    offsets = [0, *accumulate(len(sample) for sample in samples)]
    lengths = [len(sample.response) for sample in samples]

    def joined(name: str) -> Tensor | None:
        parts = [getattr(sample, name) for sample in samples]
        return None if parts[0] is None else torch.tensor([value for part in parts for value in part])

    segments = torch.tensor(offsets, dtype=torch.int32)
    return PackedBatch(
        sample_ids=[sample.id for sample in samples if real],
        response_lengths=lengths,
        policy_version=version,
        longest=max(len(sample) for sample in samples),
        tokens=torch.tensor([token for sample in samples for token in (sample.prompt + sample.response)[:-1]]),
        positions=torch.cat([torch.arange(len(sample)) for sample in samples]),
        query_offsets=segments,
        key_offsets=segments,
        target_rows=torch.cat([torch.arange(end - n, end) for end, n in zip(offsets[1:], lengths, strict=True)]),
        targets=torch.tensor([token for sample in samples for token in sample.response]),
        weights=torch.full((sum(lengths),), weight if real else 0.0),
        advantages=torch.tensor([advantages[s.id] if advantages else 0.0 for s in samples for _ in s.response]),
        rollout_logprobs=torch.tensor([value for sample in samples for value in sample.rollout_logprobs]),
        old_logprobs=joined("old_logprobs"),
        reference_logprobs=joined("reference_logprobs"),
    )
