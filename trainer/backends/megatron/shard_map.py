"""Which slices of the checkpoint's tensors one rank's Megatron parameters hold."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from trainer.backends.megatron.lora import LowRank
from trainer.backends.megatron.model import LanguageModel
from trainer.core.errors import MismatchError
from trainer.models.adapters import Adapter
from trainer.models.parallel import TrainLayout
from trainer.models.slices import FlatSlice, TensorSlice
from trainer.models.weights import ParamMapping, Weight
from trainer.weights.merging import merge


class ShardMap:
    """Maps this rank's parameters to slices of checkpoint tensors. It also attaches the LoRA adapters to the model."""

    def __init__(
        self, model: LanguageModel, adapters: Sequence[Adapter], scale: float, layout: TrainLayout, rank: int
    ) -> None:
        self._layers, self._scale = layout.layers(layout.stage(rank)), scale
        self.adapters = [adapter for adapter in adapters if adapter.down.layer in self._layers]
        mappings = [mapping for mapping in model.architecture.mappings if mapping.parts[0].layer in self._layers]
        mappings += [mapping for adapter in self.adapters for mapping in adapter.mappings]
        copy = None
        if model.architecture.tied and model.post_process and not model.pre_process:
            mappings.append(copy := ParamMapping("output_layer.weight", model.architecture.mappings[0].parts))
        shares = {weight.name: layout.shares(weight, rank) for mapping in mappings for weight in mapping.parts}
        # A rank's shard of a tensor is its slices of the tensor's sections, one below the other.
        self._shapes = {
            name: (sum(region.shape[0] for region in regions), *regions[0].shape[1:])
            for name, regions in shares.items()
            if regions
        }
        self._attach(model)

        parameters = dict(model.named_parameters())
        if odd := parameters.keys() ^ {self._local(mapping.parameter) for mapping in mappings}:
            raise MismatchError(f"the model's parameters and its family's tensors differ in {', '.join(sorted(odd))}")
        self.slices: dict[nn.Parameter, list[FlatSlice]] = {}
        # If several tensor-parallel ranks or stages hold a parameter, only one copy is counted in the norm and saved.
        self.originals: set[nn.Parameter] = set()
        for mapping in mappings:
            parameter, first = parameters[self._local(mapping.parameter)], mapping.parts[0]
            self.slices[parameter] = list(_lay_out(parameter, mapping, shares))
            if mapping is not copy and (first.routed or first.axis is not None or rank % layout.tp == 0):
                self.originals.add(parameter)
        self._locations: dict[str, tuple[nn.Parameter, list[FlatSlice]]] = {}
        for parameter, slices in self.slices.items():
            for flat in slices:
                self._locations.setdefault(flat.name, (parameter, []))[1].append(flat)
        self._adapted = {weight.name: (adapter, weight) for adapter in self.adapters for weight in adapter.weights}

    def view(self, name: str) -> Tensor:
        """Return a writable view of this rank's shard of a checkpoint tensor."""
        (parameter, (first, *_)), shape = self._locations[name], self._shapes[name]
        return parameter.data.view(-1)[first.start : first.start + math.prod(shape)].view(shape)

    def read(self, region: TensorSlice, merged: bool = True) -> Tensor:
        """Return a slice of this rank's shard, by default with its adapter merged. Without that, it is a view."""
        index = self._index(region)
        values = self.view(region.name)[index]
        if not merged or region.name not in self._adapted:
            return values
        left, right = self._factors(*self._adapted[region.name])
        return merge(values, left[index[:-1]], right[*index[:-2], :, index[-1]], self._scale, region)

    def _index(self, region: TensorSlice) -> tuple[slice, ...]:
        """Return where a slice of a checkpoint tensor is in this rank's shard."""
        *earlier, holder = (flat for flat in self._locations[region.name][1] if flat.offset[0] <= region.offset[0])
        (rows, *others), above = region.index(holder), sum(flat.shape[0] for flat in earlier)
        return slice(rows.start + above, rows.stop + above), *others

    def _factors(self, adapter: Adapter, weight: Weight) -> tuple[Tensor, Tensor]:
        """Return the two matrices whose product is the adapter's change to this rank's shard of `weight`."""
        up, down = self.view(adapter.up.name), self.view(adapter.down.name)
        if weight.stacked:
            return down.mT, up.mT
        if weight.expert is None:
            return up, down
        expert, row = divmod(self._locations[weight.name][1][0].start // weight.shape[1], up.shape[1])
        return up[expert, row : row + weight.shape[0]], down[expert]

    def _attach(self, model: LanguageModel) -> None:
        by_module = defaultdict(list)
        for adapter in self.adapters:
            by_module[self._local(adapter.module)].append(adapter)
        for name, adapters in by_module.items():
            linear = model.get_submodule(name)
            with linear.weight.device:
                LowRank(adapters, self._shapes, self._scale, model.tp).attach(linear)

    def _local(self, name: str) -> str:
        """Return a parameter's name on this pipeline stage, which numbers its layers from 0."""
        return re.sub(r"(?<=^decoder\.layers\.)\d+", lambda number: str(int(number[0]) - self._layers.start), name)


def _lay_out(
    parameter: nn.Parameter, mapping: ParamMapping, shares: dict[str, list[TensorSlice]]
) -> Iterator[FlatSlice]:
    """Yield the slices that a parameter holds, in order, and zero the padding of the vocabulary."""
    start = 0
    for region in (region for weight in mapping.parts for region in shares[weight.name]):
        yield FlatSlice(region.name, region.offset, region.shape, start)
        start += region.size
    if mapping.parts[0].vocabulary:
        parameter.data.view(-1)[start:].zero_()
    elif start != parameter.numel():
        raise MismatchError(f"{mapping.parameter} has {parameter.numel()} elements, but its tensors have {start}")
