"""One rank's part in the job's services: it runs some of them, and finds the others."""

import json
import os
import resource
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.core import files
from trainer.core.errors import UserError
from trainer.devices import for_services
from trainer.records import service_logs
from trainer.records.inputs import Inputs
from trainer.runtime.monitor import Monitor
from trainer.services import launch, ports, tunnel
from trainer.services.board import Board
from trainer.services.supervisor import Supervisor
from trainer.services.watch import Watch

TOKEN_FILES = ".service-token-"
OPEN_FILES = 65536


class Services:
    """All ranks create it together, before any worker. It returns when this rank's services are ready.

    The first rank of each node runs the node's services, and rank 0 also the shared ones. `store` is torch's, and
    `address` is the one at which the other nodes reach this one.
    """

    def __init__(
        self, config: Config, inputs: Inputs, monitor: Monitor, store: Any, address: str, device_kind: str
    ) -> None:
        self._config, self._store, self._address, self._attempt = config, store, address, monitor.attempt
        attempt, settings = monitor.attempt, config.services
        _allow_open_files()
        self._token = self._share_token() if any(each.shared for each in settings.values()) else b""
        keys = {name: f"services/{name}/{'' if each.shared else attempt.node}" for name, each in settings.items()}
        hosted = [name for name in settings if (attempt.rank if settings[name].shared else attempt.local_rank) == 0]
        own = {name: self._offer(keys[name], settings[name].shared) for name in hosted}
        for name in settings:
            launch.announce(name, self._reach(keys[name]))

        self._supervisors = []
        gpus, cpus = self._divide_gpus(hosted, device_kind), sorted(os.sched_getaffinity(0))
        vllm = for_services.vllm_command(device_kind)
        for name, port in own.items():
            start = launch.Launch(name, settings[name], port, inputs, dict(os.environ), cpus, gpus[name], vllm)
            (log := service_logs.path(config.run_dir, name, attempt)).parent.mkdir(exist_ok=True)
            board = Board(store.clone(), keys[name])
            self._supervisors.append(Supervisor(start, log, board, attempt, lambda: monitor.stop_requested))
        attempt.say(f"waiting for the service(s) {', '.join(settings)}")
        self.watch = Watch([Board(store, key) for key in keys.values()], monitor)

    def close(self) -> None:
        """Stop this rank's services. No rank may need them any longer."""
        self.watch.close()
        for supervisor in self._supervisors:
            supervisor.close()

    def _offer(self, key: str, shared: bool) -> int:
        """Choose a service's port, and tell the other ranks where to find it."""
        port = ports.claim()
        one_node = self._attempt.ranks == int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or self._attempt.ranks == 1
        gate = tunnel.gate(self._address, port, self._token).port if shared and not one_node else None
        self._store.set(f"{key}/place", json.dumps([self._attempt.node, port, self._address, gate]))
        return port

    def _reach(self, key: str) -> int:
        """Return the port on this node's loopback that leads to a service."""
        node, port, address, gate = json.loads(self._store.get(f"{key}/place"))
        return int(port) if node == self._attempt.node else tunnel.entrance(address, gate, self._token).port

    def _share_token(self) -> bytes:
        """Return the job's token. Anyone can read the store, so it goes through a private, short-lived file."""
        folder = self._config.run_dir
        if self._attempt.rank == 0:
            for stale in folder.glob(f"{TOKEN_FILES}*"):
                stale.unlink()
            name = TOKEN_FILES + secrets.token_hex(4)  # a node may still have an earlier file of one name in its cache
            files.write_atomic(folder / name, secrets.token_hex(32), private=True)
            self._store.set("token-file", name)
        file = folder / Path(self._store.get("token-file").decode()).name
        token = file.read_bytes()
        if self._store.add("token-readers", 1) == self._attempt.ranks:
            file.unlink()
        return token

    def _divide_gpus(self, names: Sequence[str], device_kind: str) -> dict[str, list[str]]:
        """Give each service its own of the GPUs that the node's ranks do not use. On a CPU they get none."""
        wanted = {name: self._config.services[name].gpus for name in names}
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        spare = for_services.spare_gpus(device_kind, ranks) if any(wanted.values()) else None
        if spare is not None and len(spare) < sum(wanted.values()):
            name = max(wanted, key=wanted.__getitem__)
            raise UserError(
                f"services.{name}.gpus={wanted[name]}: the services need {sum(wanted.values())} GPU(s), but the "
                f"{ranks} rank(s) on {self._attempt.node} leave {len(spare)}; start fewer ranks on each node"
            )
        return {name: [spare.pop(0) for _ in range(count)] if spare else [] for name, count in wanted.items()}


def _allow_open_files() -> None:
    """Raise the soft limit on open files, for this rank's tunnels and for the services that it starts.

    Slurm passes on the login shell's, which is often 1024. A service holds a socket for each call under way on all the
    ranks that use it, and a tunnel holds two.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
