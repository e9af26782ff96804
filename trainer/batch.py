"""The one batch type: samples packed end to end, with no padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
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
    # In one context-parallel rank's share: where its keys are among all ranks' tokens, and which targets it predicts
    key_rows: Tensor | None = None
    own_targets: Tensor | None = None

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **moved)

    def padded(self, length: int) -> Self:
        """With sequences that predict nothing at the end. They repeat real tokens, so no expert gets all of them."""
        tokens = len(self.tokens)
        if length == tokens:
            return self
        extra = torch.arange(length - tokens)
        ends = torch.tensor([*range(tokens + self.longest, length, self.longest), length], dtype=torch.int32)
        offsets = torch.cat([self.query_offsets, ends])
        return replace(
            self,
            tokens=torch.cat([self.tokens, self.tokens[extra % tokens]]),
            positions=torch.cat([self.positions, extra % self.longest]),
            query_offsets=offsets,
            key_offsets=offsets,
        )

    def share(self, rank: int, ranks: int) -> Self:
        """A context-parallel rank's tokens: an early and a late run, so that all ranks attend to about as many keys."""
        if ranks == 1:
            return self
        runs = torch.arange(len(self.tokens)).view(2 * ranks, -1)
        held = torch.cat([runs[:ranks], runs.flip(0)[:ranks]], 1)  # [ranks, tokens of one]
        gathered = held.flatten().argsort()  # each token's place once all ranks' are gathered
        queries, keys = [], []
        for first, last in held[rank].view(2, -1)[:, [0, -1]].tolist():
            for start, end in pairwise(self.query_offsets.tolist()):
                if start <= last and end > first:
                    keys.append(gathered[start : min(end, last + 1)])
                    queries.append(min(end, last + 1) - max(start, first))
        rows = gathered[self.target_rows] - rank * held.shape[1]
        own = ((rows >= 0) & (rows < held.shape[1])).nonzero()[:, 0]
        return replace(
            self,
            tokens=self.tokens[held[rank]],
            positions=self.positions[held[rank]],
            query_offsets=torch.tensor([0, *accumulate(queries)], dtype=torch.int32),
            key_offsets=torch.tensor([0, *accumulate(map(len, keys))], dtype=torch.int32),
            key_rows=torch.cat(keys),
            target_rows=rows[own],
            own_targets=own,
        )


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
