"""The policy: forward passes, updates and state, through Megatron-Core's DDP and pipeline schedule."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from trainer.batch import PackedBatch, TokenStats
from trainer.config import Config
from trainer.control.world import PATIENCE
from trainer.devices import Device
from trainer.models import adapters
from trainer.models.pieces import Box
from trainer.parallel import TrainLayout
from trainer.policy import lora
from trainer.policy.experts import Router
from trainer.policy.holdings import Holdings
from trainer.policy.model import LanguageModel
from trainer.policy.offload import Movable, storage_of
from trainer.policy.optimizer import Optimizer
from trainer.policy.spec import engine_config
from trainer.pretrained import Pretrained

Loss = Callable[[TokenStats, PackedBatch], tuple[Tensor, dict[str, Tensor]]]


def process_groups(layout: TrainLayout) -> ProcessGroupCollection:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        create_gloo_process_groups=False,  # they serve only Megatron's own checkpoints
        distributed_timeout_minutes=PATIENCE // timedelta(minutes=1),
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)  # nothing draws from these streams, but recomputing saves them
    groups, rank = ProcessGroupCollection.use_mpu_process_groups(), dist.get_rank()
    places = (rank % layout.tp, rank % layout.ep, layout.replica(rank), layout.stage(rank))
    assert places == tuple(group.rank() for group in (groups.tp, groups.ep, groups.dp, groups.pp))
    return groups


class Policy:
    def __init__(
        self, config: Config, base: Pretrained, layout: TrainLayout, device: Device, beat: Callable[[], None]
    ) -> None:
        """`beat` is called after each piece of work, to show that the rank is alive."""
        self.architecture, self.layout = base.architecture, layout
        self.adapters = adapters.describe(base.architecture, config.lora)
        self._device, self._beat, self._temperature = device, beat, config.rollout.temperature
        self._model = LanguageModel(base.architecture, config.train, layout, device, process_groups(layout))
        for module in self._model.modules():
            if self.adapters or (config.train.freeze_router and isinstance(module, Router)):
                module.requires_grad_(False)
        self.holdings = Holdings(self._model, self.adapters, config.lora.scale, layout, dist.get_rank())
        self._load(base, config.seed)

        ddp = engine_config(
            DistributedDataParallelConfig, config.train, use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self._ddp = DistributedDataParallel(self._model.config, ddp, self._model)
        self._model.config.no_sync_func = self._ddp.no_sync
        self._model.config.finalize_model_grads_func = lambda chunks, _, **options: finalize_model_grads(
            chunks, **options
        )
        self.optimizer = Optimizer(self._ddp, self.holdings.originals, config.train, device)

        parameters = list(self.holdings.pieces)
        frozen = [parameter.data for parameter in parameters if not parameter.requires_grad]
        self.weights = Movable((p.data for p in parameters if p.requires_grad), device, constant=frozen)
        buffers = self._ddp.buffers + self._ddp.expert_parallel_buffers
        self.gradients = Movable((buffer.grad_data for buffer in buffers), device, keep=False)
        shared = {storage_of(parameter) for parameter in parameters}
        state = [
            tensor for shard in self.optimizer.shards if shard.host_gradient is None for tensor in shard.state.values()
        ]
        self.optimizer_state = Movable((tensor for tensor in state if storage_of(tensor) not in shared), device)
        # Taken before any checkpoint is loaded, so the reference is the base model in every attempt.
        self._reference = self.weights.copy_out() if config.algorithm.kl_coef and not self.adapters else None

    def _load(self, base: Pretrained, seed: int) -> None:
        fresh = {weight.name: adapter for adapter in self.holdings.adapters for weight in (adapter.down, adapter.up)}
        for piece in (piece for pieces in self.holdings.pieces.values() for piece in pieces):
            values = lora.initial(fresh[piece.name], piece, seed) if piece.name in fresh else base.stored.read(piece)
            self.holdings.view(piece.name).copy_(values)
            self._beat()

    def logprobs(self, batches: Sequence[PackedBatch]) -> dict[int, list[float]]:
        """Each sample's response log-probs by id, on the rank that reports for its replica."""
        with torch.no_grad():
            results = self._run(batches, lambda stats, _: (stats.logprobs.sum(), {"logprobs": stats.logprobs}), False)
        return {
            sample: values.tolist()
            for batch, result in zip(batches, results, strict=False)
            for sample, values in zip(batch.sample_ids, result["logprobs"].split(batch.response_lengths), strict=False)
        }

    def backward(self, batches: Sequence[PackedBatch], loss: Loss) -> dict[str, float]:
        """Sum the gradients of `loss` over micro-batches and ranks. A rank that reports gets its replica's sums."""
        self._ddp.zero_grad_buffer()
        sums: dict[str, float] = defaultdict(float)
        for result in self._run(batches, loss, True):
            for name, value in result.items():
                sums[name] += value.item()
        return sums

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Meanwhile the model is the base model: its adapters are off, or else it has the base weights."""
        paths = [module for module in self._model.modules() if isinstance(module, lora.LowRank)]
        for path in paths:
            path.enabled = False
        if self._reference is not None:
            self.weights.stash()
            self.weights.copy_in(self._reference)
        yield
        if self._reference is not None:
            self.weights.unstash()
        for path in paths:
            path.enabled = True

    def state(self, *, copies: bool = False) -> Iterator[tuple[str, Box, Tensor]]:
        """Writable views of this rank's master weights and Adam moments: kind, place and view.

        Without `copies`, all ranks together give each element once.
        """
        for shard in self.optimizer.shards:
            wholes = (
                self.holdings.pieces[shard.parameter] if copies or shard.parameter in self.holdings.originals else []
            )
            for piece in (
                piece for whole in wholes for piece in whole.clip(shard.start, shard.start + len(shard.master))
            ):
                for kind, tensor in shard.state.items():
                    yield kind, piece, tensor[piece.start : piece.start + piece.size].view(piece.shape)

    def _shares(self, batches: Sequence[PackedBatch]) -> Iterator[PackedBatch]:
        """This rank's tokens of each micro-batch, after padding it to a length that the layout can share out."""
        config, layout = self._model.config, self.layout
        lengths = [len(batch.tokens) for batch in batches]
        if layout.ep > 1 and config.moe_token_dispatcher_type == "allgather":
            longest = torch.tensor(lengths, device=self._device.torch_device)
            dist.all_reduce(longest, dist.ReduceOp.MAX, self._model.pg_collection.ep)
            lengths = longest.tolist()
        multiple = (layout.tp if config.sequence_parallel else 1) * (2 * layout.cp if layout.cp > 1 else 1)
        for batch, length in zip(batches, lengths, strict=True):
            share = batch.padded(length + -length % multiple).share(self._model.pg_collection.cp.rank(), layout.cp)
            yield share.to(self._device.torch_device)

    def _run(self, batches: Sequence[PackedBatch], loss: Loss, train: bool) -> list[dict[str, Tensor]]:
        def forward(remaining: Iterator[PackedBatch], model: DistributedDataParallel) -> tuple[Tensor, Any]:
            batch = next(remaining)
            result = model(batch, self._temperature)
            self._beat()

            def finish(_: Tensor) -> tuple[Tensor, int, dict[str, Tensor]]:
                value, measures = loss(result, batch)
                return value, 0, measures

            return result.logprobs if isinstance(result, TokenStats) else result, finish

        self._model.train(train)
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=self._shares(batches),
            model=[self._ddp],
            num_microbatches=len(batches),
            seq_length=max(len(batch.tokens) for batch in batches),
            micro_batch_size=1,
            forward_only=not train,
        )
        return results if self.layout.reports(dist.get_rank()) else []
