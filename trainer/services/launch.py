"""Works out the command, the folder and the variables with which a service starts."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trainer
from trainer.config import services
from trainer.config.commands import PORT, PYTHONS
from trainer.config.services import Service
from trainer.core.proxies import LOOPBACK, exempt_loopback
from trainer.records.inputs import Inputs
from trainer.runtime import cache_folder

PACKAGE_ROOT = str(Path(trainer.__file__).parents[1])
# With these, a service that uses torch would take itself for one of the job's ranks.
OF_THE_RANK = re.compile(r"((LOCAL|NODE|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


def announce(name: str, port: int) -> None:
    """Put a service's URL into the environment of this process, and so of the workers that it starts from now on."""
    os.environ[services.variable(name)] = f"http://{LOOPBACK}:{port}"
    exempt_loopback()


@dataclass(frozen=True)
class Launch:
    """What stays the same over a service's restarts."""

    name: str
    settings: Service
    port: int
    inputs: Inputs
    variables: dict[str, str]  # the rank's, from before it changed them for its own engines
    cpus: Sequence[int]
    gpus: Sequence[str] = ()
    vllm: Sequence[str] = ("vllm",)  # the command that runs vLLM's program on this device

    def describe(self) -> dict[str, Any]:
        """Return what the keeper needs. It is worked out for each start, because files may be edited in between."""
        folder, settings = self.inputs.service(self.settings)
        command = [word.replace(PORT, str(self.port)) for word in settings.command]
        own = {name: value.replace(PORT, str(self.port)) for name, value in settings.env.items()}
        own |= {"PORT": str(self.port), "CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}
        if command[0] in PYTHONS and (settings.python or not settings.container):
            command[0] = settings.python or sys.executable
        elif command[0] == "vllm" and not (settings.python or settings.container):
            command[:1] = self.vllm
        variables = self._inherited() | own | {"PWD": str(folder)}
        if settings.container:
            command = [*self._container(folder, settings.container), *command]
            # The image's own variables would replace those that it merely inherits.
            own |= {"PYTHONNOUSERSITE": "1"} | ({"PREPEND_PATH": self._programs} if self._programs else {})
            variables |= {f"{self._runtime.upper()}ENV_{name}": value for name, value in own.items()}
        elif self._programs:
            variables["PATH"] = os.pathsep.join([self._programs, variables.get("PATH", os.defpath)])
        return {"command": command, "folder": str(folder), "variables": variables, "cpus": list(self.cpus)}

    def _inherited(self) -> dict[str, str]:
        variables = {name: value for name, value in self.variables.items() if not OF_THE_RANK.fullmatch(name)}
        variables |= {"VLLM_HOST_IP": LOOPBACK, "VLLM_NO_USAGE_STATS": "1"}
        if cache := variables.get("RL_CACHE_DIR"):  # the ranks delete files in their own caches as they start
            variables |= {name: f"{cache}/services/{self.name}/{name.lower()}" for name in cache_folder.VARIABLES}
        path = [each for each in variables.pop("PYTHONPATH", "").split(os.pathsep) if each not in ("", PACKAGE_ROOT)]
        if not (self.settings.python or self.settings.container):  # another Python must not see the ranks' packages
            path.insert(0, PACKAGE_ROOT)
        return variables | ({"PYTHONPATH": os.pathsep.join(path)} if path else {}) | {"PYTHONUNBUFFERED": "1"}

    @property
    def _programs(self) -> str:
        """The folder that comes first on the service's `PATH`, if there is one."""
        python = self.settings.python or ("" if self.settings.container else sys.executable)
        return python.rpartition("/")[0]

    @property
    def _runtime(self) -> str:
        return next(filter(shutil.which, ("apptainer", "singularity")), "apptainer")

    def _container(self, folder: Path, image: str) -> list[str]:
        caches = [self.variables.get(name) for name in ("RL_CACHE_DIR", "HF_HOME", "HF_HUB_CACHE")]
        wanted = [self.settings.folder, self.inputs.run_dir, *caches]
        mounts = [word for path in wanted if path and Path(path).is_dir() for word in ("--bind", str(path))]
        return [self._runtime, "exec", "--no-eval", *["--nv"] * bool(self.gpus), *mounts, "--pwd", str(folder), image]
