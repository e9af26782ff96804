"""Writes checkpoints in the background."""

import copy
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from trainer.backends.base import Policy
from trainer.batch.samples import Sample
from trainer.batch.state import State
from trainer.checkpoints import shards
from trainer.config import Config
from trainer.core import files
from trainer.devices import Device
from trainer.records import catalog
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

ASSUMED_BYTES_PER_SECOND = 200e6  # for one rank, until a save has been timed


class Checkpointer:
    def __init__(
        self,
        config: Config,
        data_fingerprint: str,
        policy: Policy,
        world: ControlGroup,
        device: Device,
        monitor: Monitor,
    ) -> None:
        self._folder = config.run_dir / "checkpoints"
        self._config = config
        self._header = {
            "settings": config.identity(),
            "data": data_fingerprint,
            "dtype": str(device.dtype).removeprefix("torch."),
        }
        self._policy = policy
        self._world = world.sibling()
        self._monitor = monitor
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._last_started = time.monotonic()
        self._warned, self._device = False, device
        self._held: tuple[State, list[dict[str, Any]]] | None = None
        self._buffers: dict[str, Tensor] = {}
        self.newest = ""  # the name of the newest checkpoint known to be whole
        monitor.save_seconds = sum(view.nbytes for _, _, view in policy.state()) / ASSUMED_BYTES_PER_SECOND

    def overdue(self) -> bool:
        minutes = self._config.checkpoint.every_minutes
        return minutes > 0 and time.monotonic() - self._last_started > 60 * minutes

    def hold(self, state: State, samples: Sequence[Sample]) -> None:
        """Until `release`, a save writes the run as it is now."""
        for kind, region, view in self._policy.state():
            if (key := shards.key_of(kind, region)) not in self._buffers:
                self._buffers[key] = self._device.host_buffer(view)
            self._buffers[key].copy_(view, non_blocking=True)
        self._device.synchronize()
        self._held = copy.deepcopy(state), shards.records(samples)

    def release(self) -> None:
        self._held = None

    def save(self, state: State, samples: Sequence[Sample]) -> None:
        """Copy the state to the host, and return while it is written. All ranks call this together."""
        self.wait()
        state, records = self._held or (state, shards.records(samples))
        name = catalog.name_of(state)
        if name == self.newest or (state.step, state.stage) == (0, 0):
            return
        self._last_started = time.monotonic()
        views = (
            self._buffers
            if self._held
            else {shards.key_of(kind, region): view for kind, region, view in self._policy.state()}
        )
        # A copy of its own: training changes the originals, and the next offload frees them.
        tensors = {key: view.to("cpu", copy=True) for key, view in views.items()}
        self._pending = self._thread.submit(
            self._write, name, self._header | {"state": asdict(state)}, tensors, records
        )

    def wait(self) -> None:
        if self._pending:
            self._pending.result()
        self._pending = None

    def _write(self, name: str, manifest: dict[str, Any], tensors: dict[str, Tensor], samples: list[Any]) -> None:
        result: shards.Index | str
        try:
            result = shards.write(self._folder / f".{name}.draft", self._world.rank, tensors, samples)
        except (OSError, SafetensorError) as error:
            result = f"rank {self._world.rank}: {error}"
        tensors.clear()
        self._monitor.heartbeat()
        results = self._world.gather(result)
        problem = self._world.broadcast(self._commit(name, manifest, results) if results else None)
        if problem:
            kept = f"{self.newest} remains the newest" if self.newest else "there is none yet"
            self._monitor.attempt.notice(f"checkpoint {name} could not be written ({problem}); {kept}")
            return
        self.newest = name
        self._timed(name, time.monotonic() - self._last_started)

    def _commit(self, name: str, manifest: dict[str, Any], results: list[shards.Index | str]) -> str | None:
        """On rank 0, once every rank has written. Nothing is removed until the new checkpoint is whole."""
        draft = self._folder / f".{name}.draft"
        problem = next((result for result in results if isinstance(result, str)), None)
        if problem is None:
            index = {file: entry for result in results if isinstance(result, dict) for file, entry in result.items()}
            try:
                files.write_json(draft / "index.json", index)
                timing = {"save_seconds": time.monotonic() - self._last_started}
                catalog.write_manifest(
                    draft, manifest | timing | {"index_crc32": catalog.checksum(draft / "index.json")}
                )
                files.sync(draft)
                draft.rename(self._folder / name)
                files.sync(self._folder)
                catalog.prune(self._folder, self._config)
            except OSError as error:
                problem = str(error)
        shutil.rmtree(draft, ignore_errors=True)
        return problem

    def _timed(self, name: str, seconds: float) -> None:
        attempt = self._monitor.attempt
        self._monitor.save_seconds = seconds
        attempt.say(f"saved {name} in {seconds:.1f} s")
        if attempt.rank == 0:
            attempt.note("saved", step=catalog.position_of(self._folder / name)[0])
            grace = attempt.limits().get("grace")
            if grace is not None and seconds > grace and not self._warned:
                self._warned = True
                minutes = self._config.checkpoint.every_minutes
                fallback = (
                    f"the timed one (every {minutes:g} min)"
                    if minutes
                    else "the last one; set checkpoint.every_minutes"
                )
                attempt.notice(
                    f"a checkpoint takes {seconds:.0f} s but a preemption leaves {grace:.0f} s, so a preempted run "
                    f"will go back to {fallback}"
                )
