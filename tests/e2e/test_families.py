"""Every family trains through `submit`, across two nodes, and vLLM keeps agreeing with it."""

import pytest
from safetensors.numpy import load_file

from tests.support import kimi, tiny
from tests.support.jobs import TWO_NODES, task

LAYOUTS = {
    "llama": "train.tp=2",
    "qwen2": "train.cp=2 rollout.tp=2",
    "qwen3": "train.pp=2 rollout.tp=2 lora.rank=4",
    "gemma3": "train.pp=2 rollout.tp=2",
    "qwen3_moe": "train.pp=2 rollout.tp=2 rollout.ep=2",
    "deepseek_v3": "train.ep=2 rollout.tp=2",
    "glm4_moe": "train.tp=2 train.ep=2",
    "glm4_moe_lite": "train.pp=2 rollout.tp=2 rollout.ep=2",
    "qwen3_5_moe": "train.tp=2 train.ep=2 rollout.tp=2",
    "gpt_oss": "train.tp=2 train.ep=2",
}


@pytest.mark.full
@pytest.mark.parametrize("family", LAYOUTS)
def test_the_engines_agree_after_updates_in_different_layouts(slurm, user, family):
    model = tiny.make_model(user.folder / "model", family)
    run = user.submit(*TWO_NODES, *task(user, model), *LAYOUTS[family].split(), "train.steps=4", "--wait")
    assert [1 <= row["train/prob_error"] < 1.001 for row in run.metrics()] == [True] * 4
    before, after = (load_file(folder / "model.safetensors") for folder in (model, run.folder / "hf"))
    assert before.keys() == after.keys()
    trained = [name for name in before if "o_proj" in name and "mtp." not in name]
    assert all(abs(after[name] - before[name]).max() > 1e-3 for name in trained)


@pytest.mark.full
def test_kimi_trains_from_its_published_folder(slurm, user):
    model = tiny.make_model(user.folder / "model", "kimi_k2", vocab_size=kimi.VOCABULARY)
    tensors = kimi.publish(model)
    run = user.submit(*TWO_NODES, *task(user, model), "train.ep=2", "rollout.tp=2", "train.steps=4", "--wait")
    assert [1 <= row["train/prob_error"] < 1.001 for row in run.metrics()] == [True] * 4
    assert load_file(run.folder / "hf/model.safetensors").keys() == tensors.keys()
