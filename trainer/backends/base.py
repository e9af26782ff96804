"""What the loop may ask of a model, whichever back end runs it."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backends.offload import Offloadable
from trainer.backends.ops import head
from trainer.batch.packed import PackedBatch, TokenStats
from trainer.config import Config
from trainer.devices import Device
from trainer.models.adapters import Adapter, for_engine
from trainer.models.flops import Flops
from trainer.models.parallel import TrainLayout
from trainer.models.slices import TensorSlice
from trainer.weights.pretrained import Pretrained
from trainer.weights.route import Source

# From the head's rows and their batch: the value to differentiate, and what to report.
LossClosure = Callable[[Tensor, PackedBatch], tuple[Tensor, Any]]
Loss = Callable[[TokenStats, PackedBatch], tuple[Tensor, dict[str, Tensor]]]


class Network(ABC):
    """One rank's part of a model. All ranks run it together, on equally many micro-batches."""

    packs = True  # if not, a micro-batch holds one sample

    def __init__(
        self,
        config: Config,
        base: Pretrained,
        adapters: Sequence[Adapter],
        layout: TrainLayout,
        device: Device,
        heartbeat: Callable[[], None],
    ) -> None:
        """`heartbeat` is called after each piece of work, to show that the rank is alive."""
        self.architecture, self.adapters, self.layout = base.architecture, adapters, layout
        self.source: Source = layout
        self._device, self._beat, self._temperature = device, heartbeat, config.rollout.temperature
        self._flops, self._spent = Flops(base.architecture), 0.0
        sent = for_engine(base.architecture, config, device.dtype.itemsize) if adapters else []
        self._unmerged = {weight.name for adapter in sent for weight in adapter.weights}

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """The weights that this rank holds."""

    @abstractmethod
    def read(self, region: TensorSlice, merged: bool = True) -> Tensor:
        """Return a part of what `source` says that this rank holds, by default with its adapter merged."""

    def read_for_engine(self, region: TensorSlice) -> Tensor:
        """Return the same part as vLLM needs it: without an adapter that vLLM applies itself."""
        return self.read(region, merged=region.name not in self._unmerged)

    @abstractmethod
    def _run(
        self, batches: Sequence[PackedBatch], readout: head.HeadFn, finish: LossClosure, train: bool
    ) -> list[Any]: ...

    def top_k_logits(self, batches: Sequence[PackedBatch], count: int, vocabulary: int) -> list[Tensor]:
        """For each batch, [targets, 2, count]: tokens below `vocabulary`, and their logits."""
        readout = functools.partial(
            head.top_k_logits, count=count, temperature=self._temperature, vocabulary=vocabulary
        )
        return self._schedule(batches, readout, lambda rows, _: (rows.sum(), rows.unflatten(1, (2, -1)).cpu()), False)

    def spent(self) -> float:
        """The FLOPs of this rank's replica since the last call, on the rank that speaks for it."""
        spent, self._spent = self._spent, 0.0
        return spent

    def _schedule(
        self, batches: Sequence[PackedBatch], readout: head.HeadFn, finish: LossClosure, train: bool
    ) -> list[Any]:
        """What `finish` reported for each batch, on the one rank that speaks for its replica."""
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
    """A network with gradients, an optimizer and state."""

    weights: Offloadable
    gradients: Offloadable
    optimizer_state: Offloadable
    _switches: Iterable[Any]  # the adapters' paths, each with `enabled`

    @abstractmethod
    def step(self, lr: float) -> float:
        """Update from the summed gradients and return their norm. If that is not finite, nothing changes."""

    @abstractmethod
    def state(self, *, copies: bool = False) -> Iterator[tuple[str, TensorSlice, Tensor]]:
        """Writable views of this rank's master weights and Adam moments: kind, place and view.

        Without `copies`, all ranks together give each element once.
        """

    @abstractmethod
    def resume(self, updates: int) -> None:
        """Call it once `state` has been filled."""

    @abstractmethod
    def _zero_gradients(self) -> None: ...

    def logprobs(self, batches: Sequence[PackedBatch]) -> list[Tensor]:
        """Of each batch's targets, on the rank that reports for its replica."""
        return self._schedule(batches, self._readout, lambda rows, _: (rows.sum(), rows[:, 1]), False)

    def run(self, batches: Sequence[PackedBatch], loss: Loss, train: bool) -> dict[str, float]:
        """A rank that reports gets its replica's sums. To `train` is to sum the gradients over batches and ranks."""

        def finish(rows: Tensor, batch: PackedBatch) -> tuple[Tensor, dict[str, Tensor]]:
            return loss(TokenStats(rows[:, 1], rows[:, 0].detach(), rows[:, 2:]), batch)

        if train:
            self._zero_gradients()
        sums: dict[str, float] = defaultdict(float)
        for result in self._schedule(batches, self._readout, finish, train):
            for name, value in result.items():
                sums[name] += value.item()
        return sums

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """Meanwhile the model is the base model: its adapters are off, or else it has the base weights."""
        for path in self._switches:
            path.enabled = False
        with contextlib.nullcontext() if self._reference is None else self.weights.replaced(self._reference):
            yield
        for path in self._switches:
            path.enabled = True

    @property
    def _readout(self) -> head.HeadFn:
        vocabulary = self.architecture.vocabulary
        return functools.partial(head.token_stats, temperature=self._temperature, vocabulary=vocabulary)

    def _keep_reference(self, config: Config) -> None:
        """Before any checkpoint is loaded, so the reference is the base model in every attempt."""
        self._reference = self.weights.copy_out() if config.algorithm.kl_coef and not self.adapters else None

    def _norm(self, own: list[Tensor]) -> float:
        squares = torch.zeros((), dtype=torch.float64, device=self._device.torch_device)
        if own := [gradient for gradient in own if gradient.numel()]:
            squares += torch.stack(torch._foreach_norm(own)).double().square().sum()
        dist.all_reduce(squares)
        return math.sqrt(squares.item())
