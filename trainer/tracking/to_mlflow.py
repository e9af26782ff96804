"""Sends a run to MLflow, which keeps every point that it is given and so must not be given one twice."""

import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from trainer.config.log import CREDENTIALS, Log
from trainer.core import schema
from trainer.tracking.base import Ending
from trainer.tracking.destination import TABLE_COLUMNS, Description, Destination, Step

ID_TAG = "slurm_rl.id"
SQLITE = "sqlite:///"
DATABASES = re.compile(r"sqlite|postgresql|mysql|mssql|databricks")
STATUS = {"completed": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
# MLflow's limits: for one request, for a name (less room for a suffix), and for a value.
METRICS_PER_BATCH, PARAMS_PER_BATCH, NAME_BYTES, VALUE_CHARACTERS = 1000, 100, 230, 6000
DEFAULTS = {
    "ALLOW_FILE_STORE": "true",  # a user who names a folder wants it used
    "HTTP_REQUEST_MAX_RETRIES": "0",  # a request whose answer was lost may have been stored
    "HTTP_REQUEST_TIMEOUT": "60",
}


class Names:
    """Gives each of our names one that MLflow accepts. The same names in the same order get the same results."""

    def __init__(self, stored_as_files: bool) -> None:
        self._stored_as_files = stored_as_files
        self._given: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self._given:
            allowed = re.sub(r"[^\w/.\- :]", "_", name.replace("@", "_at_"))
            parts = allowed.encode()[:NAME_BYTES].decode(errors="ignore").split("/")
            path, *rest = (re.sub(r"^\.+|^$", "_", part) for part in parts)
            taken = set(self._given.values())
            # Among files, `train/loss` cannot also be the folder of `train/loss/kl`.
            for part in rest:
                path += ("." if self._stored_as_files and path in taken else "/") + part
            if self._stored_as_files:
                taken |= {str(folder) for other in taken for folder in Path(other).parents}
            choices = itertools.chain([path], (f"{path}_{number}" for number in itertools.count(2)))
            self._given[name] = next(choice for choice in choices if choice not in taken)
        return self._given[name]


class MlflowRun(Destination):
    def __init__(self, run: Description, log: Log) -> None:
        for name, value in DEFAULTS.items():
            os.environ.setdefault(f"MLFLOW_{name}", value)
        uri, artifacts = log.mlflow.uri_in(os.environ), None
        if log.mlflow.mode_in(os.environ) == "offline":
            folder = Path(run.folder, "mlflow")
            uri, artifacts = f"{SQLITE}{folder / 'mlflow.db'}", (folder / "artifacts").as_uri()
        if uri.startswith(SQLITE):
            _create_database(database := Path(uri.removeprefix(SQLITE)))
            artifacts = artifacts or (database.absolute().parent / "mlartifacts").as_uri()  # not the working directory
        self._client, self._names = MlflowClient(uri), Names(stored_as_files=not DATABASES.match(uri))
        assert log.mlflow.experiment
        theirs = self._find_or_create(self._experiment(log.mlflow.experiment, artifacts), run)
        self._id = theirs.info.run_id
        self._last_steps = {metric.key: metric.step for metric in theirs.data.to_proto().metrics}
        self._client.update_run(self._id, status="RUNNING")
        self._send_settings(run, theirs)
        self.place = f"{CREDENTIALS.sub('', uri).partition('?')[0]}, as run {self._id}"

    def send(self, steps: Sequence[Step]) -> None:
        points = []
        for step in steps:
            named = {self._names(name): value for name, value in step.metrics.items()}
            lacking = [name for name in named if step.number > self._last_steps.get(name, -1)]
            points += [Metric(name, named[name], int(1000 * step.time), step.number) for name in lacking]
            if lacking:
                self._send_tables(step)
        for batch in itertools.batched(points, METRICS_PER_BATCH):
            self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def finish(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, STATUS[ending])

    def _experiment(self, name: str, artifacts: str | None) -> str:
        if not (found := self._client.get_experiment_by_name(name)):
            try:
                return self._client.create_experiment(name, artifacts)
            except MlflowException:  # another run of a sweep may have just created it
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        return found.experiment_id

    def _find_or_create(self, experiment: str, run: Description) -> Run:
        ours = run.tracker_id()
        if found := self._client.search_runs([experiment], f"tags.`{ID_TAG}` = '{ours}'"):
            return self._client.get_run(found[0].info.run_id)
        tags = {ID_TAG: ours, "slurm_rl.job_type": run.job_type}
        return self._client.create_run(experiment, tags=tags, run_name=run.name)

    def _send_settings(self, run: Description, theirs: Run) -> None:
        """Send the settings as parameters. Those cannot be changed, so a resume's new values become tags."""
        names, params, tags = Names(stored_as_files=True), [], []
        for key, value in schema.flatten(run.settings).items():
            name, text = names(key), (value if isinstance(value, str) else json.dumps(value))[:VALUE_CHARACTERS]
            if name not in theirs.data.params:
                params.append(Param(name, text))
            elif text != theirs.data.tags.get(f"resumed.{name}", theirs.data.params[name]):
                tags.append(RunTag(f"resumed.{name}", text))
        for batch in itertools.batched(params, PARAMS_PER_BATCH):
            self._client.log_batch(self._id, params=batch, synchronous=True)
        for changed in itertools.batched(tags, PARAMS_PER_BATCH):
            self._client.log_batch(self._id, tags=changed, synchronous=True)

    def _send_tables(self, step: Step) -> None:
        """Store the step's samples. Artifacts may need credentials of their own, and must not hold up the metrics."""
        for kind, rows in () if self.problem else step.tables().items():
            try:
                table = {"columns": TABLE_COLUMNS, "data": rows}
                self._client.log_dict(self._id, table, f"samples/{kind}-{step.number:06}.json")
            except Exception as error:
                self.problem = f"cannot store the samples, so it gets only the metrics ({error})"


def _create_database(path: Path) -> None:
    """Create an SQLite store if there is none. That takes seconds, and one that is left half made cannot be opened."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as local, tempfile.TemporaryDirectory(dir=path.parent) as beside:
            MlflowClient(f"{SQLITE}{local}/new.db").search_experiments()
            copy = shutil.copy(f"{local}/new.db", beside)
            try:
                os.link(copy, path)
            except FileExistsError:
                return  # another run has been quicker
            except OSError:  # the file system has no hard links
                Path(copy).rename(path)
