"""Finds each expert's matrices in a checkpoint that stacks a layer's experts into two tensors.

The rest of the trainer sees them one by one, as other checkpoints store them. A whole stack can take many GiB, and
so is never held in memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.models import Architecture
from trainer.models.adapters import PEFT_EXPERTS
from trainer.weights.quantized import Readable


@dataclass(frozen=True)
class Place:
    """Where one matrix is in a stack of [experts, outputs, inputs] or, if `transposed`, [experts, inputs, outputs]."""

    stack: str
    stack_shape: tuple[int, ...]
    transposed: bool
    expert: int
    first_output: int  # an expert's value matrix follows its gate
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Matrix:
    stack: Readable
    place: Place

    @property
    def shape(self) -> tuple[int, ...]:
        return self.place.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.stack.dtype

    def read(self, index: tuple[slice, ...]) -> Tensor:
        place, (rows, inputs) = self.place, index
        expert = slice(place.expert, place.expert + 1)
        outputs = slice(place.first_output + rows.start, place.first_output + rows.stop)
        if place.transposed:
            return self.stack.read((expert, inputs, outputs))[0].T.contiguous()
        return self.stack.read((expert, outputs, inputs))[0]


def places(shapes: Mapping[str, tuple[int, ...]], model: Architecture) -> dict[str, Place]:
    """Return the place of each matrix that is stored in a stack, by its published name, given the stored `shapes`.

    As in transformers, a stack counts as transposed only if its shape does not fit otherwise.
    """
    found = {}
    for mapping in (each for each in model.mappings if each.parts[0].expert is not None):
        assert model.experts
        first, count = mapping.parts[0], model.experts.num_experts
        (rows, inputs), each = first.shape, len(mapping.parts) // count
        module = first.name.rpartition(".experts.")[0]
        stack = model.published(f"{module}.experts.{PEFT_EXPERTS[mapping.parameter.split('.')[-2]]}")
        fitting = [(count, each * rows, inputs), (count, inputs, each * rows)]
        if (shape := shapes.get(stack)) in fitting:
            for index, weight in enumerate(mapping.parts):
                expert, part = divmod(index, each)
                place = Place(stack, shape, shape != fitting[0], expert, part * rows, weight.shape)
                found[model.published(weight.name)] = place
    return found


def split(stored: Mapping[str, Readable], places: Mapping[str, Place]) -> dict[str, Readable]:
    """Return `stored` with each stack replaced by its matrices."""
    stacks = {place.stack for place in places.values()}
    matrices = {name: _Matrix(stored[place.stack], place) for name, place in places.items()}
    return {name: tensor for name, tensor in stored.items() if name not in stacks} | matrices
