"""The part of the submitit plugin that runs inside a job.

Tasks only save and exit. The batch script decides whether to retry.
"""

import os
import signal
import sys
from pathlib import Path

from submitit.core import utils
from submitit.slurm.slurm import SlurmJobEnvironment

from trainer.core import files
from trainer.core.attempt import EXIT_STOPPED
from trainer.core.signals import STOP_SIGNALS


def can_checkpoint(submission: utils.DelayedSubmission) -> bool:
    """Return whether the submitted callable has one of submitit's checkpoint methods."""
    return any(hasattr(submission.function, name) for name in ("checkpoint", "__submitit_checkpoint__"))


class ProfileJobEnvironment(SlurmJobEnvironment):
    """The job environment of tasks that `ProfileExecutor` has submitted."""

    @property
    def job_id(self) -> str:
        return os.environ["RL_FIRST_JOB"]

    def _handle_signals(self, paths: utils.JobPaths, submission: utils.DelayedSubmission) -> None:
        """Install handlers that save and exit. Unlike submitit's, they act on TERM, which most preemptions send."""

        def stop(number: int, frame: object) -> None:
            for each in STOP_SIGNALS:  # Slurm sends TERM twice
                signal.signal(each, signal.SIG_IGN)
            self._raise_other_failure()
            if can_checkpoint(submission):
                _checkpoint(submission, paths.submitted_pickle)
            sys.exit(EXIT_STOPPED)

        for leftover in (paths.result_pickle, paths.result_pickle.with_suffix(".pkl.save_tmp")):
            leftover.unlink(missing_ok=True)
        for number in STOP_SIGNALS:
            # The other tasks continue until rank 0 has saved, because the first exit ends them all.
            signal.signal(number, stop if self.global_rank == 0 else lambda *_: None)

    def _raise_other_failure(self) -> None:
        """Raise another task's error, if any. submitit reports the lowest task's outcome, which would hide it."""
        for task in range(1, self.num_tasks):
            result = utils.JobPaths(os.environ["SUBMITIT_FOLDER"], self.job_id, task).result_pickle
            if result.exists() and (outcome := utils.pickle_load(result))[0] == "error":
                raise utils.FailedJobError(f"task {task} failed:\n{outcome[1]}")


def _checkpoint(submission: utils.DelayedSubmission, path: Path) -> None:
    saved = submission._checkpoint_function()
    if saved is None:
        reason = "its checkpoint method returned None"
        files.write_note(Path(os.environ["RL_ATTEMPT_DIR"]) / "failure", {"cause": "fatal", "error": reason})
        raise utils.UncompletedJobError(f"the job is not requeued: {reason}")
    draft = path.with_suffix(".draft")
    saved.dump(draft)
    files.sync(draft)
    draft.replace(path)
