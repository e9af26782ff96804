"""One rank's own work in a step, from 8 to 1,024 ranks at a fixed load a rank, on a fake process group.

python -m benchmarks.scaling

The real loop draws prompts, compares rewards, deals out and packs micro-batches, sums the metrics and decides whether
to stop. The engines and the reward answer at once. No byte moves, so it says nothing about a collective's latency.
"""

import collections
import contextlib
import copy
import io
import random
import statistics
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.shapes import QWEN3_235B
from trainer import devices
from trainer.batch.samples import Sample
from trainer.batch.state import State
from trainer.config import Config
from trainer.core import schema
from trainer.core.attempt import Attempt
from trainer.data import Row
from trainer.models import FAMILIES
from trainer.models.flops import Flops
from trainer.models.hub_config import HubConfig
from trainer.models.parallel import TrainLayout
from trainer.prompts.stream import PromptStream
from trainer.rewards import Score
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

PROMPTS, SAMPLES, PROMPT_TOKENS, STEPS = 4, 16, 200, 15  # the prompts are a rank's


def nothing(*arguments: Any) -> None:
    pass


class Alike(ControlGroup):
    """The fake group's answers are made to be those of other ranks with the same load."""

    def all_gather(self, value: Any) -> list[Any]:
        super().all_gather(value)
        shifts = [(rank - self.rank) << 32 for rank in range(self.size)]
        return [[size._replace(id=size.id + by, key=size.key + by) for size in value] for by in shifts]

    def exchange(self, parcels: Sequence[list[Any]]) -> list[Any]:
        super().exchange(parcels)
        own = [sample for parcel in parcels for sample in parcel]
        twins = [copy.copy(sample) for _ in range(self.size) for sample in own]
        for place, twin in enumerate(twins):
            twin.id += (place // len(own) - self.rank) << 32
        return twins


class Collectives(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = collections.Counter[str]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "c10d":
            tensors = args[0][0] if isinstance(args[0], list) else args[0]
            self.counts.update(
                calls=1, bytes=sum(t.nbytes for t in (tensors if isinstance(tensors, list) else [tensors]))
            )
        return operator(*args, **kwargs or {})


def answered(requests: Sequence[Any], *unused: Any) -> Iterator[Sample]:
    for number, request in enumerate(requests):
        length = random.Random(number).randint(50, 1000)
        yield Sample(request.id, request.prompt, [1] * length, [0.0] * length, False)


def scored(arguments: dict[str, Any], seed: int) -> Future[Score]:
    future: Future[Score] = Future()
    future.set_result(Score(seed % 100))
    return future


def session(ranks: int) -> Any:
    from trainer.learner import Learner
    from trainer.placement.one_step_off import InTurn

    algorithm = {"prompts_per_step": PROMPTS * ranks, "samples_per_prompt": SAMPLES}
    settings = {"model": {"path": "none"}, "data": {"train": "none"}, "checkpoint": {"every_steps": 0}}
    config = schema.validate(Config, settings | {"algorithm": algorithm})
    model = FAMILIES[QWEN3_235B["architectures"][0]](HubConfig(QWEN3_235B, "none"))
    rows: Any = [Row([], n, "none", {}) for n in range(100_000)]
    chat: Any = SimpleNamespace(prompt=lambda row: [row.ground_truth] * PROMPT_TOKENS)
    policy: Any = SimpleNamespace(layout=TrainLayout.of(config, model, ranks), spent=float, packs=True)
    policy.run, policy.step = lambda *_: {}, float
    engine, world = SimpleNamespace(generate=answered), Alike()
    run: Any = SimpleNamespace(
        trains=True,
        flops=Flops(model),
        everyone=world,
        config=config,
        world=world,
        monitor=Monitor(Attempt(rank=world.rank, ranks=ranks)),
        state=State(),
        samples=[],
        held_out=None,
        prompts=PromptStream(rows, chat, PROMPT_TOKENS, 0),
        policy=policy,
        learner=Learner(config, policy, world, 16384),
        colocation=SimpleNamespace(to_engine=lambda: engine, to_trainer=nothing, measure=nothing, used_bytes={"": 0}),
        pool=SimpleNamespace(submit=scored),
        base=SimpleNamespace(tokenizer=SimpleNamespace(decode=lambda *_, **__: "")),
        device=SimpleNamespace(flops_per_second=1),
        saver=SimpleNamespace(overdue=bool),
        journal=SimpleNamespace(step=nothing, samples=nothing),
    )
    run.sides = InTurn(run)
    return run


def measure(ranks: int) -> tuple[float, int, collections.Counter[str]]:
    """A step's median seconds, its peak of Python's memory, and its collectives."""
    devices.select("cpu")
    from trainer import loop

    def step() -> float:
        started = time.process_time()
        loop.pause(run)
        loop.step(run, run.state.step + 1)
        return time.process_time() - started

    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=ranks)
    try:
        with mock.patch("trainer.runtime.distributed.BACKEND", "fake"), contextlib.redirect_stdout(io.StringIO()):
            run = session(ranks)
            seconds = statistics.median(step() for _ in range(STEPS))
            with Collectives() as collectives:
                step()
            tracemalloc.start()
            step()
            return seconds, tracemalloc.get_traced_memory()[1], collectives.counts
    finally:
        tracemalloc.stop()
        dist.destroy_process_group()


def main() -> None:
    print("ranks  host ms  peak MiB  collectives  KiB received")
    measure(8)  # the first pays for imports and caches
    for ranks in (8, 32, 128, 512, 1024):
        seconds, peak, counts = measure(ranks)
        print(
            f"{ranks:5} {1000 * seconds:8.1f} {peak / 2**20:9.2f} {counts['calls']:12} {counts['bytes'] / 1024:13.1f}"
        )


if __name__ == "__main__":
    main()
