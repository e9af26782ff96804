"""What is checked when a run is submitted behind another, and chains without Slurm."""

import json
import subprocess

import pytest

from launcher.config import settings
from launcher.runs import Run
from tests.support.cluster import until
from tests.support.jobs import write_stub_recipe
from tests.support.stopped import Stopped
from trainer.records import catalog, followers


@pytest.fixture
def sft(user):
    """A training run on this machine, which completes when the file `go` appears. Returns the recipe."""
    recipe = write_stub_recipe(user.folder, "until [[ -e go ]]; do sleep 0.2; done")
    user("submit", recipe, "name=sft", "train.steps=25", "checkpoint.every_steps=10")
    yield recipe
    for run in sorted(user.folder.glob("runs/[!.]*"), reverse=True):
        user("cancel", run)


def status(user, name):
    return json.loads(user("status", name, "--json").stdout)


def test_mistakes_about_a_future_model_are_caught_before_the_queue(user, sft):
    user("submit", sft, "name=other")
    user("submit", "name=command", "--", "true")
    for arguments, says in {
        "after=stf": "after=stf: is not a run's name, directory or job id; did you mean sft?",
        "model.path=stf@last": "did you mean sft?",
        "model.path=sft@latest": "write @last, @best or a step",
        "model.path=sft@best": "has no checkpoint.keep_best",
        "model.path=sft@15": "saves every 10 steps, and at its last step, 25",
        "model.path=sft@30": "at its last step, 25",
        "model.path=command@last": "trains no model",
        "model.path=sft@last train.tp=3 gpus=3": "does not divide the 4 key-value heads",
        "model.path=sft@last rollout.max_new_tokens=5000": "the model has only 4096 positions",
        "model.path=sft@last after=other": "can wait for only one",
        "after=sft cluster=h100": "sft runs outside the queue",
        "from=sft@last train.steps=20": "the fork starts after step 25",
        "from=sft after=sft train.steps=30 lora.rank=4": "lora.rank=4: the checkpoint holds what was trained with 0",
    }.items():
        assert says in user("submit", sft, "name=rl", *arguments.split(), code=2).stderr, arguments
        assert not (user.folder / "runs/rl").exists()


def test_runs_wait_for_future_models_and_nothing_inherits_the_wait(user, sft):
    user("submit", sft, "name=rl", "model.path=sft@10", "data.eval=stub.jsonl")
    user("eval", "rl@last", "name=score")
    rl, score = (settings.load(user.folder / f"runs/{name}/config.yaml") for name in ("rl", "score"))
    assert rl.model.path == score.model.path == str(user.folder / "runs/sft/exports/step-000010")
    assert score.fork == f"{user.folder}/runs/rl@{rl.train.steps}"
    assert [status(user, name)["reason"] for name in ("rl", "score")] == ["waits for sft", "waits for rl"]
    assert "\nafter:" not in (user.folder / "runs/rl/config.yaml").read_text()
    assert "fits" in json.loads(user("plan", "--json", sft, "model.path=rl@last").stdout)

    checkpoints = user.folder / "runs/sft/checkpoints"
    for step in (5, 10, 20, 25):
        (checkpoints / catalog.name_of(step, 0)).mkdir(parents=True)
    catalog.prune(checkpoints, settings.load(user.folder / "runs/sft/config.yaml"))
    assert [catalog.position_of(path)[0] for path in catalog.listed(checkpoints)] == [25, 20, 10]

    (user.folder / "go").touch()
    until(lambda: status(user, "score")["state"] == "completed")
    ends = [status(user, name)["attempts"][0] for name in ("sft", "rl", "score")]
    assert ends[0]["end"] <= ends[1]["start"] and ends[1]["end"] <= ends[2]["start"]


def test_a_cancelled_run_takes_those_behind_it_along(user, sft):
    user("submit", "name=second", "after=sft", "--", "true")
    user("submit", "name=third", "after=second", "--", "true")
    until(lambda: status(user, "sft")["attempts"])
    user("cancel", "sft")
    until(lambda: status(user, "third")["state"] == "cancelled")
    reasons = [status(user, name)["reason"] for name in ("second", "third")]
    assert reasons == ["never started, because sft was cancelled", "never started, because second never started"]


def test_a_fork_does_not_inherit_a_dependency_on_a_job(user, capsys):
    stored = settings.dump(user.settings("recipe=r.yaml", "cluster=h100", "cluster.sbatch.dependency=afterok:7"))
    assert settings.compose({}, start=user.write("old/config.yaml", stored)).cluster.sbatch == {}
    assert "dependency=afterok:7 is not used" in capsys.readouterr().err


def test_a_run_is_not_started_on_a_step_that_is_no_longer_the_last(user, sft):
    user("submit", sft, "name=rl", "model.path=sft@last")
    user("cancel", "sft")
    until(lambda: status(user, "rl")["state"] == "cancelled")
    user("resume", "sft", "train.steps=50")
    assert "when that was step 25, and now it is step 50" in user("resume", "rl", code=2).stderr


def in_queue(user, run):
    """Make the stand-in for squeue show a run's latest job as pending, and no other."""
    job = Run(run.folder).submissions()[-1].job_id
    user.on_path("squeue", f"printf '{job}\\tPENDING\\ta\\t{run.folder}\\tResources\\tx\\tN/A\\n'")
    return run


BEHIND = ("submit", "recipe=r.yaml", "cluster=h100", "name=b")


def test_a_run_whose_trainer_or_template_is_too_old_for_a_chain_is_refused(user):
    ahead = in_queue(user, Stopped(user, "checkpoint.every_steps=2", "gates=train/reward@last>0"))
    (ahead.folder / "code/1/trainer/records/followers.py").unlink()
    assert "would not keep that step" in user(*BEHIND, "model.path=a@2", code=2).stderr
    script = ahead.folder / "job.sbatch"
    script.write_text(script.read_text().replace('-I "$RL_JUDGE_GATES"', ""))
    assert "is from an earlier release" in user(*BEHIND, "after=a", code=2).stderr


def test_a_dry_run_does_not_promise_a_start_before_the_run_ahead_has_completed(user):
    in_queue(user, Stopped(user))
    user.on_path("sbatch", "echo sbatch: Job 9 to start at 0 using 8 processors on nodes n1 in partition batch >&2")
    assert "to start after a has completed, in partition batch" in user(*BEHIND, "after=a", "--dry-run").stderr


def test_a_completed_run_keeps_a_step_for_another_when_it_trains_on(user):
    ahead = Stopped(user).save(2).save(6).complete()
    user(*BEHIND, "model.path=a@2")
    assert followers.needed_steps(ahead.folder) == {2}


def test_gates_that_a_resume_adds_are_judged_for_the_runs_behind_it(user):
    ahead = in_queue(user, Stopped(user))
    user(*BEHIND, "after=a")
    user.on_path("squeue", "exit 0")
    assert not (ahead.folder / "followers/gates.zip").exists()
    user("resume", "a", "gates=train/reward@last>0")
    assert (ahead.folder / "followers/gates.zip").exists()


def test_a_resumed_fork_that_never_started_is_checked_and_still_needs_its_source(user, monkeypatch):
    ahead = in_queue(user, Stopped(user, "cluster.container.image=image"))
    monkeypatch.chdir(user.write("elsewhere/notes", "").parent)  # a container mounts the working directory anyway
    user("submit", "from=a@last", "name=b", "train.steps=9", "runs_dir=.")
    needs = Run(user.folder / "elsewhere/b").record()["needs"]
    assert "the checkpoint holds what was trained with 0" in user("resume", "b", "lora.rank=4", code=2).stderr
    assert f"{ahead.folder}:{ahead.folder}" in user("resume", "b", "--dry-run").stdout
    user("resume", "b")
    assert needs[0] in Run(user.folder / "elsewhere/b").record()["needs"]


@pytest.mark.parametrize(("verdict", "refused"), [("", None), ("missed its gate", "missed"), (None, "not be judged")])
def test_a_run_that_was_killed_just_after_it_completed_settles_those_behind_it(user, verdict, refused):
    user("submit", "name=a", "--wait", "--", "true")
    ahead, note = user.folder / "runs/a", user.write("runs/b/waiting", f"run={user.folder}/runs/a\n")
    followers.register(ahead, note.parent, [])
    (ahead / "followers/gates.zip").touch()
    if verdict is not None:
        (ahead / "attempts/0001/gates").write_text(verdict)
    subprocess.run(["bash", ahead / "job.sbatch"], check=True, timeout=60)
    assert refused in note.read_text().partition("refused=")[2] if refused else not note.exists()


def test_a_mistake_in_a_queued_export_is_named_as_it_was_given(user):
    Stopped(user).save(2)
    assert user("export", "a@3", "time=5", code=2).stderr.startswith("error: a@3: a has no checkpoint of step 3")
