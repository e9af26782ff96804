"""Sends a run to Weights & Biases.

Every attempt resumes the same run, to which W&B only appends. Online, the server says which step it needs next.
Offline, `wandb sync` will append each attempt's file to the previous ones, so a file begins where they end.
"""

import os
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

import wandb

from trainer.config.log import Log
from trainer.core import files
from trainer.tracking import wandb_files
from trainer.tracking.base import Ending
from trainer.tracking.destination import TABLE_COLUMNS, Description, Destination, Step

# These would attach the run to another one, or put its files elsewhere.
IGNORED = ("DIR", "RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID", "SERVICE")
DEFAULTS = {
    "ERROR_REPORTING": "false",
    "X_DISABLE_STATS": "true",  # they would describe only the first node
    # The client would retry in silence for days. A new process starts from the step that the server has.
    "X_GRAPHQL_RETRY_MAX": "1",
    "X_FILE_STREAM_RETRY_MAX": "3",
    "INIT_TIMEOUT": "60",
}
GAVE_UP = "filestream: fatal error"
REFUSED = "the server has stopped accepting them"


class WandbRun(Destination):
    def __init__(self, run: Description, log: Log) -> None:
        self._folder, self._given_up = Path(run.folder, "wandb"), threading.Event()
        for name in IGNORED:
            os.environ.pop(f"WANDB_{name}", None)
        for name, value in DEFAULTS.items():
            os.environ.setdefault(f"WANDB_{name}", value)
        os.environ.update({f"WANDB_{name}_DIR": str(self._folder / name.lower()) for name in ("CACHE", "DATA")})
        if log.wandb.mode:
            os.environ["WANDB_MODE"] = log.wandb.mode
        self._offline = wandb.setup().settings.mode in ("offline", "dryrun")
        earlier = self._earlier_files()
        self._superseded = [] if self._offline else list(earlier)
        self._run = wandb.init(
            id=run.tracker_id(),
            resume="allow",
            dir=run.folder,
            project=log.wandb.project,
            entity=log.wandb.entity,
            group=log.wandb.group,
            tags=log.wandb.tags or None,
            name=os.environ.get("WANDB_NAME") or run.name,
            job_type=os.environ.get("WANDB_JOB_TYPE") or run.job_type,
            config=run.settings,
            settings=wandb.Settings(
                # W&B's own records of the job may hold secrets: its output, Slurm's variables, and git's remotes.
                console="off",
                x_disable_meta=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                disable_git=True,
                save_code=False,
                use_dot_wandb=False,
                symlink=False,
                x_transaction_log_flush_interval=1,
                stop_on_fatal_error=True,
                stop_fn=self._given_up.set,
            ),
        )
        self._first_needed = max(earlier.values(), default=-1) + 1 if self._offline else self._run.step
        self.place = f"{self._folder}, for `wandb sync`" if self._offline else str(self._run.url)

    def send(self, steps: Sequence[Step]) -> None:
        if self._given_up.is_set():
            raise ConnectionError(REFUSED)
        for step in steps:
            if step.number >= self._first_needed:
                self._add_tables(step)
                self._run.log({"_timestamp": step.time, **step.metrics}, step=step.number, commit=True)
        if steps:  # `log` does not notice that the client's own process has died, but a question to it does
            self._first_needed = max(self._first_needed, self._run.step)

    def finish(self, ending: Ending) -> None:
        internal_log = self._run.settings.log_internal
        if ending == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(ending != "completed"))
        # `finish` also returns as usual if the client has given up, which only its log tells.
        if GAVE_UP in files.read_text(internal_log):
            raise ConnectionError(REFUSED)
        for path in self._superseded:  # the server has their steps now, so `wandb sync` must pass over them
            path.with_suffix(".wandb.synced").touch()

    def _earlier_files(self) -> dict[Path, int]:
        """Mend the offline files, and return the last step of each. Folders with nothing to upload are removed."""
        last_steps = {}
        for path in self._folder.glob("offline-run-*/*.wandb"):
            wandb_files.mend(path)
            if steps := [row["_step"] for row in wandb_files.history(path)]:
                last_steps[path] = max(steps)
        for folder in set(self._folder.glob("*run-*")) - {path.parent for path in last_steps}:
            shutil.rmtree(folder, ignore_errors=True)
        return last_steps

    def _add_tables(self, step: Step) -> None:
        """Add the step's samples to its row. Tables are artifacts, whose failure must not hold up the metrics."""
        for kind, rows in () if self.problem else step.tables().items():
            try:
                table = wandb.Table(columns=list(TABLE_COLUMNS), data=rows)
                self._run.log({f"samples/{kind}": table}, step=step.number, commit=False)
            except Exception as error:
                self.problem = f"cannot store the samples, so it gets only the metrics ({error})"
