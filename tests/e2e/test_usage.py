"""The account, the budget, snapshots and `clean`, with the real trainer."""

import json
import time
from pathlib import Path

import pytest

from tests.support import chaos, tiny
from tests.support.cluster import User, causes
from tests.support.harness import tensors_in
from tests.support.jobs import task

ONE_NODE = ("cluster=gb200", "cluster.device=cpu", "cluster.gpus_per_node=1", "gpus=1", "cluster.cpus_per_task=1")

pytestmark = pytest.mark.full


def sft(folder, model):
    data = tiny.make_data(folder / "rows.jsonl", [{"prompt": f"{n}?", "response": "so it is " * 20} for n in range(20)])
    return "algorithm.name=sft", f"model.path={model}", f"data.train={data}", f"data.eval={data}"


def test_the_measured_parts_add_up_to_saccts_total_after_a_preemption_and_a_kill(slurm, user, model):
    def steps(attempt, count):
        return run.said(attempt, "train/loss", count, seconds=600)

    def has_just_saved():
        step = run.metrics()[-1]["step"]
        return step > 40 and step % 40 < 10

    settings = ("cluster.partition=requeue-grace", "checkpoint.every_steps=0", "eval.every_steps=5")
    settings += ("train.steps=100000", "algorithm.prompts_per_step=40")
    # The save at the preemption may fall into the last second, which sacct cuts off. Snapshots are saved before it.
    settings += ("checkpoint.snapshot_every_steps=40",)
    run = user.submit(*ONE_NODE, *sft(user.folder, model), *settings)
    job = steps(1, 6)
    assert (status := run.status())["expected_end"]
    run.until(lambda: time.time() > status["attempts"][0]["start"] + 90)  # sacct counts in whole seconds
    run.until(has_just_saved)  # so the second attempt is killed before the next checkpoint, and loses all its steps
    slurm.preempt(job)
    steps(2, 3)
    assert chaos.signal_rank(run, 0)
    steps(3, 2)
    user("cancel", run.name)
    status = run.end("cancelled")
    print(user("status", run.name).stdout)

    charged = sum(map(int, slurm("sacct", "-nPDX", "-j", job, "-o", "ElapsedRaw").split()))
    seconds = {part: 3600 * hours for part, hours in status["account"].items()}
    print(charged, seconds)
    assert causes(status) == ["preempted", "crash", "cancelled"]
    assert sum(seconds.values()) - seconds["unattributed"] == pytest.approx(charged, rel=0.02)
    assert abs(seconds["unattributed"]) < 0.02 * charged and seconds["between_phases"] < 0.05 * charged
    assert status["attempts"][1]["steps_gained"] == 0
    assert seconds["lost"] > 0 and seconds["saving"] > 0 and seconds["not_recorded"] == 0
    # The metrics time the steps that the run has kept, with clocks of their own.
    timed = sum(row.get("time/train", 0) + row.get("time/read", 0) for row in run.metrics())
    assert seconds["training"] == pytest.approx(timed, rel=0.1)
    assert "lost work" in Path(user("report", run.name).stdout.strip()).read_text()


def test_generators_have_their_own_share_of_the_account(tmp_path, model):
    user = User(tmp_path)
    # A job's end is known to the second, so the steps must take much longer than that.
    run = user.submit(*task(user, model), "gpus=2", "rollout.gpus=1", "train.steps=200", "--wait")
    status = run.status()
    print(user("status", run.name).stdout)
    seconds = {part: 3600 * hours for part, hours in status["account"].items()}
    for part, phase in {"generation": "generate", "training": "train"}.items():
        timed = sum(
            row.get(f"time/{phase}", 0) + row.get("time/check", 0) * (phase == "train") for row in run.metrics()
        )
        assert seconds[part] == pytest.approx(timed, rel=0.1), part
    assert seconds["waiting"] > 0 and seconds["weight_sync"] > 0 and seconds["lost"] == 0
    assert abs(seconds["unattributed"]) < 0.02 * 3600 * status["gpu_hours"]


def test_an_adapter_is_exported_alone_from_a_run_a_snapshot_and_a_cleaned_checkpoint(tmp_path, model):
    user = User(tmp_path)
    settings = ("lora.rank=2", "checkpoint.export_merged=false", "checkpoint.snapshot_every_steps=2", "train.steps=3")
    run = user.submit(*sft(tmp_path, model), *settings, "train.lr=0.01", "--wait")
    assert not (run.folder / "hf").exists()
    user("clean", run.name)
    assert sorted(path.name for path in run.folder.glob("*/step-*")) == ["step-000002", "step-000003"]
    assert not list(run.folder.glob("checkpoints/*"))

    early, last = (Path(user("export", f"{run.name}@{step}", "--adapter-only").stdout.strip()) for step in (2, 3))
    assert last == run.folder / "exports/step-000003-adapter" and not (last / "model.safetensors").exists()
    assert json.loads((last / "adapter_config.json").read_text())["r"] == 2
    trained = tensors_in(run.folder / "adapter")
    for folder in (early, last):
        exported = tensors_in(folder)
        assert exported.keys() == trained.keys()
        assert all(exported[name].equal(trained[name]) for name in trained) == (folder == last)


@pytest.mark.idle
def test_the_trainer_saves_before_its_budget_is_used_up(tmp_path, model):
    user = User(tmp_path)
    settings = ("train.steps=100000", "checkpoint.every_steps=0", f"max_gpu_hours={120 / 3600}")
    run = user.submit(*sft(tmp_path, model), *settings, "--wait", code=1)
    status = run.status()
    assert causes(status) == ["budget"] and not status["attempts"][0]["notices"]
    assert status["attempts"][0]["steps_gained"] == status["step"] > 0 and 60 < 3600 * status["gpu_hours"] <= 120
