"""A checkpoint's tensors, how ranks share them, and which of Megatron's parameters holds each."""

from dataclasses import dataclass
from typing import Literal

from trainer.models.slices import TensorSlice

Group = Literal["attention", "mlp", "experts"]


@dataclass(frozen=True)
class Weight:
    """One Hugging Face tensor."""

    name: str
    shape: tuple[int, ...]
    layer: int  # the embedding counts to the first layer, and the head to the last
    axis: int | None = None  # along which tensor parallelism cuts it
    unit: int = 1  # so many entries stay together: a head, or a gate with its value
    expert: int | None = None  # it is this expert's alone
    stacked: bool = False  # its first axis counts the experts
    vocabulary: bool = False  # its first axis counts the tokens
    float32: bool = False  # whatever the model's precision

    @property
    def region(self) -> TensorSlice:
        return TensorSlice(self.name, (0,) * len(self.shape), self.shape)

    @property
    def routed(self) -> bool:
        return self.stacked or self.expert is not None

    def tensor_share(self, rank: int, ranks: int, padding: int = 1) -> TensorSlice:
        """A tensor-parallel rank's part, if the axis is first padded to a multiple of `padding`.

        Where there are more ranks than heads, neighbours hold the same head.
        """
        if self.axis is None:
            return self.region
        units = -(-self.shape[self.axis] // (self.unit * padding)) * padding
        each = -(-units // ranks)
        first = rank * units // ranks if ranks > units else rank * each
        return self.region.narrow(self.axis, first * self.unit, (first + each) * self.unit)

    def expert_share(self, rank: int, each: int) -> TensorSlice | None:
        """The part of an expert-parallel rank that holds `each` whole experts."""
        if self.expert is None:
            return self.region.narrow(0, rank * each, (rank + 1) * each)
        return self.region if self.expert // each == rank else None


@dataclass(frozen=True)
class ParamMapping:
    """One of Megatron's parameters. On each rank it is that rank's shares of `parts`, end to end."""

    parameter: str
    parts: tuple[Weight, ...]
    group: Group | None = None  # for a matrix that LoRA can adapt
