"""Whole jobs with services: under Slurm, with vLLM as the judge, in a container, and in `preview`."""

import os
import signal
import subprocess
import sys

import pytest
import yaml

from launcher.config import paths
from tests.support import apptainer, chaos, services, tiny
from tests.support.cluster import User, causes, until
from trainer.models import characters

pytestmark = pytest.mark.full

# It waits at the test's gate as chaos.REWARD does, and has the service compute the score.
REWARD = services.ASK + chaos.REWARD.replace(
    "sum(map(str.isdigit, solution_str)) / max(len(solution_str), 1)", "ask(solution_str)"
)


def write_recipe(user, **settings):
    judge = services.judge(user.folder, **settings)
    del judge["folder"]
    (user.folder / "judged.py").write_text(REWARD)
    (user.folder / "judged.yaml").write_text(yaml.safe_dump({"services": {"judge": judge}}))
    return "recipe=judged.yaml", "reward=judged.py:compute_score"


def test_a_run_that_loses_its_service_and_is_preempted_equals_an_unbroken_one(slurm, user, model):
    short = ("train.steps=5", "train.warmup_steps=2")
    victim = chaos.Victim(user, slurm, model, *write_recipe(user, shared=True, dies_at=20, deaths=1), *short)
    run = victim.run
    (user.folder / "judge.py").write_text("raise SystemExit('edited while the job waited')")
    slurm("scontrol", "release", run.job_id)
    victim.preempt()
    victim.held()
    assert chaos.signal_rank(run, 0)
    victim.move_on(steps=5)
    status = run.end()
    assert causes(status) == ["preempted", "crash", "completed"] and not services.processes(user.folder)
    assert any("exited with status 3, and is restarted" in text for text in status["attempts"][0]["notices"])
    log = user("logs", run.name, "--service", "judge").stdout
    assert log.count(": serving from") == 4 and "the judge is out of order" in log
    assert user("logs", run.name, "--service", "judge", "--attempt", 1, "--tail", 1).stdout.count("\n") == 1
    assert "did you mean judge?" in user("logs", run.name, "--service", "jugde", code=2).stderr
    chaos.assert_same(run, user.submit(*chaos.settings(user.folder, model, 5), *short, "--wait"))


def test_a_job_whose_service_never_starts_ends_with_its_last_lines_and_counts_its_gpus(slurm, user, model):
    arguments = [*chaos.settings(user.folder, model, 2), *write_recipe(user, gpus=1, max_restarts=1)]
    (user.folder / "judge.py").write_text("raise SystemExit('no rubric was found')")
    run = user.submit(*arguments, "cluster.gpus_per_node=2", "max_gpu_hours=2")
    status = run.end("failed")
    assert causes(status) == ["service_failed"] and "no rubric was found" in user("status", run.name).stdout
    (attempt,) = status["attempts"]
    assert (attempt["gpus"], attempt["service_gpus"]) == (2, 2)
    assert status["account"]["services"] == pytest.approx(status["gpu_hours"] / 2)
    limits = dict(line.split("=") for line in (run.folder / "attempts/0001/limits").read_text().split())
    assert abs(int(limits["end_time"]) - attempt["start"] - 1800) < 30


def test_vllm_serves_the_shipped_judge(tmp_path, model):
    user, recipe = User(tmp_path), yaml.safe_load((paths.shipped("recipes") / "qwen2.5-7b-judge.yaml").read_text())
    judge = tiny.make_model(tmp_path / "judge", max_position_embeddings=4096, vocab_size=len(characters.VOCABULARY))
    characters.write(judge)  # it must be able to write JSON
    changed = {"Qwen/Qwen3-32B": str(judge), "--max-model-len=16384": "--max-model-len=4096"}
    command = [changed.get(word, word) for word in recipe["services"]["judge"]["command"] if "parallel" not in word]
    run = user.submit(
        *(
            "recipe=qwen2.5-7b-judge",
            f"services.judge.command={command}",
            f"services.judge.env.DEATHS={tmp_path}/deaths",
        ),
        *("gpus=1", "cluster.device=cpu", f"model.path={model}", f"data.train={tiny.make_data(tmp_path / 'd.jsonl')}"),
        *("algorithm.prompts_per_step=2", "algorithm.samples_per_prompt=2", "rollout.max_new_tokens=4"),
        *("train.steps=2", "gates=[]"),
    )
    run.said(1, "is ready on port", seconds=900)
    started = [below for each in services.processes(tmp_path) for below in (each, *each.children())]
    run.end()
    assert len(started) > 1 and not any(each.is_running() for each in started)
    assert [row["train/reward_faults"] for row in run.metrics()] == [0, 0]
    assert user("logs", run.name, "--service", "judge").stdout.count('/v1/chat/completions HTTP/1.1" 200') == 4


def preview(user, model, *arguments, code=0):
    data = tiny.make_data(user.folder / "rows.jsonl")
    return user(
        "preview",
        f"model.path={model}",
        f"data.train={data}",
        "--rows=1",
        "--answer=12ab",
        "rollout.max_new_tokens=4",
        *arguments,
        code=code,
    )


def test_preview_starts_the_services_that_need_no_gpu(tmp_path, model):
    user = User(tmp_path)
    arguments = (*write_recipe(user), f"reward={tiny.make_reward(tmp_path / 'plain.py', services.REWARD)}")
    assert "--- reward: 0.5" in preview(user, model, *arguments).stdout and not services.processes(tmp_path)
    shown = preview(user, model, *arguments, "services.judge.gpus=1")
    assert "--- row 1" in shown.stdout and "--- reward" not in shown.stdout and "does not start it" in shown.stderr


def test_under_torchrun_no_service_outlives_a_rank_that_is_killed(tmp_path, model):
    settings = {"model": {"path": str(model)}, "data": {"train": str(tiny.make_data(tmp_path / "rows.jsonl"))}}
    settings |= {"rollout": {"max_new_tokens": 4}, "services": {"judge": services.judge(tmp_path)}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    command = [sys.executable, "-m", "tests.support.loopback_torchrun", "-m", "trainer"]
    with subprocess.Popen([*command, tmp_path / "config.yaml"], stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            assert any("is ready on port" in line for line in torchrun.stdout)
            server = next(each for each in services.processes(tmp_path) if "judge.py" in each.cmdline())
            assert not {"RANK", "MASTER_PORT", "TORCHELASTIC_RUN_ID"} & server.environ().keys()
            os.kill(server.parent().ppid(), signal.SIGKILL)
            until(lambda: not services.processes(tmp_path))
        finally:
            torchrun.terminate()


@pytest.mark.skipif(not apptainer.environment(), reason="needs Apptainer: make apptainer")
def test_a_service_runs_in_its_container(tmp_path, model):
    user = User(tmp_path)
    user.env |= apptainer.environment()
    (tmp_path / "image").mkdir()
    (tmp_path / "serve.sh").write_text('echo "$(cat /payload) $FROM_PROFILE $1 $PORT $PWD"')
    service = {"command": ["bash", "serve.sh", "{port}"], "container": str(apptainer.build_image(tmp_path / "image"))}
    (tmp_path / "r.yaml").write_text(
        yaml.safe_dump({"services": {"box": service | {"env": {"FROM_PROFILE": "$ours"}}}})
    )
    error = preview(user, model, "recipe=r.yaml", code=2).stderr
    *words, argument, port, folder = error.split()[-11:]
    assert " ".join(words) == f"{apptainer.PAYLOAD.strip()} $ours" and argument == port and folder == str(tmp_path)
    assert "must stay in the foreground" in error
