"""What the uploader reads from a run, and its command line. The tests with the real clients are in tests/engines."""

import json
import shutil
import subprocess
import sys

import pytest

from trainer.config import Config
from trainer.core import schema, secrets, yamlio
from trainer.records import samples
from trainer.tracking import upload
from trainer.tracking.destination import TABLE_COLUMNS, Description

SETTINGS = {"model": {"path": "org/model"}, "data": {"train": "rows"}, "train": {"steps": 70}}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    (folder := tmp_path / "run").mkdir()
    (folder / "config.yaml").write_text(yamlio.dump(SETTINGS))
    (folder / "metrics.jsonl").touch()
    return Description.of(schema.validate(Config, SETTINGS), folder, 2)


def test_a_run_keeps_its_id_and_a_new_run_of_the_same_name_gets_another(run, tmp_path):
    first = run.tracker_id()
    assert run.tracker_id() == first
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "run").mkdir()
    assert run.tracker_id() != first
    (tmp_path / "run/tracker-id").write_text("")
    assert run.tracker_id() == run.tracker_id() != ""


def test_a_step_is_read_once_its_line_is_complete(run, tmp_path):
    history = upload.History(run)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        print(
            '{"step": 1, "a": 0.5, "b": null, "time/unix": 7}\ndamaged\n{"step": 2, "a"', end="", file=file, flush=True
        )
        assert [(step.number, step.time, step.metrics) for step in history.new_steps()] == [(1, 7, {"a": 0.5})]
        assert history.new_steps() == []
        print(": 2}", file=file, flush=True)
        assert [(step.number, step.metrics) for step in history.new_steps()] == [(2, {"a": 2})]


@pytest.mark.parametrize("part", [None, (0, 0)])
def test_samples_are_shown_for_some_steps_with_one_type_in_each_column(run, tmp_path, part):
    (tmp_path / "run/samples").mkdir()
    records = [{"ground_truth": truth, "reward": reward} for truth, reward in [(3, 1.0), ("x", None)] * 20]
    for step in range(1, 71):
        (samples.path(tmp_path / "run", "train", step, part)).write_text("".join(map(_line, records)))
    rows = [{"step": step} | ({"eval/reward": 1} if step == 20 else {}) for step in range(1, 71)]
    (tmp_path / "run/metrics.jsonl").write_text("".join(map(_line, rows)))
    shown = {step.number: tables for step in upload.History(run).new_steps() if (tables := step.tables())}
    assert list(shown) == [1, 20, 50, 70]
    columns = dict(zip(TABLE_COLUMNS, zip(*shown[1]["train"], strict=True), strict=True))
    assert (columns["ground_truth"], columns["reward"]) == (("3", "x") * 8, (1.0, None) * 8)


def _line(row):
    return json.dumps(row) + "\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "usage:"),
        (["nowhere"], "nowhere: has no config.yaml"),
        (["run"], "the run has no tracker; add log.wandb.project=NAME"),
        (["run", "train.lr=1"], "train.lr=1: is not a tracker's setting"),
        (["run", "log.wandb.projekt=p"], "did you mean log.wandb.project?"),
        (["run", "log.mlflow.experiment=e"], "log.mlflow.uri: is not set"),
    ],
)
def test_a_mistake_in_the_upload_command_is_named(run, tmp_path, monkeypatch, capsys, arguments, said):
    monkeypatch.chdir(tmp_path)
    assert upload.main(arguments) == 2
    assert said in capsys.readouterr().err


def test_a_node_without_the_client_is_told_which_extra_it_needs(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.delitem(sys.modules, "trainer.tracking.to_wandb", raising=False)
    assert upload.main([run.folder, "log.wandb.project=p"]) == 1
    assert "lacks `wandb`; install slurm-rl's `wandb` extra" in capsys.readouterr().err


def test_the_uploader_needs_none_of_the_engines():
    code = "import sys, trainer.tracking.upload; print(*{'torch', 'numpy', 'tensorboardX'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
