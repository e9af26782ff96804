"""DAPO, SFT and distillation learn through `submit`, and `export` and `eval` take their checkpoints."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.support import tiny
from tests.support.cluster import User, causes
from tests.support.jobs import TWO_NODES, task


@pytest.mark.full
def test_dapo_learns_and_a_kept_checkpoint_is_exported_and_evaluated(tmp_path, model):
    user = User(tmp_path)
    dapo = ("algorithm.name=dapo", "algorithm.overlong_penalty=0.05", "train.steps=10", "data.eval=data.jsonl")
    run = user.submit(*task(user, model), *dapo, "eval.every_steps=2", "checkpoint.keep_best=1", "--wait")
    rows = run.metrics()
    assert rows[1]["train/reward"] < 0.4 and rows[-1]["train/reward"] > 0.8 and rows[-1]["train/discarded_prompts"]

    best = max(rows[2::2], key=lambda row: row["eval/reward"])
    folder = Path(user("export", f"{run.name}@best").stdout.strip())
    assert folder == run.folder / f"exports/step-{best['step']:06}"
    assert "exists, and would be replaced" in user("export", f"{run.name}@best", code=2).stderr
    assert "has no checkpoint of step 1" in user("export", f"{run.name}@1", code=2).stderr
    assert not list(run.folder.glob(".export-*"))

    for arguments in ([f"{run.name}@best"], [*task(user, folder), "data.eval=data.jsonl"]):
        done = user("eval", *arguments, "--follow", "--json")
        (row,) = user.find(json.loads(done.stdout)["run"]).metrics()
        assert row["eval/data/reward"] == best["eval/reward"] > 0.8 and "eval/data/pass@1 1" in done.stderr
        assert row["step"] == best["step"] * (len(arguments) == 1)


def test_sft_learns_without_importing_vllm(tmp_path, model):
    user = User(tmp_path)
    user.env["PYTHONPROFILEIMPORTTIME"] = "1"
    data = tiny.make_data(tmp_path / "data.jsonl", [{"prompt": f"{n}?", "response": "so it is"} for n in range(20)])
    settings = (f"model.path={model}", f"data.train={data}", f"data.eval={data}", "train.steps=12", "train.lr=3e-3")
    run = user.submit("algorithm.name=sft", *settings, "--wait")
    assert run.metrics()[0]["eval/loss"] > 3 and run.metrics()[-1]["eval/loss"] < 1
    assert "megatron" in run.log(1) and "vllm.v1" not in run.log(1)


@pytest.mark.full
def test_a_student_takes_on_its_teachers_taste(tmp_path, model):
    # A constant channel acts as a bias, which makes this teacher write digits.
    teacher = tiny.make_model(tmp_path / "teacher", seed=1, num_hidden_layers=3, hidden_size=96)
    weights = {name: array.copy() for name, array in load_file(teacher / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][:, 0] = 10
    weights["lm_head.weight"][:, 0] = [0.6 * token.isdigit() for token in tiny.VOCABULARY]
    save_file(weights, teacher / "model.safetensors", {"format": "pt"})
    user = User(tmp_path)
    settings = ("algorithm.name=distillation", f"teacher.path={teacher}", "teacher.top_k=24", "data.eval=data.jsonl")
    first, *rows = user.submit(*task(user, model), *settings, "eval.samples_per_prompt=4", "--wait").metrics()
    assert rows[-1]["train/loss"] < rows[0]["train/loss"] / 5
    assert first["eval/reward"] < 0.4 and rows[-1]["eval/reward"] > 0.8


@pytest.mark.full
def test_dynamic_sampling_that_finds_nothing_is_not_requeued(slurm, user, model):
    constant = task(user, model, "def compute_score(**arguments): return 1")
    run = user.submit(*TWO_NODES, *constant, "algorithm.name=dapo", "algorithm.max_rounds=2", "--wait", code=1)
    status = run.status()
    assert causes(status) == ["no_signal"] and "8 had only rewards above 0" in status["failure"]["error"]
    assert slurm.accounted(run.job_id) == ["FAILED"] and (run.folder / "checkpoints/step-000000+4").is_dir()


OWN_LOSS = """
from own_helper import SCALE
def loss(logprobs, old_logprobs, advantages, shift):
    return -advantages * (logprobs - old_logprobs).exp(), {"scale": SCALE + shift}
def advantage(rewards):
    return rewards - rewards.mean()
"""


def test_a_users_loss_learns_from_the_runs_copy_and_a_mistake_in_it_is_not_queued(tmp_path, model):
    user = User(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/own.py").write_text(OWN_LOSS)
    (tmp_path / "mine/own_helper.py").write_text("SCALE = 2")
    own = (*task(user, model), "algorithm.loss=mine/own.py:loss", "algorithm.advantage=mine/own.py:advantage")
    assert "add algorithm.loss_kwargs.shift=VALUE" in user("submit", *own, code=2).stderr
    run = user.submit(*own, "algorithm.loss_kwargs.shift=1", "train.steps=2", "--wait")
    (tmp_path / "mine/own_helper.py").write_text("SCALE = 50")
    assert "the loss's files have been edited" in user("resume", run.name, "train.steps=16", "--wait").stderr
    rows = run.metrics()
    assert rows[0]["train/reward"] < 0.4 and rows[-1]["train/reward"] > 0.9
    assert [row["train/loss/scale"] for row in rows] == [3] * 16
