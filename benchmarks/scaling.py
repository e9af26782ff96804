"""Measures one rank's own work in a step on a fake process group, from 8 to 1,024 ranks at a fixed load per rank.

python -m benchmarks.scaling

The real loop draws prompts, compares rewards, balances and packs micro-batches, sums the metrics and decides whether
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
from trainer import algorithms, models
from trainer.batch.state import TrainState
from trainer.config import Config
from trainer.core import schema
from trainer.core.attempt import Attempt
from trainer.data import Row
from trainer.learner import Learner
from trainer.loop import Trainer
from trainer.models.flops import Flops
from trainer.models.parallel import TrainLayout
from trainer.placement.colocated import Colocated
from trainer.prompts.stream import PromptStream
from trainer.rewards import Score
from trainer.rollout.collector import RolloutCollector
from trainer.rollout.engine import Completion, Request
from trainer.rollout.player import SingleTurn
from trainer.rollout.runner import RolloutRunner
from trainer.rollout.scoring import Call, Verdict
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor
from trainer.tracking import Tracker

PROMPTS, SAMPLES, PROMPT_TOKENS, STEPS = 4, 16, 200, 15  # the prompts are a rank's


def nothing(*arguments: Any) -> None:
    pass


class EqualLoadGroup(ControlGroup):
    """The fake group's answers are made to be those of other ranks with the same load."""

    def all_gather(self, value: Any) -> list[Any]:
        super().all_gather(value)
        shifts = [(rank - self.rank) << 32 for rank in range(self.size)]
        return [[size._replace(id=size.id + by, key=size.key + by) for size in value] for by in shifts]

    def exchange(self, send_lists: Sequence[list[Any]]) -> list[Any]:
        super().exchange(send_lists)
        own = [sample for samples in send_lists for sample in samples]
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


class InstantEngine:
    """An `InferenceEngine` that completes every request in its first step."""

    sleep = wake = abort = reset_cache = load_weights = nothing

    def add(self, requests: Sequence[Request]) -> None:
        self._requests = requests

    def ticks(self, keep_going: Any) -> Iterator[None]:
        yield

    def step(self) -> Iterator[Completion]:
        for number, request in enumerate(self._requests):
            length = random.Random(number).randint(50, 1000)
            yield Completion(request.id, [1] * length, [0.0] * length, False)


def instant_reward(call: Call) -> Future[Verdict]:
    result: Future[Verdict] = Future()
    result.set_result(Verdict(Score(call.seed % 100)))
    return result


def trainer_of_one_rank(ranks: int) -> Trainer:
    """Return the real loop, collector and learner, around a policy and an engine that do nothing."""
    sizes = {"prompts_per_step": PROMPTS * ranks, "samples_per_prompt": SAMPLES}
    settings = {"model": {"path": "none"}, "data": {"train": "none"}, "checkpoint": {"every_steps": 0}}
    config = schema.validate(Config, settings | {"algorithm": sizes})
    model, algorithm = models.of_config(QWEN3_235B, "none"), algorithms.from_config(config)
    world = EqualLoadGroup()
    monitor, state = Monitor(Attempt(rank=world.rank, ranks=ranks)), TrainState()
    rows: Any = [Row([], n, "none", {}) for n in range(100_000)]
    # One object stands in for everything that would move tensors or write files.
    idle: Any = SimpleNamespace(
        offload=nothing, restore=nothing, run=lambda *_: {}, step=float, spent=float, overdue=bool, mark=nothing
    )
    idle.weights = idle.gradients = idle.optimizer_state = idle.route = idle.read_for_engine = idle
    idle.layout, idle.packs, idle.stream, idle.wanted = TrainLayout.of(config, model, ranks), True, nothing, ()
    idle.flops_per_second, idle.used_bytes, idle.prompt = 1, int, lambda row: [row.ground_truth] * PROMPT_TOKENS
    runner = RolloutRunner(config, SingleTurn(lambda tokens: "", world, monitor), instant_reward, world, monitor)
    prompts = PromptStream(rows, idle, PROMPT_TOKENS, 0)
    collector = RolloutCollector(config, algorithm, prompts, runner, Flops(model), world, monitor)
    learner, tracker = Learner(config, algorithm, idle, world, 16384), Tracker(config, state, world, monitor)
    engine: Any = InstantEngine()
    placement = Colocated(config, learner, idle, world, monitor, engine, idle, collector, idle, tracker)
    return Trainer(config, state, placement, learner, idle, tracker, nothing, idle, world, monitor)


def measure(ranks: int, steps: int = STEPS) -> tuple[float, int, collections.Counter[str]]:
    """Return a step's median seconds, the peak of Python's memory in it, and its collectives."""

    def step() -> float:
        started = time.process_time()
        trainer.safe_point()
        trainer.step(trainer.state.step + 1)
        return time.process_time() - started

    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=ranks)
    try:
        with mock.patch("trainer.runtime.distributed.BACKEND", "fake"), contextlib.redirect_stdout(io.StringIO()):
            trainer = trainer_of_one_rank(ranks)
            seconds = statistics.median(step() for _ in range(steps))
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
