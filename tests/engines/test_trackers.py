"""W&B and MLflow, with their real clients: against a server on loopback, offline, and with local stores."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.support import wandb_server
from tests.support.harness import merged
from tests.support.scripted import SETTINGS, ScriptedRun, one_rank
from tests.support.wandb_server import KEY, LOOPBACK_ONLY
from trainer.config import Config
from trainer.core import files, schema, secrets, yamlio
from trainer.tracking import uploading, wandb_files

__all__ = ["one_rank"]

BOTH = {"wandb": {"project": "p"}, "mlflow": {"experiment": "e"}}
PASSWORD = "correct-horse-battery"


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    own = {"HOME": tmp_path / "home", "WANDB_API_KEY": KEY, "MLFLOW_TRACKING_URI": tmp_path / "store"}
    for name, value in (LOOPBACK_ONLY | own).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setattr(secrets, "_known", set())
    monkeypatch.setattr(uploading, "WAIT_SECONDS", dict.fromkeys(uploading.WAIT_SECONDS, 200))  # for a busy machine


@pytest.fixture
def server(monkeypatch):
    with wandb_server.serving() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.2")
        yield server


class Run(ScriptedRun):
    """A run of four steps that saves only when it is told to."""

    def attempt_until(self, step, log, changes=None):
        """Begin an attempt with these `log` settings, and return its trainer once it has made `step`."""
        values = merged(SETTINGS, {"runs_dir": str(self.dir.parent), "name": self.dir.name, "log": log})
        values = merged(merged(values, {"checkpoint": {"every_steps": 0}}), changes or {})
        self.config = schema.validate(Config, values)
        (self.dir / "config.yaml").write_text(yamlio.dump(values))
        trainer = self.trainer()
        if not trainer.state.has_begun:
            trainer.tracker.log(0, trainer.evaluate(0))
        while trainer.state.step < step:
            trainer.step(trainer.state.step + 1)
        return trainer

    @property
    def id(self):
        return files.read_text(self.dir / "tracker-id").strip()

    @property
    def notices(self):
        return files.read_lines(self.dir / "notices")

    def series(self, name):
        return [(row["step"], row[name]) for row in self.metrics() if name in row]

    def holds(self, secret):
        return [path for path in self.dir.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def until(condition):
    give_up = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def uploaders(trainer):
    loggers = [each for each in trainer.tracker._loggers if isinstance(each, uploading.UploadingLogger)]
    return [logger for logger in loggers if logger._thread.is_alive()]


def kill(trainer):
    """End the uploaders as the death of their rank does."""
    for logger in uploaders(trainer):
        logger._deadline, logger._said = 0, {"error", "place"}
        logger._ended.set()
        logger._process.kill()
        logger._thread.join()


def stop(trainer):
    trainer.save(wait=True)
    trainer.monitor.stop_requested = True
    trainer.close(None)


def mlflow_runs(monkeypatch, uri):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient(str(uri))
    return client, client.search_runs([client.get_experiment_by_name("e").experiment_id])


def mlflow_series(client, run, name):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))


def python(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, timeout=300)


def test_a_run_is_one_run_of_each_tracker_with_every_step_once(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_ENTITY", "team")
    monkeypatch.setenv("WANDB_RUN_ID", "another")
    monkeypatch.setenv("JUDGE_PASSWORD", PASSWORD)
    secrets.learn(os.environ)
    run = Run(tmp_path / "run")
    task = {"reward_kwargs": {"api_key": "sk-of-the-judge", "login": PASSWORD}, "eval": {"samples_per_prompt": 4}}
    stop(run.attempt_until(1, {}, task))

    trainer = run.attempt_until(3, BOTH, task)  # the trackers are turned on, and steps 2 and 3 are not saved
    store = tmp_path / "store"
    until(lambda: server.steps(run.id) == [0, 1, 2, 3])
    until(lambda: [len(files.read_lines(path)) for path in store.glob("*/*/metrics/train/reward")] == [3])
    kill(trainer)

    trainer = run.attempt_until(4, BOTH, merged(task, {"watchdog": {"minutes": 77}}))
    trainer.close(None)

    assert dict(server.received) == {run.id: [0, 1, 2, 3, 4]}
    theirs, rows = server.runs[run.id], list(map(json.loads, server.lines[run.id]))
    assert [(row["_step"], row["train/reward"]) for row in rows[1:]] == run.series("train/reward")
    assert (theirs["project"], theirs["entity"], theirs["displayName"], theirs["exitcode"]) == ("p", "team", "run", 0)
    config = json.loads(theirs["config"])
    assert config["train"]["value"]["lr"] == 2.0
    assert config["reward_kwargs"]["value"] == {"api_key": "***", "login": "***"}

    client, (theirs,) = mlflow_runs(monkeypatch, tmp_path / "store")
    assert (theirs.info.run_name, theirs.info.status) == ("run", "FINISHED")
    assert mlflow_series(client, theirs, "train/reward") == run.series("train/reward")
    assert mlflow_series(client, theirs, "eval/pass_at_4") == run.series("eval/pass@4") != []
    assert (theirs.data.params["train.lr"], theirs.data.params["reward_kwargs.api_key"]) == ("2.0", "***")
    assert {key: value for key, value in theirs.data.tags.items() if key.startswith("resumed.")} == {
        "resumed.watchdog.minutes": "77.0"
    }
    assert "samples/train-000004.json" in [each.path for each in client.list_artifacts(theirs.info.run_id, "samples")]

    assert not run.holds(KEY)
    for secret in (PASSWORD, "sk-of-the-judge"):  # the run's own settings have them, but the trackers must not
        assert not [path for path in run.holds(secret) if path.is_relative_to(run.dir / "wandb")]
        assert secret not in f"{server.runs} {theirs.data.params}"
    assert not [notice for notice in run.notices if "not getting" in notice]
    assert not list((tmp_path / "home").iterdir())  # which is also the working directory


def offline_rows(run):
    return [list(wandb_files.history(path)) for path in sorted(run.dir.glob("wandb/offline-*/*.wandb"))]


@pytest.mark.parametrize("sync_between", [False, pytest.param(True, marks=pytest.mark.full)])
def test_offline_attempts_are_synced_as_one_run_with_every_step_once(tmp_path, server, monkeypatch, sync_between):
    monkeypatch.setenv("WANDB_MODE", "offline")
    run, log = Run(tmp_path / "run"), {"wandb": {"project": "p"}}
    trainer = run.attempt_until(1, log)
    trainer.save(wait=True)
    trainer.step(2)
    trainer.step(3)
    until(lambda: list(map(len, offline_rows(run))) == [4])
    (core,) = psutil.Process(uploaders(trainer)[0]._process.pid).children()
    core.kill()
    kill(trainer)
    (file,) = run.dir.glob("wandb/*/*.wandb")
    assert not server.runs
    if sync_between:
        python("wandb", "sync", run.dir / "wandb")
        assert server.steps(run.id) == [0, 1, 2, 3]
    while not sync_between and len(offline_rows(run)[0]) == 4:  # the kill has cut the file within step 3
        os.truncate(file, file.stat().st_size - 20)

    run.attempt_until(4, log).close(None)
    first, second = offline_rows(run)
    assert [row["_step"] for row in first + second] == [0, 1, 2, 3, 4]
    assert second[-1]["_timestamp"] == files.read_rows(run.dir / "metrics.jsonl")[4]["time/unix"]
    (path,) = run.dir.glob(f"wandb/*/files/{second[-1]['samples/train.path']}")
    table, sample = files.read_json(path), files.read_rows(run.dir / "samples/train-000004.jsonl")[0]
    assert table["data"][0][table["columns"].index("response")] == sample["response"]
    synced = python("wandb", "sync", run.dir / "wandb")
    assert dict(server.received) == {run.id: [0, 1, 2, 3, 4]}, synced.stderr
    rows = map(json.loads, server.lines[run.id][1:])
    assert [(row["_step"], row["train/reward"]) for row in rows] == run.series("train/reward")
    assert not run.holds(KEY) and not run.notices


@pytest.mark.full
def test_a_long_offline_run_is_read_whole_and_not_synced_after_an_upload(tmp_path, server):
    run = Run(tmp_path / "run")
    trainer = run.attempt_until(0, {"wandb": {"project": "p", "mode": "offline"}, "samples": 0})
    for step in range(1, 2000):  # of many sizes, so that the file's blocks end at every kind of place
        trainer.tracker.log(step, {"x" * (1 + step * 37 % 3000): step})
    trainer.close(None)
    assert [[row["_step"] for row in rows] for rows in offline_rows(run)] == [list(range(2000))]
    assert python("trainer.tracking.upload", run.dir).returncode == 0
    python("wandb", "sync", run.dir / "wandb")
    assert server.received[run.id] == list(range(2000))


def test_a_tracker_that_fails_is_named_once_and_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(uploading, "FIRST_PAUSE_SECONDS", 0.1)
    (tmp_path / "store").write_text("a file, where the folder should be")
    run = Run(tmp_path / "run")
    trainer = run.attempt_until(2, {"mlflow": {"experiment": "e"}})
    until(lambda: run.notices)
    (tmp_path / "store").unlink()
    trainer.step(3)
    stop(trainer)
    (notice,) = run.notices
    assert "MLflow is not getting the metrics" in notice and f"trainer.tracking.upload {run.dir}`" in notice
    client, (theirs,) = mlflow_runs(monkeypatch, tmp_path / "store")
    assert (mlflow_series(client, theirs, "train/reward"), theirs.info.status) == (run.series("train/reward"), "KILLED")


def test_trackers_that_never_answer_hold_up_neither_the_steps_nor_the_end(tmp_path, monkeypatch):
    monkeypatch.setitem(uploading.WAIT_SECONDS, "completed", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("WANDB_BASE_URL", f"http://{address}")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@{address}")
        run = Run(tmp_path / "run")
        trainer = run.attempt_until(1, BOTH)
        silent.settimeout(200)
        with silent.accept()[0]:
            processes = [logger._process for logger in uploaders(trainer)]
            assert run.attempt(trainer)
    assert [process.wait() for process in processes] == [-signal.SIGKILL] * 2
    assert len(run.notices) == 2 and all("did not answer in time" in notice for notice in run.notices)


def test_an_uploader_that_gets_the_preemptions_signal_is_replaced_in_silence(tmp_path, server):
    run = Run(tmp_path / "run")
    trainer = run.attempt_until(2, {"wandb": {"project": "p"}, "samples": 0})
    (logger,) = uploaders(trainer)
    until(lambda: logger._process)
    logger._process.terminate()
    stop(trainer)
    assert (server.received[run.id], server.runs[run.id]["preempting"], run.notices) == ([0, 1, 2], True, [])


@pytest.mark.full
def test_a_run_whose_trackers_were_down_is_uploaded_afterwards(tmp_path, server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", wandb_server.CLOSED.replace("//", f"//me:{PASSWORD}@"))
    run = Run(tmp_path / "run")
    trainer = run.attempt_until(1, BOTH | {"samples": 0})
    until(lambda: server.steps(run.id) == [0, 1])
    server.status = 401  # W&B's client then gives up, and its `finish` does not say so
    assert run.attempt(trainer)
    assert sorted(notice.partition(":")[0] for notice in run.notices) == ["log.mlflow", "log.wandb"]
    assert not run.holds(PASSWORD) and not run.holds(KEY)

    failed = python("trainer.tracking.upload", run.dir, "log.wandb.mode=disabled")
    assert failed.returncode == 1 and PASSWORD not in failed.stderr and "Traceback" not in failed.stderr
    server.status = 200
    for _ in range(2):
        assert python("trainer.tracking.upload", run.dir, f"log.mlflow.uri={tmp_path / 'store'}").returncode == 0
    assert server.received[run.id] == [0, 1, 2, 3, 4]
    client, (theirs,) = mlflow_runs(monkeypatch, tmp_path / "store")
    assert mlflow_series(client, theirs, "train/reward") == run.series("train/reward")


@pytest.mark.full
def test_without_an_address_mlflow_gets_a_database_in_the_run(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    run, log = Run(tmp_path / "run"), {"mlflow": {"experiment": "e"}}
    stop(run.attempt_until(2, log))
    run.attempt_until(4, log).close(None)
    client, (theirs,) = mlflow_runs(monkeypatch, f"sqlite:///{run.dir}/mlflow/mlflow.db")
    assert mlflow_series(client, theirs, "train/reward") == run.series("train/reward")
    assert list(run.dir.glob("mlflow/artifacts/*/artifacts/samples/eval-000000.json"))
    assert not run.notices and not list((tmp_path / "home").iterdir())


def test_any_names_reach_a_file_store_and_stay_apart(tmp_path, monkeypatch):
    from mlflow import MlflowClient
    from mlflow.entities import Metric

    from trainer.tracking.to_mlflow import Names

    known = ["eval/pass@4", "train/c++ (hard)/reward", "train/loss", "train/loss/kl", "train/数学/reward"]
    in_files = ["eval/pass_at_4", "train/c__ _hard_/reward", "train/loss", "train/loss.kl", "train/数学/reward"]
    assert list(map(Names(stored_as_files=True), known)) == in_files
    assert list(map(Names(stored_as_files=False), known))[3] == "train/loss/kl"

    rng, parts = random.Random(0), ["a", "b", "/", "/", ".", "..", "@", "_", "+", " ", "\n", "é"]
    ours = {"".join(rng.choices(parts, k=rng.randint(0, 5))) for _ in range(400)} | {"x" * 400, "数" * 400}
    names = Names(stored_as_files=True)
    points = [Metric(names(name), float(index), 0, 0) for index, name in enumerate(sorted(ours))]
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient(str(tmp_path / "store"))
    run = client.create_run(client.create_experiment("e")).info.run_id
    client.log_batch(run, metrics=points)
    assert sorted(client.get_run(run).data.metrics.values()) == list(range(len(ours)))
