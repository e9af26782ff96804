"""Submits our script through submitit."""

import contextlib
import io
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from launcher import script, slurm
from trainer.errors import UserError


class ScriptExecutor(submitit.SlurmExecutor):
    """submitit has no public way to supply a script, which is why its version is pinned."""

    job: script.Job
    text: str

    def send(self, job: script.Job, text: str) -> submitit.Job:
        self.job, self.text = job, text
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # submitit would print sbatch's complaint before we do
                return self._submit_command("")
        except FailedJobError as error:
            asked = script.directives(job)
            asked = {name: asked[name] for name in asked if name not in ("job-name", "chdir", "output", "open-mode")}
            options = " ".join(f"--{name}" if value is True else f"--{name}={value}" for name, value in asked.items())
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
        dropped = [f"--unset={name}" for name in slurm.leaking_variables(script.directives(self.job))]
        return ["env", *dropped, "sbatch", str(submission_file_path)]

    def _num_tasks(self) -> int:
        return self.job.layout.ranks
