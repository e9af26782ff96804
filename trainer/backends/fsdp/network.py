"""One rank's shard of a transformers model under FSDP2."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from trainer.backends import lora
from trainer.backends.base import LossClosure, Network
from trainer.backends.fsdp import modules
from trainer.backends.fsdp.images import ImageInputs
from trainer.backends.fsdp.shards import AXES, Shards
from trainer.backends.ops.head import HeadFn
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.backends.tower import VisionTower
from trainer.batch.packed import PackedBatch, collate
from trainer.batch.samples import Sample
from trainer.config import Config, Train
from trainer.devices import Device
from trainer.models.adapters import Adapter
from trainer.models.parallel import TrainLayout
from trainer.models.slices import FlatSlice, TensorSlice
from trainer.runtime import communicators
from trainer.runtime.distributed import TIMEOUT
from trainer.weights import skeleton
from trainer.weights.merging import merge
from trainer.weights.pretrained import Pretrained


def plan(base: Pretrained, layout: TrainLayout, dtype: torch.dtype) -> tuple[Any, Shards]:
    """Return the model without weights, and its sharding. It needs no process group, so rollout ranks can call it."""
    model = skeleton.build(base.folder, base.setting, dtype, base.architecture.tied, base.architecture.text_type)
    if tower := base.architecture.tower:
        model.visual = VisionTower(tower, base.architecture.hidden, dtype)
    linked = skeleton.linked(model, base.architecture, base.setting)
    for name, parameter in model.named_parameters():
        if base.architecture.has_family and linked[name][0].float32:  # as vLLM holds it, even if transformers would not
            parameter.data = parameter.data.float()
    return model, Shards(model, linked, layout.ranks, layout.tp)


class FsdpNetwork(Network):
    """A transformers model, sharded first over tensor-parallel ranks and then by FSDP2."""

    def __init__(
        self,
        config: Config,
        base: Pretrained,
        adapters: Sequence[Adapter],
        layout: TrainLayout,
        device: Device,
        heartbeat: Callable[[], None],
        trained: bool = False,
        ops: Ops = PLAIN,
    ) -> None:
        """If the network is `trained`, its shards are kept in float32 and gathered in the run's precision."""
        super().__init__(config, base, adapters, layout, device, heartbeat, ops)
        model, self.shards = plan(base, layout, device.dtype)
        self.source = self.shards
        self.packs = all(modules.packs(model, each.head_size) for each in base.architecture.distinct_attention)
        grid = torch.arange(layout.ranks).view(layout.replicas, layout.tp)
        self.dp: Any = dist.new_subgroups_by_enumeration(grid.T.tolist(), TIMEOUT)[0]
        self.tp: Any = dist.new_subgroups_by_enumeration(grid.tolist(), TIMEOUT)[0]
        communicators.warm_up([dist.group.WORLD, self.dp, self.tp], device.torch_device)
        self._model = modules.Model(model, self.packs, ops)
        if base.architecture.tower:
            model.visual.requires_grad_(not config.train.freeze_vision).recompute = config.train.recompute
        self._shard(model, trained and not adapters, config.train)
        if base.architecture.tower:
            self._model.images = ImageInputs(model, base.architecture)

        self.parameters: dict[str, Any] = dict(model.named_parameters())
        self.local: dict[str, Tensor] = {}
        self.slices: dict[str, list[FlatSlice]] = {}
        for name, weights in self.shards.linked.items():
            if name in self.shards.replicated:
                self._add_replicated(name, weights[0].region, self.parameters[name].data)
            elif name in self.parameters:
                self.local[name] = self.parameters[name].data.to_local()
                self.slices[name] = [p for weight in weights for p in self.shards.slices(weight, dist.get_rank())]
            else:
                self._add_replicated(name, weights[0].region, model.get_buffer(name))
        self.linears = self._adapt(model, config)
        self._locations: dict[str, list[tuple[str, FlatSlice]]] = {}
        fresh = {weight.name: adapter for adapter in adapters for weight in (adapter.down, adapter.up)}
        for name, flat in ((name, flat) for name, slices in self.slices.items() for flat in slices):
            self._locations.setdefault(flat.name, []).append((name, flat))
            values = lora.initial(fresh[name], flat, config.seed) if name in fresh else base.stored.read(flat)
            view_of(self.local[name], flat).copy_(values)
            heartbeat()
        self._adapted = {adapter.base.parts[adapter.part].name: adapter for adapter in adapters}
        self._scale = config.lora.scale
        probe = collate([Sample(0, [1], [2])], lambda _: 0.0)
        self._schedule([probe], lambda *_: torch.empty(0), lambda rows, _: (rows, None), False)

    def _shard(self, model: Any, trained: bool, train: Train) -> None:
        """Allocate and shard the parameters a layer at a time, so that only one layer is ever unsharded."""
        device, names = self._device, {parameter: name for name, parameter in model.named_parameters()}
        float32 = {name for name, weights in self.shards.linked.items() if weights[0].float32}
        for path, module in model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                kept = buffer.float() if f"{path}.{name}" in float32 else buffer
                setattr(module, name, kept.to(device.torch_device))
        layers: list[Any] = [
            module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())
        ]
        precision = MixedPrecisionPolicy(device.dtype, torch.float32, cast_forward_inputs=False)
        mesh = DeviceMesh.from_group(self.dp, device.torch_device.type)
        replicated = {model.get_parameter(name) for name in self.shards.replicated}
        for unit in reversed([self._model, *layers]):
            for parameter in [parameter for parameter in unit.parameters() if parameter.is_meta]:
                name = names[parameter]
                dtype = torch.float32 if trained or name in float32 else device.dtype
                zeros = torch.zeros(self.shards.shapes[name], dtype=dtype, device=device.torch_device)
                torch.utils.swap_tensors(parameter, nn.Parameter(zeros, trained and parameter.requires_grad))
            if train.recompute and unit is not self._model:
                unit.forward = functools.partial(checkpoint, unit.forward, use_reentrant=False)
            # The root, which has the embedding and the head, holds its memory through most of a micro-batch anyway.
            stays = unit is self._model or train.keep_gathered
            # The backward pass begins with the last layer, so it would be gathered again at once.
            reshard = not (stays or unit is layers[-1])
            sharded = fully_shard(
                unit, mesh=mesh, reshard_after_forward=reshard, mp_policy=precision, ignored_params=replicated
            )
            sharded.set_reshard_after_backward(not stays, recurse=False)
            sharded.set_gradient_divide_factor(1)  # the loss is already divided by its own denominator
            sharded.set_force_sum_reduction_for_comms(True)
            sharded.set_reduce_scatter_unused_params(True)  # an expert may get no token on one rank

    def _adapt(self, model: Any, config: Config) -> dict[str, modules.Linear]:
        """Replace the forward pass of each linear layer that is tensor-parallel or has an adapter."""
        adapters, styles = {adapter.target: adapter for adapter in self.adapters}, self.shards.styles
        linears = {}
        for name in [name for name in styles if styles[name] in AXES] + list(adapters):
            module = model.get_submodule(name)
            module.forward = linears[name] = modules.Linear(module, styles.get(name, ""), self.tp)
        for name, adapter in adapters.items():
            down, up = (
                self._add_replicated(w.name, w.region, torch.empty(w.shape, device=self._device.torch_device))
                for w in (adapter.down, adapter.up)
            )
            factors = [nn.Parameter(down), nn.Parameter(up)]
            self.parameters |= {adapter.down.name: factors[0], adapter.up.name: factors[1]}
            linears[name].factors, linears[name].scale = (factors[0], factors[1]), config.lora.scale
        return linears

    def _add_replicated(self, name: str, region: TensorSlice, tensor: Tensor) -> Tensor:
        self.local[name], self.slices[name] = tensor, [FlatSlice(region.name, region.offset, region.shape, 0)]
        return tensor

    def tensors(self) -> list[Tensor]:
        return list(self.local.values())

    def read(self, region: TensorSlice, merged: bool = True) -> Tensor:
        name, flat = next(entry for entry in self._locations[region.name] if region.overlap(entry[1]))
        values = view_of(self.local[name], flat)[region.index(flat)]
        if merged and (adapter := self._adapted.get(region.name)):
            up, down = (self.local[weight.name].to(values.dtype) for weight in (adapter.up, adapter.down))
            return merge(values, up[region.index()[0]], down[:, region.index()[1]], self._scale, region)
        return values

    def _run(self, batches: Sequence[PackedBatch], readout: HeadFn, finish: LossClosure, train: bool) -> list[Any]:
        reports = []
        for batch in (batch.to(self._device.torch_device, self._device.staged) for batch in batches):
            value, report = finish(self._model(batch, readout), batch)
            if train:
                value.backward()
            reports.append(report)
            self._heartbeat()
        for module in self._model.modules():  # a gathered copy would go stale when the weights change
            if isinstance(module, FSDPModule):
                module.reshard()
        return reports


def view_of(shard: Tensor, flat: FlatSlice) -> Tensor:
    """Return a view of one slice inside a rank's shard of a parameter."""
    return shard.view(-1)[flat.start : flat.start + flat.size].view(flat.shape)
