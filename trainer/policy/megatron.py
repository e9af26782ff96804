"""The policy: a network with gradients, updates and state, through Megatron-Core's DDP."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from trainer.batch import PackedBatch, TokenStats
from trainer.config import Config
from trainer.devices import Device
from trainer.models import adapters
from trainer.models.pieces import Box
from trainer.parallel import TrainLayout
from trainer.policy import head, lora
from trainer.policy.experts import Router
from trainer.policy.network import Network
from trainer.policy.offload import Movable, storage_of
from trainer.policy.optimizer import Optimizer
from trainer.policy.spec import engine_config
from trainer.pretrained import Pretrained

Loss = Callable[[TokenStats, PackedBatch], tuple[Tensor, dict[str, Tensor]]]


class Policy(Network):
    def __init__(
        self, config: Config, base: Pretrained, layout: TrainLayout, device: Device, beat: Callable[[], None]
    ) -> None:
        super().__init__(config, base, adapters.describe(base.architecture, config.lora), layout, device, beat)
        for module in self._model.modules():
            if config.train.freeze_router and isinstance(module, Router):
                module.requires_grad_(False)
        self._readout = functools.partial(
            head.token_stats, temperature=self._temperature, vocabulary=self.architecture.vocabulary
        )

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

    def logprobs(self, batches: Sequence[PackedBatch]) -> list[Tensor]:
        """Of each batch's targets, on the rank that reports for its replica."""
        return self._schedule(self._ddp, batches, self._readout, lambda rows, _: (rows.sum(), rows[:, 1]), False)

    def run(self, batches: Sequence[PackedBatch], loss: Loss, train: bool) -> dict[str, float]:
        """A rank that reports gets its replica's sums. To `train` is to sum the gradients over batches and ranks."""

        def finish(rows: Tensor, batch: PackedBatch) -> tuple[Tensor, dict[str, Tensor]]:
            return loss(TokenStats(rows[:, 1], rows[:, 0].detach(), rows[:, 2:]), batch)

        if train:
            self._ddp.zero_grad_buffer()
        sums: dict[str, float] = defaultdict(float)
        for result in self._schedule(self._ddp, batches, self._readout, finish, train):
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
