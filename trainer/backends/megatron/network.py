"""One rank's part of a model, with its weights, run through Megatron-Core's pipeline schedule."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from trainer.backends.base import LossClosure, Network
from trainer.backends.lora import initial
from trainer.backends.megatron.model import LanguageModel
from trainer.backends.megatron.routing import Routing
from trainer.backends.megatron.shard_map import ShardMap
from trainer.backends.ops.head import HeadFn
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.batch.packed import PackedBatch, context_parallel_rows
from trainer.config import Config, Train
from trainer.devices import Device
from trainer.models.adapters import Adapter
from trainer.models.parallel import TrainLayout
from trainer.models.slices import TensorSlice
from trainer.runtime import communicators
from trainer.runtime.distributed import TIMEOUT
from trainer.weights.pretrained import Pretrained


def process_groups(train: Train, layout: TrainLayout) -> ProcessGroupCollection:
    """Return Megatron's process groups, creating them on the first call. Collective.

    Megatron has one set of groups per process, so a student and its teacher share them.
    """
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=train.tp,
            pipeline_model_parallel_size=train.pp,
            context_parallel_size=train.cp,
            expert_model_parallel_size=train.ep,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,  # they serve only Megatron's own checkpoints
            distributed_timeout_minutes=TIMEOUT // timedelta(minutes=1),
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)  # nothing draws from it, but recomputing saves it
    groups, rank = ProcessGroupCollection.use_mpu_process_groups(), dist.get_rank()
    expected = (rank % train.tp, rank % train.ep, layout.replica(rank), layout.stage(rank))
    assert expected == tuple(group.rank() for group in (groups.tp, groups.ep, groups.dp, groups.pp))
    return groups


class MegatronNetwork(Network):
    """A `LanguageModel` with its pretrained weights loaded."""

    def __init__(
        self,
        config: Config,
        base: Pretrained,
        adapters: Sequence[Adapter],
        layout: TrainLayout,
        device: Device,
        heartbeat: Callable[[], None],
        ops: Ops = PLAIN,
    ) -> None:
        super().__init__(config, base, adapters, layout, device, heartbeat, ops)
        groups = process_groups(config.train, layout)
        communicators.warm_up(communicators.used_by_megatron(groups, base.architecture), device.torch_device)
        self._model = LanguageModel(base.architecture, config.train, layout, device, groups, ops)
        self._runner: torch.nn.Module = self._model
        self._recorded: list[Routing] | None = None
        if adapters:
            self._model.requires_grad_(False)
        self.shard_map = ShardMap(self._model, adapters, config.lora.scale, layout, dist.get_rank())
        fresh = {weight.name: adapter for adapter in self.shard_map.adapters for weight in (adapter.down, adapter.up)}
        for flat in (flat for slices in self.shard_map.slices.values() for flat in slices):
            adapter = fresh.get(flat.name)
            values = initial(adapter, flat, config.seed) if adapter else base.stored.read(flat)
            self.shard_map.read(flat, merged=False).copy_(values)
            heartbeat()

    def tensors(self) -> list[Tensor]:
        return [parameter.data for parameter in self.shard_map.slices]

    def read(self, region: TensorSlice, merged: bool = True) -> Tensor:
        return self.shard_map.read(region, merged)

    @contextlib.contextmanager
    def recording_routes(self) -> Iterator[list[np.ndarray]]:
        routes: list[np.ndarray] = []
        self._recorded = []
        yield routes
        recorded, self._recorded = self._recorded, None
        groups, device = self._model.pg_collection, self._device.torch_device
        routes += [routing.gathered(self.architecture, groups, device) for routing in recorded]

    def _run(self, batches: Sequence[PackedBatch], readout: HeadFn, finish: LossClosure, train: bool) -> list[Any]:
        def forward(
            remaining: Iterator[tuple[PackedBatch, Routing | None]], model: torch.nn.Module
        ) -> tuple[Tensor, Any]:
            batch, routing = next(remaining)
            output = model(batch, readout, routing)
            if routing and self._recorded is not None:
                routing.offload()
                self._recorded.append(routing)
            self._heartbeat()

            def finished(rows: Tensor) -> tuple[Tensor, int, Any]:
                value, report = finish(rows, batch)
                return value, 0, report

            return output, finished

        self._model.train(train)
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=self._shares(batches),
            model=[self._runner],
            num_microbatches=len(batches),
            seq_length=max(len(batch.tokens) for batch in batches),
            micro_batch_size=1,
            forward_only=not train,
        )

    def _shares(self, batches: Sequence[PackedBatch]) -> Iterator[tuple[PackedBatch, Routing | None]]:
        """Yield this rank's tokens of each micro-batch and their routes, padded so that the layout can split them."""
        config, layout = self._model.config, self.layout
        lengths = [len(batch.tokens) for batch in batches]
        if layout.ep > 1 and config.moe_token_dispatcher_type == "allgather":
            longest = torch.tensor(lengths, device=self._device.torch_device)
            dist.all_reduce(longest, dist.ReduceOp.MAX, self._model.pg_collection.ep)
            lengths = longest.tolist()
        multiple = (layout.tp if config.sequence_parallel else 1) * (2 * layout.cp if layout.cp > 1 else 1)
        for batch, length in zip(batches, lengths, strict=True):
            padded = batch.padded(length + -length % multiple)
            share = padded.share(self._model.pg_collection.cp.rank(), layout.cp)
            yield share.to(self._device.torch_device, self._device.staged), self._routing(batch, len(padded.tokens))

    def _routing(self, batch: PackedBatch, padded_length: int) -> Routing | None:
        if batch.routes is None and self._recorded is None:
            return None
        groups, layout = self._model.pg_collection, self.layout
        rows = context_parallel_rows(padded_length, layout.cp)[groups.cp.rank()]
        if self._model.config.sequence_parallel:
            rows = rows.chunk(layout.tp)[groups.tp.rank()]
        routing = Routing(len(batch.tokens), rows)
        if batch.routes is not None:
            routing.replay(batch.routes, layout.layers(groups.pp.rank()), self._device)
        return routing
