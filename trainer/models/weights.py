"""A checkpoint's tensors, how they are sharded over ranks, and which Megatron parameter holds each of them."""

from dataclasses import dataclass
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

    def tensor_share(self, rank: int, ranks: int, padding: int = 1) -> TensorSlice:
        """Return a tensor-parallel rank's shard, after padding the axis to a multiple of `padding`.

        If there are more ranks than heads, adjacent ranks hold the same head.
        """
        if self.axis is None:
            return self.region
        units = -(-self.shape[self.axis] // (self.unit * padding)) * padding
        each = -(-units // ranks)
        first = rank * units // ranks if ranks > units else rank * each
        return self.region.narrow(self.axis, first * self.unit, (first + each) * self.unit)

    def expert_share(self, rank: int, each: int) -> TensorSlice | None:
        """Return the shard of an expert-parallel rank, or None. Every rank holds `each` complete experts."""
        if self.expert is None:
            return self.region.narrow(0, rank * each, (rank + 1) * each)
        return self.region if self.expert // each == rank else None


@dataclass(frozen=True)
class ParamMapping:
    """One Megatron parameter. On each rank, it is that rank's shards of `parts`, concatenated."""

    parameter: str
    parts: tuple[Weight, ...]
    group: Group | None = None  # its group in `lora.targets`, if LoRA can adapt it
