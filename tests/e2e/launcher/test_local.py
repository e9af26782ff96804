"""Runs on this machine, with commands in place of the trainer."""

import json
import os

import psutil

from tests.support.cluster import causes, until
from tests.support.stopped import Stopped

ODD = "a 'b' \"c\" $(touch made) `touch made` \\ {{ f }} %j\n#g"


def test_several_ranks_run_and_text_stays_text(user):
    work = 'printf %s "$1" >"out-$RANK-of-$WORLD_SIZE"; printf "\\033[2Jhello\\n"'
    result = user("submit", "gpus=2", "name=it's $x", "--follow", "--", "bash", "-c", work, "-", ODD)
    assert "2 CPU ranks" in result.stdout and "1: \\x1b[2Jhello" in result.stdout
    assert [path.read_text() for path in user.folder.glob("out-[01]-of-2")] == [ODD] * 2
    assert not (user.folder / "made").exists()


def test_gpus_are_used_where_there_are_some(user, monkeypatch):
    user.on_path("nvidia-smi", "echo 'GPU 0: A'; echo 'GPU 1: B'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "this machine has 1 GPU(s)" in user.refused("gpus=2", "--", "true")
    result = user("submit", "name=x", "--follow", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert "1 GPU rank" in result.stdout and "0: 1" in result.stdout
    assert "device: cuda" in (user.folder / "runs/x/config.yaml").read_text()


def test_the_first_failure_ends_the_other_ranks_and_is_the_one_shown(user):
    work = "if ((RANK == 1)); then echo it broke; exit 3; fi; sleep 1000"
    run = user.submit("gpus=2", "--wait", "--", "bash", "-c", work, code=1)
    failure = run.status()["failure"]
    assert (failure["rank"], failure["error"]) == (1, "Exited with exit code 3: it broke")


def test_cancel_ends_every_process_and_resume_starts_again(user):
    run = user.submit("gpus=2", "--", "bash", "-c", "((RL_ATTEMPT == 2)) || { sleep 1000 & echo pid $!; wait; }")
    run.said(1, "pid", 2)
    assert run.status()["state"] == "running"
    assert "exists; `resume` it" in user("submit", f"name={run.name}", "--", "true", code=2).stderr
    user("cancel", run.job_id)
    assert run.status()["state"] == "cancelled"
    pids = [int(line.split()[-1]) for line in run.log(1).splitlines() if "pid" in line]
    until(lambda: not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids))
    user("resume", run.name, "gpus=1", "--wait")
    assert causes(run.status()) == ["cancelled", "completed"]
    assert "is complete" in user("resume", run.name, code=2).stderr


def test_a_failed_run_shows_its_cause_first(user):
    said = user("submit", "name=x", "--wait", "--", "false", code=1).stderr
    assert "x: failed: crash in rank 0" in said


def test_a_fork_of_a_complete_run_without_checkpoints_is_not_told_to_wait(user):
    user("submit", "name=x", "--wait", "--", "true")
    assert "x runs a command, and so has no checkpoint" in user("submit", "from=x", code=2).stderr
    Stopped(user).complete()
    said = user("submit", "from=a", code=2).stderr
    assert "has completed without keeping one" in said and "wait" not in said and "that step" not in said


def test_a_time_limit_is_honoured(user):
    assert causes(user.submit("time=0:02", "--wait", "--", "sleep", "1000", code=1).status()) == ["time_limit"]


def test_a_run_whose_script_was_killed_is_failed(user):
    run = user.submit("--", "sleep", "3")
    run.said(1, "attempt 1")
    os.kill(int(run.job_id.removeprefix("local-")), 9)
    assert causes(run.end("failed")) == ["lost"]


def test_runs_are_found_from_any_folder_and_never_confused(user, monkeypatch, tmp_path_factory):
    first = user.submit("name=same", "runs_dir=a", "--wait", "--", "true")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert json.loads(user("status", "same", "--json").stdout)["run_dir"] == str(first.folder)
    assert "did you mean same?" in user("status", "sme", code=2).stderr
    second = user.submit("name=same", f"runs_dir={user.folder}/b", "--wait", "--", "true")
    assert "give its directory" in user("cancel", "same", code=2).stderr
    (second.folder / "run.json").write_text('{"version": 99}')
    listing = user("status")
    assert listing.stdout.count("same") == 1 and "from a later slurm-rl" in listing.stderr


def test_the_snapshot_holds_the_reward_and_what_it_imports(user):
    user.write("rewards/mine.py", "import json, helper\ndef compute_score(**arguments): return 1")
    user.write("rewards/helper.py", "from package.inner import x")
    user.write("rewards/package/inner.py", "x = 1")
    user.write("rewards/unrelated.py", "")
    run = user.submit("recipe=r.yaml", "reward=rewards/mine.py", "cluster.python=false", "--wait", code=1)
    code = run.folder / "code/1"
    assert sorted(str(path.relative_to(code / "reward")) for path in code.glob("reward/**/*.py")) == [
        "helper.py",
        "mine.py",
        "package/inner.py",
    ]
    assert (code / "trainer/loop.py").exists() and (code / "trainer/config/engine_keys.json").exists()


def test_a_resume_that_is_refused_changes_nothing(user):
    run = user.submit("recipe=r.yaml", "cluster.python=false", "--wait", code=1)
    before = {name: (run.folder / name).read_text() for name in ("config.yaml", "job.sbatch", "run.json", "jobs")}
    assert "sbatch refused" in user("resume", run.name, "cluster=h100", code=2).stderr
    assert "keeps its own" in user("resume", run.name, "name=other", code=2).stderr
    assert {name: (run.folder / name).read_text() for name in before} == before


def test_the_cache_folder_may_name_a_variable_of_the_node(user):
    settings = ("cluster.cache_dir=${NODE_DISK}/a b", "--follow", "--", "printenv", "TRITON_CACHE_DIR")
    printed = user("submit", f"cluster.setup=export NODE_DISK={user.folder}", *settings).stdout
    assert f"0: {user.folder}/a b/slurm-rl-" in printed
    assert "user_error in rank 0" in (failed := user("submit", *settings, code=1).stderr) and "NODE_DISK" in failed


def test_a_command_runs_in_the_folder_that_is_given(user):
    user.write("inner/job.yaml", "workdir: .")
    for given in ("workdir=inner", "recipe=inner/job.yaml"):
        assert f"0: {user.folder}/inner\n" in user("submit", given, "--follow", "--", "pwd").stdout


def test_modules_and_a_wrapper_may_be_one_line(user):
    user.on_path("module", 'printf "<%s>" "$@"; echo')
    given = ("cluster.modules=cuda/13 gcc", "cluster.wrapper=env 'A=b c'")
    printed = user("submit", *given, "--follow", "--", "printenv", "A").stdout
    assert "<load><cuda/13><gcc>" in printed and "0: b c" in printed


def test_a_run_from_before_an_upgrade_gets_new_keys_only_with_the_new_code(user):
    run = user.submit("recipe=r.yaml", "cluster.python=false", "--wait", code=1)
    config = run.folder / "config.yaml"
    whole = config.read_text()
    config.write_text(older := whole.replace("  shuffle: true\n", ""))
    user("resume", run.name, "--wait", code=1)
    assert config.read_text() == older != whole
    user("resume", run.name, "--refresh-code", "--wait", code=1)
    assert config.read_text() == whole
