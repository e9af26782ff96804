"""`python -m trainer.tracking.upload RUN_DIR [log.KEY=VALUE ...]` sends a run's record to its experiment trackers.

A job runs the same program beside rank 0, with `--follow TRACKER`. It then reads the run's description from stdin,
sends each step as it appears in `metrics.jsonl`, and finishes when stdin says how the attempt has ended.
"""

import contextlib
import fcntl
import json
import os
import pkgutil
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from trainer import settings
from trainer.config.log import CREDENTIALS, Log
from trainer.core import files, schema, secrets, signals, yamlio
from trainer.core.errors import UserError
from trainer.records import samples
from trainer.tracking.base import Ending
from trainer.tracking.destination import Description, Destination, Step
from trainer.tracking.jsonl import METRICS_FILE

USAGE = "usage: python -m trainer.tracking.upload RUN_DIR [log.KEY=VALUE ...]"
DESTINATIONS = {"wandb": "trainer.tracking.to_wandb:WandbRun", "mlflow": "trainer.tracking.to_mlflow:MlflowRun"}
POLL_SECONDS = 0.5
LOCK_SECONDS = 5
SAMPLES_EVERY = 50  # steps. The first step, the last, and those with an evaluation also show their samples

Report = Callable[[str, str], None]  # takes `place`, `problem` or `error`, and a text


class History:
    """Reads `metrics.jsonl` as it grows."""

    def __init__(self, run: Description) -> None:
        self._run, self._offset = run, 0

    def new_steps(self) -> list[Step]:
        """Return the steps whose lines have been completed since the last call."""
        with Path(self._run.folder, METRICS_FILE).open("rb") as stream:
            stream.seek(self._offset)
            lines = stream.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        return [self._step(row) for row in files.with_steps(files.parse_rows(lines))]

    def _step(self, row: dict[str, Any]) -> Step:
        number = row.pop("step")
        metrics = {name: value for name, value in row.items() if files.is_number(value)}
        evaluated = any(name.startswith("eval/") for name in row)
        shown = evaluated or number in (1, self._run.final_step) or number % SAMPLES_EVERY == 0
        found = {kind: self._sample_file(kind, number) for kind in ("train", "eval")} if shown else {}
        return Step(number, metrics.pop("time/unix", time.time()), metrics, found)

    def _sample_file(self, kind: str, step: int) -> Path:
        whole = samples.path(Path(self._run.folder), kind, step)
        return whole if whole.exists() else samples.path(Path(self._run.folder), kind, step, (0, 0))


@contextlib.contextmanager
def _alone(run: Description, key: str) -> Iterator[None]:
    """Keep a second uploader from sending the same steps."""
    with Path(run.folder, f".{key}.lock").open("a") as lock:
        give_up = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > give_up:
                    raise UserError("another process is uploading this run; wait until its job has ended") from None
                time.sleep(POLL_SECONDS)
                continue
            except OSError:
                pass  # the file system has no locks
            break
        yield


def upload(key: str, run: Description, log: Log, endings: queue.Queue[Ending], report: Report) -> bool:
    """Send the run's steps to one tracker until `endings` has one, and return whether the tracker has them all."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when the client is imported
    try:
        with _alone(run, key):
            destination: Destination = pkgutil.resolve_name(DESTINATIONS[key])(run, log)
            report("place", destination.place)
            history, ending, reported = History(run), None, ""
            while True:
                destination.send(history.new_steps())
                if destination.problem != reported:
                    report("problem", _one_line(reported := destination.problem))
                if ending:
                    destination.finish(ending)
                    return True
                with contextlib.suppress(queue.Empty):
                    ending = endings.get(timeout=POLL_SECONDS)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == key
        remedy = f"{sys.executable} lacks `{key}`; install slurm-rl's `{key}` extra there"
        report("error", remedy if missing else _one_line(str(error) or type(error).__name__))
        return False


def _one_line(text: str) -> str:
    """Return the start of a client's message, without the credentials that an address in it may have."""
    return " ".join(CREDENTIALS.sub(f"{secrets.MASK}@", word) for word in secrets.mask(text).split())[:200]


def follow(key: str) -> bool:
    """Upload beside a running trainer, which reads the reports from stdout."""
    signals.die_with_parent()
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the clients print too, and their own processes must not keep the pipe open
    run = Description(**json.loads(sys.stdin.readline()))
    log = Log.model_validate(json.loads(sys.stdin.readline()))
    endings: queue.Queue[Ending] = queue.Queue()

    def read_ending() -> None:
        endings.put(cast(Ending, sys.stdin.readline().strip() or "failed"))

    threading.Thread(target=read_ending, daemon=True).start()
    return upload(key, run, log, endings, lambda kind, text: print(kind, text, file=reports, flush=True))


def afterwards(folder: Path, changes: list[str]) -> bool:
    """Upload a run whose job has ended, also to a tracker that was offline in the job."""
    if not (folder / METRICS_FILE).is_file() or not (folder / "config.yaml").is_file():
        raise UserError(f"{folder}: has no config.yaml or no {METRICS_FILE}; give the directory of a run with metrics")
    config, _ = settings.load(folder / "config.yaml")
    stored = yamlio.load_file(folder / "config.yaml")
    profile = cluster if isinstance(cluster := stored.get("cluster"), dict) else {}
    for name, value in (profile.get("env") or {}).items():  # the profile may name the site's own server
        if name.startswith(("WANDB_", "MLFLOW_")) and value:
            os.environ.setdefault(name, value)
    log = _changed(config.log, changes)
    if not (trackers := [tracker for tracker in log.trackers if tracker.mode_in({}) != "disabled"]):
        raise UserError(f"{folder}: the run has no tracker; add log.wandb.project=NAME or log.mlflow.experiment=NAME")
    if log.mlflow in trackers and not log.mlflow.uri_in(os.environ):
        raise UserError("log.mlflow.uri: is not set; add log.mlflow.uri=ADDRESS, or log.mlflow.mode=disabled")
    online = log.model_copy(update={each.key: each.model_copy(update={"mode": "online"}) for each in trackers})
    run = Description.of(config, folder, None)
    last = next(files.with_steps(files.last_rows(folder / METRICS_FILE)), None)
    complete = last and (config.eval.only or last["step"] >= config.train.steps)
    results = []
    for tracker in trackers:

        def report(kind: str, text: str, title: str = tracker.title) -> None:
            print(f"{title}: {'uploading to ' * (kind == 'place')}{text}", file=sys.stderr)

        endings: queue.Queue[Ending] = queue.Queue()
        endings.put("completed" if complete else "stopped")
        results.append(upload(tracker.key, run, online, endings, report))
    return all(results)


def _changed(log: Log, changes: list[str]) -> Log:
    values = log.model_dump()
    for change in changes:
        key, equals, value = change.partition("=")
        section, _, name = key.rpartition(".")
        if not equals or section not in ("log.wandb", "log.mlflow"):
            raise UserError(f"{secrets.masked(change)}: is not a tracker's setting; write log.wandb.KEY=VALUE")
        values[section.removeprefix("log.")][name] = yamlio.scalar(value)
    return schema.validate(Log, values, "log.")


def main(arguments: list[str]) -> int:
    secrets.learn([arguments, os.environ])
    if len(arguments) == 2 and arguments[0] == "--follow":
        return int(not follow(arguments[1]))
    if not arguments or arguments[0].startswith("-"):
        print(USAGE, file=sys.stderr)
        return 0 if arguments in (["-h"], ["--help"]) else 2
    try:
        return int(not afterwards(Path(arguments[0]), arguments[1:]))
    except UserError as error:
        print(secrets.mask(str(error)), file=sys.stderr)
        return 2


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # at an ordinary exit, the clients would wait for a server that is down
