"""Submits the rendered batch script through submitit."""

import contextlib
import io
from pathlib import Path
from typing import TYPE_CHECKING

import submitit
from submitit.core.utils import FailedJobError

from launcher import slurm
from trainer.core.errors import UserError

if TYPE_CHECKING:
    from launcher.jobs.script import Job


class ScriptExecutor(submitit.SlurmExecutor):
    """A Slurm executor that submits a given script.

    It overrides private methods, because submitit has no public way to do that. So submitit's version is pinned.
    """

    job: "Job"
    text: str
    _directives: dict[str, object]

    def send(self, job: "Job", text: str) -> submitit.Job:
        """Submit the script `text`. If sbatch refuses it, raise a UserError that shows what was requested."""
        from launcher.jobs.script import directives  # late, because every AutoExecutor imports this module

        self.job, self.text, self._directives = job, text, directives(job)
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # submitit would print sbatch's complaint before we do
                return self._submit_command("")
        except FailedJobError as error:
            ours = ("job-name", "chdir", "output", "open-mode")
            requested = {name: value for name, value in self._directives.items() if name not in ours}
            options = " ".join(
                f"--{name}" if value is True else f"--{name}={value}" for name, value in requested.items()
            )
            complaint = "; ".join(
                line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).split("\n")
            )
            raise UserError(
                f"cluster={job.cluster.name}: sbatch refused the job ({complaint}). It asked for {options}; "
                "change gpus, time or the profile's keys, such as cluster.partition and cluster.account"
            ) from None

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self.text

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        dropped = [f"--unset={name}" for name in slurm.leaking_variables(self._directives)]
        return ["env", *dropped, "sbatch", str(submission_file_path)]

    def _num_tasks(self) -> int:
        return self.job.layout.ranks
