"""`clean`, and a run's size in `status`."""

import fcntl
import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from launcher.runs import Run
from tests.support.stopped import Stopped
from trainer.core import files
from trainer.records import catalog, snapshots

FILE = "rank-00000.safetensors"
EVALUATED = ("data.eval=data.jsonl", "checkpoint.keep_best=1")


class Saved(Stopped):
    """A stopped run whose checkpoints have tensors."""

    def save(self, step, stage=0, reward=None):
        super().save(step + 100, **({} if reward is None else {"eval/reward": reward}))
        draft = self.folder / "checkpoints" / catalog.name_of(step + 100, 0)
        kinds = ("exp_avg", "weight", "exp_avg_sq")
        tensors = {f"{kind}/{n}@0": np.full(4096, step + n + len(kind), "float32") for kind in kinds for n in (0, 1)}
        save_file(tensors, draft / FILE)
        index = {FILE: {"crc32": catalog.checksum(draft / FILE), "tensors": {key: [4096] for key in tensors}}}
        manifest = catalog.read_manifest(draft)
        manifest["state"]["step"] = step
        catalog.commit(draft, draft.with_name(catalog.name_of(step, stage)), manifest, index)
        files.write_note(self.folder / "attempts/0001/saved", {"step": step})
        return self

    def holds(self):
        found = (path for name in ("checkpoints", "snapshots", "fork") for path in self.folder.glob(f"{name}/*"))
        return sorted(f"{path.parent.name} {path.name.removeprefix('step-00000')}" for path in found)


@pytest.fixture
def run(user):
    return Saved(user, *EVALUATED).save(1, reward=0.1).save(2, reward=0.9).save(3, reward=0.2).save(4, reward=0.3)


def queued(user, name, *arguments, needs=None):
    """Submit a run that stays in the queue."""
    job = json.loads(user("submit", "--json", f"name={name}", *arguments).stdout)
    other = Run(user.folder / "runs" / name)
    if needs is not None:
        other.write_record(other.record() | {"needs": needs})
    user.on_path("squeue", f"printf '{job['job_id']}\\tPENDING\\t{name}\\t{other.folder}\\tDependency\\tx\\tN/A\\n'")
    return other


def size(user):
    return json.loads(user("status", "a", "--json").stdout)["disk"]


def test_a_completed_run_keeps_its_model_and_the_weights_of_its_newest_and_best_steps(user, run):
    run.complete()
    user.write("runs/a/checkpoints/.step-000005.draft/half", "x")
    held, before = run.holds(), size(user)
    announced = user("clean", "a", "--dry-run").stdout
    assert run.holds() == held and "cannot be resumed" in announced
    freed = dict(re.findall(r"(\w+) +checkpoints/step-00000[34] +(\d+)\.\d KiB", announced))
    assert int(freed["remove"]) - int(freed["reduce"]) == 32  # the weights, which stay
    assert user("clean", "a").stdout.startswith(announced)

    assert run.holds() == ["snapshots 2", "snapshots 4"] and (run.folder / "hf/model.safetensors").exists()
    weights = load_file(run.folder / "snapshots/step-000002" / FILE)
    assert {key: set(values) for key, values in weights.items()} == {"weight/0@0": {8}, "weight/1@0": {9}}
    after = size(user)
    assert before["checkpoints"] > 4 * 6 * 16384 and after["checkpoints"] == 0 and after["models"] == len("trained")
    assert 4 * 16384 < after["snapshots"] < 5 * 16384 and "KiB, models 7 bytes)" in user("status", "a").stdout
    assert "nothing to free" in user("clean", "a").stdout

    user("eval", "a@best", "name=e")
    assert [path.name for path in user.folder.glob("runs/e/fork/*")] == ["step-000002"]
    assert "step 4 is a weights-only snapshot" in user("submit", "from=a", code=2).stderr
    assert "holds no checkpoint" in user("resume", "a", "train.steps=9", code=2).stderr
    user.on_path("sacct", "exit 0")
    user("clean", "a", "--snapshots")
    assert run.holds() == []


def test_a_best_step_that_has_a_snapshot_too_counts_once(user):
    run = Saved(user, "data.eval=data.jsonl", "checkpoint.keep_best=2")
    run.save(1, reward=0.9).save(2, reward=0.8).save(3, reward=0.1).save(4, reward=0.2).complete()
    snapshots.write(run.folder / "checkpoints/step-000001", run.folder / "snapshots/step-000001")
    user("clean", "a")
    assert run.holds() == ["snapshots 1", "snapshots 2", "snapshots 4"]


def test_an_unfinished_run_can_still_be_resumed_unless_it_is_abandoned(user, run):
    run.save(4, stage=2)
    assert "cannot be resumed" not in user("clean", "a").stdout
    assert run.holds() == ["checkpoints 4+2", "snapshots 2", "snapshots 4"]
    user("resume", "a", "--dry-run")
    assert "cannot be resumed" in user("clean", "a", "--abandon").stdout
    assert run.holds() == ["snapshots 2", "snapshots 4"]


@pytest.mark.parametrize("completed", [False, True])
def test_nothing_is_removed_if_what_would_remain_is_damaged(user, run, completed):
    if completed:
        run.complete()
    with (run.folder / "checkpoints/step-000004" / FILE).open("r+b") as stream:
        stream.seek(-1, os.SEEK_END)
        stream.write(b"?")
    held = run.holds()
    assert "step-000004: is damaged" in user("clean", "a", code=2).stderr and run.holds() == held


@pytest.mark.parametrize(("point", "spared"), [("best", [2]), ("1", [1]), ("last", []), (None, [])])
def test_what_a_chained_run_waits_for_is_spared(user, run, point, spared):
    run.complete()
    queued(user, "next", "recipe=r.yaml", "cluster=h100", needs=[{"run": str(run.folder), "point": point}])
    printed = user("clean", "a", "--snapshots").stdout
    assert run.holds() == [f"checkpoints {step}" for step in spared] and ("next needs it" in printed) == bool(spared)
    user.on_path("squeue", "exit 0")
    user("clean", "a", "--snapshots")
    assert run.holds() == [] and (run.folder / "hf").exists()


def test_an_old_checkpoint_that_was_spared_is_later_removed_and_not_taken_for_the_newest(user, run):
    run.complete()
    queued(user, "next", "recipe=r.yaml", "cluster=h100", needs=[{"run": str(run.folder), "point": "1"}])
    user("clean", "a")
    assert run.holds() == ["checkpoints 1", "snapshots 2", "snapshots 4"]
    user.on_path("squeue", "exit 0")
    assert "the newest step" not in user("clean", "a").stdout and run.holds() == ["snapshots 2", "snapshots 4"]


def test_a_waiting_fork_and_a_model_path_inside_the_run_are_spared(user, run):
    run.complete()
    inside = run.folder / "checkpoints/step-000001/model"
    (user.folder / "model").rename(inside)
    (user.folder / "model").symlink_to(inside)
    queued(user, "fork", "from=a@3")
    user("clean", "a", "--snapshots")
    assert run.holds() == ["checkpoints 1", "checkpoints 3"]
    assert "is pending" in user("clean", "fork", "--abandon", code=2).stderr

    user.on_path("squeue", "exit 0")
    assert "nothing to free" in user("clean", "fork", "--abandon", "--snapshots").stdout
    assert "another run has links to its files" in user("clean", "a").stdout and run.holds() == ["checkpoints 3"]


def test_it_refuses_while_it_cannot_know_what_is_needed(user, run):
    held = run.holds()
    with (run.folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "a trainer is still writing it" in user("clean", "a", code=2).stderr
    queued(user, "next", "cluster=h100", "--", "true", needs=[{"run": 1}])
    assert "so what next needs of a is unknown" in user("clean", "a", code=2).stderr
    assert "runs a command" in user("clean", "next", code=2).stderr and run.holds() == held


def test_a_terminal_is_asked_first(user, run):
    held = run.holds()
    for answer, code in ((b"n\n", 1), (b"y\n", 0)):
        assert run.holds() == held
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        done = subprocess.run([sys.executable, "-m", "launcher", "clean", "a"], stdin=terminal, capture_output=True)
        os.close(keyboard)
        os.close(terminal)
        assert done.returncode == code, done.stderr
    assert run.holds() == ["checkpoints 4", "snapshots 2"]


def test_hard_links_count_once_in_the_size(user, run):
    before = size(user)["total"]
    os.link(run.folder / "checkpoints/step-000001" / FILE, run.folder / "again")
    user.write("runs/a/samples/more", "x" * 1000)
    assert size(user)["total"] == before + 1000


def test_options_for_adapters_need_lora(user, run):
    assert "--adapter-only: a has lora.rank=0" in user("export", "a", "--adapter-only", code=2).stderr
    refused = user("resume", "a", "checkpoint.export_merged=false", code=2).stderr
    assert "has no effect unless lora.rank is above 0" in refused
