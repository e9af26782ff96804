"""The interface of a model that is scored or trained, whichever back end runs it."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backends.offload import Offloadable
from trainer.backends.ops import head
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.batch.packed import PackedBatch, TokenStats
from trainer.config import Config
from trainer.config.budgets import CHUNK_LOGITS
from trainer.devices import Device
from trainer.models.adapters import Adapter, for_engine
from trainer.models.flops import Flops
from trainer.models.parallel import TrainLayout
from trainer.models.slices import TensorSlice
from trainer.weights.pretrained import Pretrained
from trainer.weights.route import Source

# Takes the head's output rows and their batch. Returns the value to differentiate, and what to report.
LossClosure = Callable[[Tensor, PackedBatch], tuple[Tensor, Any]]
Loss = Callable[[TokenStats, PackedBatch], tuple[Tensor, dict[str, Tensor]]]


class Network(ABC):
    """One rank's part of a model. All ranks must run it together, each on the same number of micro-batches."""

    packs = True  # whether a micro-batch may hold several samples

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
        """`heartbeat` is called after each piece of work, to show that the rank has not hung."""
        self.architecture, self.adapters, self.layout = base.architecture, adapters, layout
        self.source: Source = layout
        self.ops = ops
        self._device, self._heartbeat, self._temperature = device, heartbeat, config.rollout.temperature
        self._chunk = config.train.chunk_logits or CHUNK_LOGITS
        self._trains_entropy = config.algorithm.trains_entropy
        self._flops, self._spent = Flops(base.architecture), 0.0
        sent = for_engine(base.architecture, config, device.dtype.itemsize) if adapters else []
        self._unmerged = {weight.name for adapter in sent for weight in adapter.weights}

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Return the weights that this rank holds."""

    @abstractmethod
    def read(self, region: TensorSlice, merged: bool = True) -> Tensor:
        """Return a slice that this rank holds according to `source`, by default with its LoRA adapter merged."""

    def read_for_engine(self, region: TensorSlice) -> Tensor:
        """Return a slice for the weight sync: as `read` does, but without an adapter that vLLM applies itself."""
        return self.read(region, merged=region.name not in self._unmerged)

    @abstractmethod
    def _run(
        self, batches: Sequence[PackedBatch], readout: head.HeadFn, finish: LossClosure, train: bool
    ) -> list[Any]: ...

    def top_k_logits(self, batches: Sequence[PackedBatch], count: int, vocabulary: int) -> list[Tensor]:
        """Return the `count` most likely token ids below `vocabulary`, and their logits. Collective.

        The rank that reports for its replica gets one tensor of [targets, 2, count] per batch.
        """
        readout = functools.partial(
            head.top_k_logits, count=count, temperature=self._temperature, vocabulary=vocabulary, chunk=self._chunk
        )
        return self._schedule(batches, readout, lambda rows, _: (rows.sum(), rows.unflatten(1, (2, -1)).cpu()), False)

    def recording_routes(self) -> contextlib.AbstractContextManager[list[np.ndarray]]:
        """Record the experts that the routers choose inside the block. Collective.

        After the block, the list that it gives has an array of [tokens, layers, top_k] for each micro-batch.
        """
        raise NotImplementedError("this back end has no routing replay")

    def spent(self) -> float:
        """Return the FLOPs of this replica since the last call. Only the rank that reports for it counts them."""
        spent, self._spent = self._spent, 0.0
        return spent

    def _schedule(
        self, batches: Sequence[PackedBatch], readout: head.HeadFn, finish: LossClosure, train: bool
    ) -> list[Any]:
        """Run the batches, and return what `finish` reported for each. Ranks that do not report get an empty list."""
        with torch.set_grad_enabled(train):
            results = self._run(batches, readout, finish, train)
        if not self.layout.reports(dist.get_rank()):
            return []
        passes = 1 if not train else 2 if self.adapters else 3  # frozen weights need no gradient
        for batch in (batch for batch in batches if batch.sample_ids):
            segments = zip(batch.query_offsets.diff().tolist(), batch.key_offsets.diff().tolist(), strict=True)
            self._spent += passes * self._flops.forward(segments, len(batch.targets))
        return results


class Policy(Network):
    """A network that is trained: it also has gradients and an optimizer."""

    weights: Offloadable
    gradients: Offloadable
    optimizer_state: Offloadable
    _adapter_modules: Iterable[Any]  # the modules that apply LoRA adapters; each has an `enabled` flag

    @abstractmethod
    def step(self, lr: float) -> float:
        """Apply the accumulated gradients and return their norm. If that is not finite, skip the update. Collective."""

    @abstractmethod
    def state(self, *, copies: bool = False) -> Iterator[tuple[str, TensorSlice, Tensor]]:
        """Yield the kind, the slice and a writable view of each of this rank's master weights and Adam moments.

        Without `copies`, a replicated tensor is yielded on one rank only, so all ranks together give each element once.
        """

    @abstractmethod
    def resume(self, updates: int) -> None:
        """Continue after `updates` optimizer steps. Call it once the views from `state` have been filled."""

    @abstractmethod
    def _zero_gradients(self) -> None: ...

    def logprobs(self, batches: Sequence[PackedBatch]) -> list[Tensor]:
        """Return the log-probs of each batch's targets, on the rank that reports for its replica. Collective."""
        return self._schedule(batches, self._readout, lambda rows, _: (rows.sum(), rows[:, 1]), False)

    def run(self, batches: Sequence[PackedBatch], loss: Loss, train: bool) -> dict[str, float]:
        """Compute the loss, and return the sums of its metrics on the rank that reports for its replica. Collective.

        With `train`, also run the backward pass, which sums the gradients over batches and ranks.
        """

        def finish(rows: Tensor, batch: PackedBatch) -> tuple[Tensor, dict[str, Tensor]]:
            return loss(TokenStats(rows[:, 1], rows[:, 0], rows[:, 2:]), batch)

        if train:
            self._zero_gradients()
        sums: dict[str, float] = defaultdict(float)
        for result in self._schedule(batches, self._readout, finish, train):
            for name, value in result.items():
                sums[name] += value.item()
        return sums

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Act as the reference model inside the block, by disabling the adapters or swapping in the base weights."""
        for path in self._adapter_modules:
            path.enabled = False
        with contextlib.nullcontext() if self._reference is None else self.weights.replaced(self._reference):
            yield
        for path in self._adapter_modules:
            path.enabled = True

    @property
    def _readout(self) -> head.HeadFn:
        return functools.partial(
            self.ops.token_stats,
            temperature=self._temperature,
            vocabulary=self.architecture.vocabulary,
            chunk=self._chunk,
            entropy_gradient=self._trains_entropy,
        )

    def _keep_reference(self, config: Config) -> None:
        """Copy the weights for the KL term. Call it before a checkpoint is loaded, while they are the base model's."""
        self._reference = self.weights.copy_out() if config.algorithm.needs_reference and not self.adapters else None

    def _norm(self, own: list[Tensor]) -> float:
        """Return the global norm of the gradients, given those that this rank counts. Collective."""
        squares = torch.zeros((), dtype=torch.float64, device=self._device.torch_device)
        if own := [gradient for gradient in own if gradient.numel()]:
            squares += torch.stack(torch._foreach_norm(own)).double().square().sum()
        dist.all_reduce(squares)
        return math.sqrt(squares.item())
