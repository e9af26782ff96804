"""Builds ranks of the largest models on the meta device, with a fake process group, and runs their weight sync.

python -m benchmarks.handover [CASE ...]

Sizes and counts are real. No byte moves, so it says nothing about bandwidth.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.shapes import CASES, Case
from trainer import devices
from trainer.config import Config
from trainer.core import schema
from trainer.models import FAMILIES
from trainer.models.hub_config import HubConfig
from trainer.models.parallel import RolloutLayout, TrainLayout
from trainer.weights.transfer import Transfer, complete

GIB = 2**30


@dataclass
class Traffic(TorchDispatchMode):
    """Counts what passes through torch's operators."""

    sent: int = 0
    received: int = 0
    collectives: int = 0
    held: int = 0
    peak: int = 0

    def __post_init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if operator.namespace == "c10d":
            self.collectives += 1
            self.received, self.sent = self.received + args[0].nbytes, self.sent + args[1].nbytes
        elif torch.is_tensor(result) and not operator._schema.returns[0].alias_info:
            self._hold(result.nbytes)
            weakref.finalize(result.untyped_storage(), self._hold, -result.nbytes)
        return result

    def _hold(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def _all_alike(gathered: list[Any], own: Any, group: Any = None) -> None:
    gathered[:] = [own] * len(gathered)


@contextlib.contextmanager
def one_rank(case: Case, rank: int) -> Iterator[tuple[Any, Transfer]]:
    """Its policy, with Megatron's DDP and optimizer, and its part of the weight sync."""
    device = devices.select("cpu", "bfloat16")
    device.torch_device = torch.device("meta")
    from megatron.core import parallel_state

    from trainer.backends.megatron.policy import MegatronPolicy

    settings = {"train": case.train, "rollout": case.rollout, "lora": {"rank": case.lora_rank}}
    config = schema.validate(Config, {"model": {"path": "none"}, "data": {"train": "none"}} | settings)
    model = FAMILIES[case.model["architectures"][0]](HubConfig(case.model, "none"))
    layout, rollout = TrainLayout.of(config, model, case.gpus), RolloutLayout.of(config, model, case.gpus)
    base = mock.Mock(architecture=model)
    base.stored.read = lambda region: torch.empty(region.shape)
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=case.gpus)
    try:
        with (
            device.torch_device,
            # Megatron's optimizer tells a parameter's precision by the name of its type, which includes the device.
            mock.patch.object(torch.nn.Parameter, "type", lambda _: "torch.BFloat16Tensor"),
            mock.patch.object(dist, "all_gather_object", _all_alike),
        ):
            policy = MegatronPolicy(config, base, layout, device, lambda: None)
        yield policy, Transfer(model.weights, layout, rollout, device, config.rollout.bucket_mib)
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def sync_weights(policy: Any, transfer: Transfer) -> Traffic:
    with Traffic() as traffic:
        for _ in complete(transfer.stream(policy.shard_map.read, lambda: None), transfer.route.wanted):
            pass
    return traffic


def main() -> None:
    print("case              gpus  rank  weights  engine   sent  received  peak extra  collectives  (GiB)")
    for name in sys.argv[1:] or CASES:
        case, started = CASES[name], time.monotonic()
        for rank in (0, case.gpus // 2, case.gpus - 1):
            with one_rank(case, rank) as (policy, transfer):
                traffic = sync_weights(policy, transfer)
                weights = sum(parameter.nbytes for parameter in policy.shard_map.slices)
                engine = 2 * sum(region.size for regions in transfer.route.wanted.values() for region in regions)
            print(
                f"{name:17} {case.gpus:4} {rank:5} {weights / GIB:8.1f} {engine / GIB:7.1f} {traffic.sent / GIB:6.1f} "
                f"{traffic.received / GIB:9.1f} {traffic.peak / GIB:11.2f} {traffic.collectives:12}",
                flush=True,
            )
        print(f"({time.monotonic() - started:.0f} s)", file=sys.stderr)


if __name__ == "__main__":
    main()
