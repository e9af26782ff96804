"""A micro-batch: samples packed end to end, with no padding between them and with each shared prompt once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainer.batch.kept import KeptSets
from trainer.batch.samples import COLUMNS, Image, Sample


class TokenStats(NamedTuple):
    """What a policy returns for each target, in float32, at the sampling temperature."""

    logprobs: Tensor
    entropy: Tensor
    top_k_logprobs: Tensor  # [targets, k]: the log-probs of the teacher's most likely tokens


class Segment(NamedTuple):
    """The tokens of one sample in a micro-batch."""

    tokens: int
    shared: int = 0  # if above 0, it follows a prompt of this length, which begins the last segment that has none


@dataclass(frozen=True)
class PackedBatch:
    """The tensors of a micro-batch. A target is a token that is trained on, and a segment is one attention sequence."""

    sample_ids: list[int]  # empty in a padding batch
    response_lengths: list[int]  # in targets
    longest: int  # the most tokens in one sample
    # [tokens]
    tokens: Tensor
    positions: Tensor  # with images, [tokens, 3]: time, row and column
    # [segments + 1]: where each segment's queries and keys begin. Its queries are the last of its keys.
    query_offsets: Tensor
    key_offsets: Tensor
    key_rows: Tensor | None  # which token each key is, among all context-parallel ranks'; None if each is its own
    # [targets]: one for each token that is trained on
    target_rows: Tensor  # the token whose output predicts it
    targets: Tensor
    weights: Tensor  # of each target in the loss
    advantages: Tensor
    columns: dict[str, Tensor]  # the samples' per-token columns, at their targets
    own_targets: Tensor | None = None  # in one context-parallel rank's share: which targets it predicts
    images: tuple[Image, ...] = ()
    image_rows: Tensor | None = None  # [tokens]: which of all the images' tokens each is, or -1
    # These stay on the host.
    segments: tuple[Segment, ...] = ()  # of the whole batch, also after `share`
    kept: KeptSets | None = None  # of each target; in a context-parallel rank's share, of its own targets
    routes: np.ndarray | None = None  # [tokens, layers, top_k] of the whole batch, also after `padded` and `share`
    sample_rows: Sequence[np.ndarray] = ()  # which of the whole batch's tokens are each sample's

    @property
    def asked(self) -> Tensor:
        """Return the tokens whose log-probs are wanted, as [targets, 1 + k]: each target, and the teacher's top k."""
        own = self.targets[:, None]
        return torch.cat([own, self.columns["teacher_tokens"]], 1) if "teacher_tokens" in self.columns else own

    def to(self, device: torch.device, staged: Callable[[Tensor], Tensor] | None = None) -> Self:
        """Return the batch on `device`. Given the device's `staged`, the host does not wait for the uploads."""

        def move(tensor: Tensor) -> Tensor:
            return staged(tensor).to(device, non_blocking=True) if staged else tensor.to(device)

        moved: dict[str, Any] = {name: move(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **moved, columns={name: move(column) for name, column in self.columns.items()})

    def padded(self, length: int) -> Self:
        """Return the batch filled up to `length` tokens with sequences that predict nothing.

        They repeat real tokens, so that they are not all routed to one expert.
        """
        tokens = len(self.tokens)
        if length == tokens:
            return self
        extra = torch.arange(length - tokens)
        lengths = [len(run) for run in extra.split(self.longest)]
        ends = offsets(lengths)[1:]
        positions = extra % self.longest
        return replace(
            self,
            tokens=torch.cat([self.tokens, self.tokens[extra % tokens]]),
            positions=torch.cat([self.positions, positions[:, None].expand(-1, 3) if self.images else positions]),
            image_rows=None if self.image_rows is None else torch.cat([self.image_rows, torch.full_like(extra, -1)]),
            query_offsets=torch.cat([self.query_offsets, tokens + ends]),
            key_offsets=torch.cat([self.key_offsets, self.key_offsets[-1] + ends]),
            key_rows=None if self.key_rows is None else torch.cat([self.key_rows, tokens + extra]),
            segments=(*self.segments, *map(Segment, lengths)),
        )

    def share(self, rank: int, ranks: int) -> Self:
        """Return a context-parallel rank's shard of the batch."""
        if ranks == 1:
            return self
        held = context_parallel_rows(len(self.tokens), ranks)
        gathered = held.flatten().argsort()  # each token's place once all ranks' are gathered
        key_rows = gathered if self.key_rows is None else gathered[self.key_rows]
        segments = list(zip(pairwise(self.query_offsets.tolist()), pairwise(self.key_offsets.tolist()), strict=True))
        queries, keys = [], []
        for first, last in held[rank].view(2, -1)[:, [0, -1]].tolist():
            for (start, end), (key_start, key_end) in segments:
                if start <= last and end > first:
                    keys.append(key_rows[key_start : key_end - max(end - last - 1, 0)])
                    queries.append(min(end, last + 1) - max(start, first))
        rows = gathered[self.target_rows] - rank * held.shape[1]
        own = ((rows >= 0) & (rows < held.shape[1])).nonzero()[:, 0]
        return replace(
            self,
            tokens=self.tokens[held[rank]],
            positions=self.positions[held[rank]],
            image_rows=None if self.image_rows is None else self.image_rows[held[rank]],
            query_offsets=offsets(queries),
            key_offsets=offsets([len(each) for each in keys]),
            key_rows=torch.cat(keys),
            target_rows=rows[own],
            own_targets=own,
            kept=self.kept and self.kept.at(own.numpy()),
        )


def context_parallel_rows(tokens: int, ranks: int) -> Tensor:
    """Return which tokens each context-parallel rank holds, as [ranks, tokens of one].

    Each has an early and a late chunk, so that all ranks attend to about as many keys.
    """
    if ranks == 1:
        return torch.arange(tokens)[None]
    runs = torch.arange(tokens).view(2 * ranks, -1)
    return torch.cat([runs[:ranks], runs.flip(0)[:ranks]], 1)


def collate(samples: Sequence[Sample], weight: Callable[[Sample], float]) -> PackedBatch:
    """Pack samples into a micro-batch. This is the only place where the loss mask is applied.

    `weight` gives the weight in the loss of each of a sample's targets. Without samples, the result is a padding batch
    with one token of weight 0. Of adjacent samples with the same prompt, only the first holds the prompt's tokens, and
    the others attend to that copy.
    """
    real = bool(samples)
    samples = samples or [Sample(0, [0], [0])]
    tokens: list[int] = []
    positions, keys, target_rows, sample_rows = [], [], [], []
    has_images = any(sample.images for sample in samples)
    placed: list[tuple[Image, int]] = []  # each with the row of its first token
    for _, (*group,) in groupby(samples, lambda sample: sample.prompt_key):
        prompt = group[0].prompt
        shared = np.arange(len(tokens), len(tokens) + len(prompt))
        for index, sample in enumerate(group):
            own = sample.response[:-1] if index else prompt + sample.response[:-1]
            rows = np.concatenate([shared[: len(sample) - len(own)], np.arange(len(tokens), len(tokens) + len(own))])
            target_rows.append(rows[len(prompt) - 1 :][sample.target_positions])
            sample_rows.append(rows)
            if own:
                tokens += own
                first = len(sample) - len(own)
                positions.append((_on_three_axes(sample) if has_images else np.arange(len(sample)))[first:])
                placed += [(image, rows[image.start]) for image in sample.images if image.start >= first]
                keys.append(rows)
    lengths = [len(sample.target_positions) for sample in samples]

    def joined(parts: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(dtype)

    def at_targets(name: str, dtype: torch.dtype) -> Tensor:
        return joined([_masked(getattr(sample, name), sample) for sample in samples], dtype)

    def repeated(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).repeat_interleave(torch.tensor(lengths))

    return PackedBatch(
        sample_ids=[sample.id for sample in samples if real],
        response_lengths=lengths,
        longest=max(len(sample) for sample in samples),
        tokens=torch.tensor(tokens),
        positions=joined(positions, torch.long),
        query_offsets=offsets([len(each) for each in positions]),
        key_offsets=offsets([len(each) for each in keys]),
        key_rows=joined(keys, torch.long) if sum(map(len, keys)) > len(tokens) else None,
        target_rows=joined(target_rows, torch.long),
        targets=at_targets("response", torch.long),
        weights=repeated([weight(sample) if real else 0.0 for sample in samples]),
        advantages=repeated([sample.advantage for sample in samples]),
        columns={
            name: at_targets(name, getattr(torch, column.dtype))
            for name, column in COLUMNS.items()
            if getattr(samples[0], name) is not None
        },
        images=tuple(image for image, _ in placed),
        image_rows=_image_rows(placed, len(tokens)) if has_images else None,
        segments=tuple(Segment(len(own), len(seen) - len(own)) for own, seen in zip(positions, keys, strict=True)),
        kept=_kept_at_targets(samples),
        routes=_packed_routes(samples, sample_rows, len(tokens)),
        sample_rows=sample_rows,
    )


def _kept_at_targets(samples: Sequence[Sample]) -> KeptSets | None:
    assert all(len(s.kept.sizes) == len(s.response) for s in samples if s.kept), "each token must have a kept set"
    parts = [sample.kept.at(sample.target_positions) for sample in samples if sample.kept]
    return KeptSets.joined(parts) if parts else None


def _packed_routes(samples: Sequence[Sample], sample_rows: Sequence[np.ndarray], tokens: int) -> np.ndarray | None:
    if (first := samples[0].routes) is None:
        return None
    routes = np.empty((tokens, *first.shape[1:]), first.dtype)
    for sample, rows in zip(samples, sample_rows, strict=True):
        assert sample.routes is not None and len(sample.routes) == len(rows), "each token must have its experts"
        routes[rows] = sample.routes
    return routes


def _masked(column: Any, sample: Sample) -> np.ndarray:
    assert len(column) == len(sample.response), "a per-token column must be aligned with the response"
    return np.asarray(column) if sample.loss_mask is None else np.asarray(column)[sample.loss_mask]


def _on_three_axes(sample: Sample) -> np.ndarray:
    """Return each token's time, row and column, as [tokens, 3], for multimodal RoPE.

    An image's tokens share a time, and count their rows and columns from it. Text continues after its longer side.
    """
    positions = np.arange(len(sample))[:, None].repeat(3, 1)
    for image in sample.images:
        end = image.start + image.tokens
        positions[image.start : end] = positions[image.start] + np.pad(image.cells, ((0, 0), (1, 0)))
        positions[end:] -= image.tokens - max(image.height, image.width)
    return positions


def _image_rows(placed: Sequence[tuple[Image, int]], tokens: int) -> Tensor:
    """Return for each token which of the images' tokens it is, or -1 for text.

    This goes by position and not by token id, because the model may sample the token that stands for an image.
    """
    covered = torch.zeros(tokens, dtype=torch.bool)
    for image, row in placed:
        covered[row : row + image.tokens] = True
    return (covered.cumsum(0) - 1).where(covered, -1)


def offsets(lengths: Sequence[int]) -> Tensor:
    """Return where each of some consecutive segments begins, and where the last one ends."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
