"""The part of the submitit plugin that runs inside a job.

Tasks only save and exit. The batch script decides whether to retry.
"""

import functools
import os
import signal
import sys
from pathlib import Path

from submitit.core import utils
from submitit.helpers import TorchDistributedEnvironment
from submitit.slurm.slurm import SlurmJobEnvironment

from trainer.core import files
from trainer.core.attempt import EXIT_STOPPED
from trainer.core.signals import STOP_SIGNALS

# The batch script sets these, and so does `TorchDistributedEnvironment.export`.
TORCH_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def can_checkpoint(submission: utils.DelayedSubmission) -> bool:
    """Return whether the submitted callable has one of submitit's checkpoint methods."""
    return any(hasattr(submission.function, name) for name in ("checkpoint", "__submitit_checkpoint__"))


class ProfileJobEnvironment(SlurmJobEnvironment):
    """The job environment of tasks that `ProfileExecutor` has submitted."""

    def __init__(self) -> None:
        super().__init__()
        if self.activated():  # submitit makes one instance in every process, also outside jobs
            _adapt_torch_helper()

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


@functools.cache  # each call of `JobEnvironment()` runs `__init__` again
def _adapt_torch_helper() -> None:
    """Make submitit's `TorchDistributedEnvironment` work beside the variables that the batch script has set.

    Its `export` refuses to replace any variable, and now does so only for one that the program itself has changed. It
    also takes the script's address of the first node, whose name may not resolve.
    """
    from_script = {name: os.environ[name] for name in TORCH_VARIABLES if name in os.environ}
    create, export = TorchDistributedEnvironment.__init__, TorchDistributedEnvironment.export

    def create_with_address(self: TorchDistributedEnvironment) -> None:
        create(self)
        self.master_addr = from_script.get("MASTER_ADDR", self.master_addr)

    def export_again(
        self: TorchDistributedEnvironment, set_cuda_visible_devices: bool = True, overwrite: bool = False
    ) -> TorchDistributedEnvironment:
        unchanged = {name: os.environ.pop(name) for name, value in from_script.items() if os.environ.get(name) == value}
        try:
            return export(self, set_cuda_visible_devices, overwrite)
        except RuntimeError:
            os.environ.update(unchanged)
            raise

    TorchDistributedEnvironment.__init__ = create_with_address  # type: ignore[method-assign]
    TorchDistributedEnvironment.export = export_again  # type: ignore[method-assign]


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
