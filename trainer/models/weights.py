"""A checkpoint's tensors, how they are sharded over ranks, and which Megatron parameter holds each of them."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from trainer.models.slices import TensorSlice

Group = Literal["attention", "mlp", "experts"]


@dataclass(frozen=True)
class Weight:
    """One Hugging Face tensor."""

    name: str
    shape: tuple[int, ...]
    layer: int  # the embedding belongs to the first layer, and the head to the last
    axis: int | None = None  # the axis along which tensor parallelism shards it
    unit: int = 1  # this many entries are never separated: a head, or a gate with its value
    sections: tuple[int, ...] = ()  # if it joins several tensors along its first axis, their lengths
    expert: int | None = None  # the expert that it belongs to, if experts are stored one by one
    stacked: bool = False  # its first axis indexes the experts
    vocabulary: bool = False  # its first axis indexes the vocabulary
    float32: bool = False  # it stays in float32, whatever the model's precision

    @property
    def region(self) -> TensorSlice:
        """Return the slice that covers the full tensor."""
        return TensorSlice(self.name, (0,) * len(self.shape), self.shape)

    @property
    def routed(self) -> bool:
        """Return whether the tensor belongs to routed experts."""
        return self.stacked or self.expert is not None

    def tensor_shares(self, rank: int, ranks: int, padding: int = 1) -> list[TensorSlice]:
        """Return a tensor-parallel rank's slice of each section, after padding the axis to a multiple of `padding`.

        If there are more ranks than heads, adjacent ranks hold the same head.
        """
        if self.axis is None:
            return [self.region]
        shares = []
        for start, end in pairwise([0, *accumulate(self.sections or [self.shape[self.axis]])]):
            units = -((start - end) // (self.unit * padding)) * padding
            each = -(-units // ranks)
            first = start + self.unit * (rank * units // ranks if ranks > units else rank * each)
            shares.append(self.region.narrow(self.axis, first, first + each * self.unit))
        return shares

    def tensor_share_size(self, ranks: int) -> int:
        """Return the most elements that one tensor-parallel rank holds."""
        return sum(region.size for region in self.tensor_shares(0, ranks))

    def expert_shares(self, rank: int, each: int) -> list[TensorSlice]:
        """Return an expert-parallel rank's slice, if it has one. Every rank holds `each` complete experts."""
        if self.expert is None:
            return [self.region.narrow(0, rank * each, (rank + 1) * each)]
        return [self.region] if self.expert // each == rank else []


@dataclass(frozen=True)
class ParamMapping:
    """One Megatron parameter. On each rank, it is that rank's shards of `parts`, concatenated."""

    parameter: str
    parts: tuple[Weight, ...]
    group: Group | None = None  # its group in `lora.targets`, if LoRA can adapt it
    absorbed: bool = False  # vLLM folds it into other matrices, and so cannot apply an adapter beside it
