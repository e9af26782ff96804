"""`submitit.AutoExecutor(folder, cluster="profile")`: runs submitit programs with slurm-rl's profiles and retries.

Every AutoExecutor imports this module, so what needs pydantic or Jinja is imported only when a profile is used.
"""

import math
import os
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from submitit.core import core, utils
from submitit.slurm.slurm import SlurmJob

from launcher.jobs.executor import ScriptExecutor
from launcher.plugin_job import can_checkpoint
from launcher.runs import Run
from trainer.core.errors import UserError

if TYPE_CHECKING:
    from launcher.config import profiles
    from launcher.jobs import script

# submitit's own executors never give up on a preempted job.
PREEMPTIONS = 1000
GENERIC = {"name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"}


class ProfileJob(SlurmJob[core.R]):
    """A job handle that follows successor jobs. It keeps the first job's id, after which its files are named."""

    @property
    def _run(self) -> Run:
        return Run(self.paths.folder / f"{self.job_id}_run")

    @property
    def _ids(self) -> list[str]:
        return [entry.job_id for entry in self._run.submissions()] or [self.job_id]

    def _last_attempt(self) -> dict[str, str]:
        return next((attempt.note() for attempt in reversed(self._run.attempts())), {})

    @property
    def state(self) -> str:
        note = self._last_attempt()
        current = self._ids[-1] if note.get("next") == "successor" else note.get("job", self.job_id)
        return self.watcher.get_state(current)

    def done(self, force_check: bool = False) -> bool:
        """Return whether the job has ended and will not be retried.

        A result file does not settle that: a task can write an error while it is preempted, and then run again.
        """
        if self._last_attempt().get("next") == "none":
            return True
        newest, mode = self._ids[-1], "force" if force_check else "standard"
        # Slurm shows NODE_FAIL for a moment before it requeues the job.
        return self.watcher.is_done(newest, mode) and self.watcher.get_state(newest, "cache") != "NODE_FAIL"

    def cancel(self, check: bool = True) -> None:
        self._run.folder.mkdir(parents=True, exist_ok=True)
        for job_id in reversed(self._ids):
            self._run.append("cancelled", job_id)
            SlurmJob(self.paths.folder, job_id).cancel(check)


class ProfileExecutor(ScriptExecutor):
    """The submitit executor for `cluster="profile"`.

    Besides submitit's generic parameters it takes `profile_cluster` (a profile's name or file), `profile_overrides` (a
    dict of that profile's keys) and `profile_array_parallelism`.
    """

    job_class = ProfileJob

    def __init__(
        self, folder: str | Path, max_num_timeout: int = 3, max_pickle_size_gb: float = 1.0, cluster: str | None = None
    ) -> None:
        super().__init__(folder, max_num_timeout, max_pickle_size_gb)
        self.parameters |= {"cluster": cluster} if cluster else {}

    @classmethod
    def affinity(cls) -> int:
        """Return a priority that is never above `local` or `slurm`, so that only programs that ask for it get it."""
        return 1 if super().affinity() > 0 else -1

    @classmethod
    def _equivalence_dict(cls) -> Any:
        return None

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return {"cluster", "overrides", "array_parallelism"}

    def _convert_parameters(self, params: dict[str, Any]) -> dict[str, Any]:
        return params

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        valid = GENERIC | {"stderr_to_stdout"} | self._valid_parameters()
        if unknown := kwargs.keys() - valid:
            raise ValueError(f"unknown parameter(s) {sorted(unknown)}; the valid ones are {sorted(valid)}")
        if "cluster" in self.parameters | kwargs:
            _profile(self.parameters | kwargs)
        self.parameters.update(kwargs)

    def _internal_process_submissions(self, delayed_submissions: list[utils.DelayedSubmission]) -> list[core.Job[Any]]:
        from launcher.jobs import script

        job = self._job(delayed_submissions)
        text = script.render(job, "submitit.sbatch.j2", merge_output=self.parameters.get("stderr_to_stdout", False))
        folder = utils.JobPaths.get_first_id_independent_folder(self.folder)
        folder.mkdir(parents=True, exist_ok=True)
        pickles = [folder / f"{uuid.uuid4().hex}.pkl" for _ in delayed_submissions]
        try:
            for delayed, path in zip(delayed_submissions, pickles, strict=True):
                delayed.set_timeout(self.parameters.get("timeout_min", 5), self.max_num_timeout)
                delayed.dump(path)
                if len(pickles) * path.stat().st_size > self.max_pickle_size_gb * 2**30:
                    raise RuntimeError(
                        f"the pickled jobs exceed max_pickle_size_gb={self.max_pickle_size_gb}; raise that limit"
                    )
            self._throttle()
            first = self.send(job, text).job_id
            ids = [f"{first}_{index}" for index in range(len(pickles))] if len(pickles) > 1 else [first]
            jobs: list[core.Job[Any]] = [ProfileJob(self.folder, id, range(job.layout.ranks)) for id in ids]
            for handle, path in zip(jobs, pickles, strict=True):
                handle.paths.move_temporary_file(path, "submitted_pickle")
            return jobs
        finally:
            for path in pickles:
                path.unlink(missing_ok=True)

    def _job(self, submissions: Sequence[utils.DelayedSubmission]) -> "script.Job":
        from launcher.config.settings import Retry
        from launcher.jobs import layout, script

        given, cluster = self.parameters, _profile(self.parameters)
        gpus = given.get("gpus_per_node", 0)
        if gpus > (cluster.gpus_per_node or 0):
            raise ValueError(f"gpus_per_node={gpus}: the nodes of {cluster.name} have {cluster.gpus_per_node}")
        job_layout = layout.request(cluster, given.get("nodes", 1), given.get("tasks_per_node", 1), gpus)
        job_layout = replace(job_layout, cpus_per_task=given.get("cpus_per_task", job_layout.cpus_per_task))
        folder = utils.JobPaths.get_first_id_independent_folder(self.folder)
        directives: dict[str, Any] = {"chdir": Path.cwd(), "output": folder / "slurm-%j.out"}
        if "mem_gb" in given:
            directives["mem"] = f"{math.ceil(1024 * given['mem_gb'])}M"
        if len(submissions) > 1:
            directives["array"] = f"0-{len(submissions) - 1}%{given.get('array_parallelism', 256)}"
        # As under submitit: an exception is a result, and only a job that can checkpoint outlives its time limit.
        resumable = any(map(can_checkpoint, submissions))
        return script.Job(
            name=given.get("name", "submitit"),
            folder=self.folder,
            mode="batch",
            cluster=cluster,
            layout=job_layout,
            time=str(given.get("timeout_min", 5)),
            retry=Retry(crashes=0, time_limits=self.max_num_timeout if resumable else 0, preemptions=PREEMPTIONS),
            workdir=Path.cwd(),
            command=["-u", "-m", "submitit.core._submit", os.fspath(self.folder)],
            under_python=True,
            env={"SUBMITIT_EXECUTOR": self.name()},
            paths=[folder],
            directives=directives,
        )


def _profile(parameters: dict[str, Any]) -> "profiles.Profile":
    from launcher.config import overrides, profiles

    if "cluster" not in parameters:
        raise ValueError('no profile is chosen; call update_parameters(profile_cluster="h100")')
    try:
        changes = profiles.anchor(overrides.nest(parameters.get("overrides", {})), Path.cwd())
        values = profiles.read(os.fspath(parameters["cluster"]), Path.cwd())
        profile = profiles.validate(profiles.overlay(values, changes))
    except UserError as error:
        raise ValueError(str(error)) from None
    if profile.scheduler != "slurm":
        raise ValueError(f'profile_cluster={profile.name}: uses no Slurm; use AutoExecutor(cluster="local")')
    return profile
