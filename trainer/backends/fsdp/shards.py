"""Which slices of the checkpoint's tensors each rank holds, under tensor parallelism and then FSDP."""

import math
import re
from collections.abc import Hashable
from typing import Any

from trainer.core.errors import UserError
from trainer.models.slices import FlatSlice, TensorSlice
from trainer.models.weights import Weight

# The styles of transformers' plans, and the axis of the weight that each one shards.
AXES = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
SUMMED = "replicated_with_grad_allreduce"
NOT_TENSOR_PARALLEL = ("embedding_rowwise", "replicate")  # only FSDP shards these


def tensor_plan(model: Any, tp: int) -> dict[str, str]:
    """Return the tensor-parallel style of each module that has one, from transformers' plan for the model."""
    plan = model.config.base_model_tp_plan or {} if tp > 1 else {}
    styles = {}
    for name, _ in model.base_model.named_modules(prefix=model.base_model_prefix):
        pattern = re.sub(r"\.\d+\.", ".*.", name.removeprefix(f"{model.base_model_prefix}."))
        if plan.get(pattern, NOT_TENSOR_PARALLEL[0]) not in NOT_TENSOR_PARALLEL:
            styles[name] = plan[pattern]
        # Some plans, such as GLM-4.5's, leave out the norms of the heads, which see only this rank's heads.
        elif pattern.endswith((".q_norm", ".k_norm")) and plan.get(pattern.replace("_norm", "_proj")) == "colwise":
            styles[name] = SUMMED
    if tp > 1 and (not styles or set(styles.values()) - {*AXES, SUMMED}):
        raise UserError(
            f"train.tp={tp}: transformers has no column- and row-parallel plan for this model; remove the setting"
        )
    return styles


class Shards:
    """The sharding of a model. Tensor-parallel ranks are adjacent.

    FSDP shards each tensor-parallel rank's part again, along its first axis and over the data-parallel replicas.
    """

    def __init__(self, model: Any, linked: dict[str, list[Weight]], ranks: int, tp: int) -> None:
        self.ranks, self.tp, self.replicas, self.linked = ranks, tp, ranks // tp, linked
        self.styles, self.axes = tensor_plan(model, tp), dict[str, int]()
        self.shapes: dict[str, list[int]] = {}  # of a tensor-parallel rank's shard of each parameter
        # FSDP gathers a layer in one precision, so parameters that compute in float32 are replicated.
        self.replicated: set[str] = set()
        self._locations: dict[str, tuple[str, int]] = {}  # by checkpoint tensor: its parameter, and where it starts
        for name, parameter in model.named_parameters():
            self.shapes[name] = shape = list(parameter.shape)
            axis = AXES.get(self.styles.get(name.rpartition(".")[0], ""), len(shape))
            if axis < len(shape):
                if shape[axis] % tp or len(linked[name]) > 1:
                    raise UserError(f"train.tp={tp}: does not divide {name}, of shape {shape}; lower it")
                self.axes[name], shape[axis] = axis, shape[axis] // tp
            elif linked[name][0].float32 and parameter.dtype.itemsize == 4 and len(linked[name]) == 1:
                self.replicated.add(name)
                continue
            start = 0
            for weight in linked[name]:
                self._locations[weight.name], start = (name, start), start + weight.region.size

    def slices(self, weight: Weight, rank: int) -> list[FlatSlice]:
        """Return the slices of the weight that a rank holds, each with its position in the rank's flattened shard."""
        name, start = self._locations[weight.name]
        shape, region = self.shapes[name], weight.region
        if (axis := self.axes.get(name)) is not None:
            region = region.narrow(axis, rank % self.tp * shape[axis], (rank % self.tp + 1) * shape[axis])
        each = -(-shape[0] // self.replicas) * math.prod(shape[1:])
        return list(
            FlatSlice(region.name, region.offset, region.shape, start).clip(
                rank // self.tp * each, (rank // self.tp + 1) * each
            )
        )

    def location(self, weight: Weight) -> Hashable:
        """Return a key that is equal for weights of one shape that the same ranks hold."""
        name, start = self._locations.get(weight.name, ("", 0))
        return tuple(self.shapes.get(name, ())), self.axes.get(name), start

    def sources(self, weight: Weight, rank: int) -> list[tuple[int, TensorSlice]]:
        """Return the ranks that together hold one full copy of the weight, with their slices.

        A weight that FSDP does not shard is on every rank.
        """
        if weight.name not in self._locations:
            return [(rank % self.ranks, weight.region)]
        tensor_parallel = self._locations[weight.name][0] in self.axes
        holders = range(self.ranks) if tensor_parallel else range(rank % self.tp, self.ranks, self.tp)
        return [(holder, flat) for holder in holders for flat in self.slices(weight, holder)]
