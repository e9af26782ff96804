"""One command trains a model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.cluster import User, causes
from tests.support.jobs import TWO_NODES, task

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def assert_learns(run):
    rows = run.metrics()
    assert rows[0]["train/reward"] < 0.4 and rows[-1]["train/reward"] > 0.9
    assert all(1 <= row["train/prob_error"] < 1.001 for row in rows)
    expected = {"config.yaml", "job.sbatch", "logs", "checkpoints", "tensorboard", "samples", "hf", "metrics.jsonl"}
    assert expected <= {path.name for path in run.folder.iterdir()}


@pytest.mark.parametrize("temperature", [0.6, pytest.param(1.0, marks=pytest.mark.full)])
def test_it_learns_across_two_nodes(slurm, user, model, temperature):
    printed = user("submit", *TWO_NODES, *task(user, model), f"rollout.temperature={temperature}", "name=x", "--follow")
    run = user.find("x")
    assert slurm.accounted(run.job_id) == ["COMPLETED"] and slurm.job(run.job_id)["NumNodes"] == "2"
    assert_learns(run)
    steps = tiny.LEARNS["train"]["steps"]
    assert (run.status()["step"], run.status()["reward"]) == (steps, run.metrics()[-1]["train/reward"])
    assert len(re.findall(rf"step \d+/{steps} .*train/reward", printed.stdout)) == steps and " left" in printed.stdout
    assert all(re.match(r"\d\d:|slurm-rl: |x: |log: |waiting", line) for line in printed.stdout.splitlines())


@pytest.mark.full
def test_two_jobs_share_a_node_and_keep_to_their_cpus(slurm, user, model):
    share = ("cluster=gb200", "cluster.device=cpu", "gpus=2", "cluster.cpus_per_task=1", "cluster.sbatch.nodelist=n1")
    runs = [user.submit(*share, *task(user, model), f"seed={seed}") for seed in (0, 1)]
    statuses = [run.end() for run in runs]
    first, second = (status["attempts"][0] for status in statuses)
    assert first["nodes"] == second["nodes"] == "n1" and second["start"] < first["end"]
    for run in runs:
        assert_learns(run)
        assert "1 thread(s)" in run.log(1) and "1 reward worker(s)" in run.log(1)
    assert runs[0].metrics()[0]["train/loss"] != runs[1].metrics()[0]["train/loss"]


def test_a_reward_that_does_not_import_is_not_retried(slurm, user, model):
    hidden = "__import__('no_such_module')\n"  # `submit` refuses a plain import
    run = user.submit(*TWO_NODES, *task(user, model, hidden + tiny.REWARD), "--wait", code=1)
    status = run.status()
    assert causes(status) == ["user_error"] and "no_such_module" in status["failure"]["error"]
    assert slurm.accounted(run.job_id) == ["FAILED"]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_installed_outside_the_checkout(tmp_path, model, source):
    def do(*command, **options):
        subprocess.run(list(map(str, command)), check=True, **options)

    clone, venv = tmp_path / "clone", tmp_path / "venv"
    clone.mkdir()
    listed = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT).decode().split("\0")
    do("cp", "--parents", *(name for name in listed if (ROOT / name).is_file()), clone, cwd=ROOT)
    if source == "wheel":
        do(UV, "build", "--quiet", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, clone)
        package = next(tmp_path.glob("*.whl"))
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            do("git", *command.split(), cwd=clone)
        package = f"git+{clone.as_uri()}"
    do(UV, "venv", "--quiet", "--python", sys.executable, venv)
    do(UV, "pip", "install", "--quiet", "--python", venv / "bin/python", "-c", ROOT / "requirements.lock", package)

    (tmp_path / "work").mkdir()
    user = User(tmp_path / "work", python=venv / "bin/python")
    (site,) = venv.glob("lib/*/site-packages")
    assert not (site / "torch").exists()
    assert "#SBATCH --nodes=4" in user("submit", "cluster=gb200", "gpus=16", "--dry-run", *task(user, model)).stdout
    assert "has no vLLM" in user("submit", *task(user, model), code=2).stderr

    # The engines are lent from this environment, but not its .pth files, which lead to the checkout.
    (site / "engines.pth").write_text(str(next(Path(sys.prefix).glob("lib/*/site-packages"))))
    run = user.submit(*task(user, model), "--wait")
    assert_learns(run)
    assert str(ROOT / "launcher") not in (run.folder / "job.sbatch").read_text()


def test_the_launcher_imports_no_engine(tmp_path, model):
    user = User(tmp_path)
    user.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = set(re.findall(r"\| +(\w+)$", user("submit", "--dry-run", *task(user, model)).stderr, re.MULTILINE))
    assert "jinja2" in imported and not imported & {"torch", "transformers", "vllm", "megatron", "ray"}
