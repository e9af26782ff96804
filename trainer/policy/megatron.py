"""The policy: forward passes, updates and state, through Megatron-Core's DDP and pipeline schedule."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from trainer.batch import PackedBatch, TokenStats
from trainer.config import Config
from trainer.control.world import PATIENCE
from trainer.devices import Device
from trainer.models.pieces import Box
from trainer.policy.model import LanguageModel, engine_config
from trainer.policy.offload import Movable, storage_of
from trainer.policy.optimizer import Optimizer
from trainer.pretrained import Pretrained

Loss = Callable[[TokenStats, PackedBatch], tuple[Tensor, dict[str, Tensor]]]


def process_groups(seed: int) -> ProcessGroupCollection:
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(distributed_timeout_minutes=PATIENCE // timedelta(minutes=1))
        tensor_parallel.model_parallel_cuda_manual_seed(seed % 2**31)
    return ProcessGroupCollection.use_mpu_process_groups()


class Policy:
    def __init__(self, config: Config, base: Pretrained, device: Device, beat: Callable[[], None]) -> None:
        """`beat` is called after each piece of work, to show that the rank is alive."""
        self.architecture = base.architecture
        self._device = device
        self._beat = beat
        self._temperature = config.rollout.temperature
        self._model = LanguageModel(base.architecture, config.train, device, process_groups(config.seed))
        links = {link.parameter: link for link in base.architecture.links}
        self._pieces = {parameter: list(links[name].pieces()) for name, parameter in self._model.named_parameters()}
        for box, view in self._views(lambda parameter: parameter.data):
            view.copy_(base.read(box))
            beat()

        ddp = engine_config(
            DistributedDataParallelConfig, config.train, use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self._ddp = DistributedDataParallel(self._model.config, ddp, self._model)
        self._model.config.no_sync_func = self._ddp.no_sync
        self._model.config.finalize_model_grads_func = lambda chunks, _, **options: finalize_model_grads(
            chunks, **options
        )
        self.optimizer = Optimizer(self._ddp, config.train, device)

        buffers = self._ddp.buffers + self._ddp.expert_parallel_buffers
        self.weights = Movable((parameter.data for parameter in self._pieces), device)
        self.gradients = Movable((buffer.grad_data for buffer in buffers), device, keep=False)
        # In float32 the master weights are the model's own.
        shared = {storage_of(parameter) for parameter in self._pieces}
        state = (tensor for _, _, tensors in self.optimizer.shards() for tensor in tensors.values())
        self.optimizer_state = Movable((tensor for tensor in state if storage_of(tensor) not in shared), device)
        # Taken before any checkpoint is loaded, so the reference is the base model in every attempt.
        self._reference = self.weights.copy_out() if config.algorithm.kl_coef else None

    def logprobs(self, batches: Sequence[PackedBatch]) -> dict[int, list[float]]:
        """Each sample's response log-probs, by id."""
        with torch.no_grad():
            results = self._run(batches, lambda stats, _: (stats.logprobs.sum(), {"logprobs": stats.logprobs}), False)
        return {
            sample: values.tolist()
            for batch, result in zip(batches, results, strict=True)
            for sample, values in zip(batch.sample_ids, result["logprobs"].split(batch.response_lengths), strict=False)
        }

    def backward(self, batches: Sequence[PackedBatch], loss: Loss) -> dict[str, float]:
        """Sum the gradients of `loss` over micro-batches and ranks. Returns this rank's sums of the loss's measures."""
        self._ddp.zero_grad_buffer()
        sums: dict[str, float] = defaultdict(float)
        for result in self._run(batches, loss, True):
            for name, value in result.items():
                sums[name] += value.item()
        return sums

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Meanwhile the model has the base weights."""
        assert self._reference is not None
        self.weights.stash()
        self.weights.copy_in(self._reference)
        try:
            yield
        finally:
            self.weights.unstash()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The Hugging Face checkpoint's tensors, assembled one at a time."""
        parts: dict[str, list[tuple[Box, Tensor]]] = defaultdict(list)
        for box, view in self._views(lambda parameter: parameter.data):
            parts[box.name].append((box, view))
        for name, views in parts.items():
            yield name, views[0][1] if len(views) == 1 else torch.cat([view for _, view in views])
            self._beat()

    def state(self) -> Iterator[tuple[str, Box, Tensor]]:
        """Writable views of this rank's master weights and Adam moments: kind, place and view."""
        for parameter, start, tensors in self.optimizer.shards():
            for whole in self._pieces[parameter]:
                for piece in whole.clip(start, start + len(tensors["weight"])):
                    for kind, tensor in tensors.items():
                        yield kind, piece, tensor[piece.start : piece.start + piece.size].view(piece.shape)

    def _views(self, tensor_of: Callable[[torch.nn.Parameter], Tensor]) -> Iterator[tuple[Box, Tensor]]:
        for parameter, pieces in self._pieces.items():
            flat = tensor_of(parameter).view(-1)
            assert len(flat) == sum(piece.size for piece in pieces), pieces[0].name
            for piece in pieces:
                yield piece, flat[piece.start : piece.start + piece.size].view(piece.shape)

    def _run(self, batches: Sequence[PackedBatch], loss: Loss, train: bool) -> list[dict[str, Tensor]]:
        def forward(remaining: Iterator[PackedBatch], model: DistributedDataParallel) -> tuple[Tensor, Any]:
            batch = next(remaining).to(self._device.torch_device)
            stats = model(batch, self._temperature)
            self._beat()

            def finish(_: Tensor) -> tuple[Tensor, int, dict[str, Tensor]]:
                value, measures = loss(stats, batch)
                return value, 0, measures

            return stats.logprobs, finish

        self._model.train(train)
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[self._ddp],
            num_microbatches=len(batches),
            seq_length=max(len(batch.tokens) for batch in batches),
            micro_batch_size=1,
            forward_only=not train,
        )
