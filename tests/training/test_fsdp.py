"""The FSDP2 back end against transformers and against Megatron, with and without a family of ours."""

import json

import pytest

from tests import tiny
from tests.training import reference, test_losses
from tests.training.bare import each_case
from tests.training.hooks import at, signal_self
from tests.training.test_export import tensors_in
from tests.training.test_parallel import gradients_after_an_update, problems, settings_of
from tests.training.test_resume import copy_checkpoints
from trainer import models
from trainer.control.attempt import EXIT_STOPPED
from trainer.errors import UserError

FSDP = {"train.backend": "fsdp"}
EVERYDAY = [
    ("qwen3", "tp2 dp2 recompute"),
    ("llama", "tp2 dp2 lora"),
    ("qwen3_moe", "dp4"),
    ("olmo2", "tp2 dp2"),  # norms over all heads
    ("gemma2", "dp4"),  # capped attention and logits, so one sample at a time
    ("qwen2", "tp2 dp2 bf16"),
]
FURTHER = [("gpt_oss", "dp4"), ("deepseek_v3", "dp4"), ("gemma3", "tp2 dp2 recompute lora"), ("olmo2", "tp2 dp2 lora")]


@pytest.mark.parametrize(
    "cases", [EVERYDAY, pytest.param(FURTHER, marks=pytest.mark.full)], ids=["everyday", "further"]
)
def test_gradients_equal_transformers(tiny_model, tmp_path, cases):
    cases = [settings_of(tiny_model, family, layout, tmp_path) | FSDP for family, layout in cases]
    results = each_case(tmp_path, 4, gradients_after_an_update, cases)
    found = [problems(settings, result) for settings, result in zip(cases, results, strict=True)]
    assert {name: error for each in found for name, error in each.items()} == {}


def test_every_algorithm_runs_on_it(tiny_model, tmp_path):
    test_losses.check(tiny_model, tmp_path, 2, ["dapo", "sft", "distillation"], FSDP)


def test_both_back_ends_train_the_same_and_a_stop_changes_nothing(new_run, unbroken):
    whole, broken, megatron = new_run(FSDP), new_run(FSDP), unbroken(2)
    whole.go(2)
    broken.go(2, hook=at("train", 3, signal_self), ends=EXIT_STOPPED)
    other = new_run(FSDP | {"train.tp": 2, "rollout.tp": 2})
    copy_checkpoints(broken, other, "step-000002+3")
    other.go(2)
    broken.go(2)
    broken.assert_equals(whole)

    base = tensors_in(whole.settings["model"]["path"])
    for run in (whole, other):
        assert [row.get("train/lr") for row in run.metrics()] == [row.get("train/lr") for row in megatron.metrics()]
        assert run.metrics() == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in megatron.metrics()]
        weights = run.weights()
        for name, expected in megatron.weights().items():
            assert reference.relative_error(weights[name] - base[name], expected - base[name]) < 1e-3, name


@pytest.mark.parametrize(
    "family", ["olmo2", *(pytest.param(name, marks=pytest.mark.full) for name in ("gpt2", "mixtral"))]
)
def test_an_architecture_without_a_mapping_learns(new_run, tiny_model, family):
    folder = tiny_model(family)
    run = new_run(tiny.LEARNS | FSDP | {"model.path": folder, "eval.every_steps": 100, "train.lr": 5e-3})
    run.go(2)
    first, *rows = run.metrics()
    assert (
        rows[0]["train/reward"] < 0.4
        and rows[-1]["train/reward"] > 0.9
        and rows[-1]["eval/reward"] > first["eval/reward"]
    )
    assert all(1 <= row["train/prob_error"] < 1.001 for row in rows)
    assert run.weights().keys() == tensors_in(folder).keys()


def test_the_refusal_of_an_architecture_points_to_it(tmp_path):
    config = {"architectures": ["NewForCausalLM"], "n_embd": 8, "n_layer": 3, "vocab_size": 9}
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"NewForCausalLM has no Megatron mapping.*or set train.backend=fsdp"):
        models.describe(file, "new")
    assert models.describe(file, "new", backend="fsdp").layers == 3
    file.write_text(json.dumps(config | {"architectures": ["BertModel"]}))
    with pytest.raises(UserError, match="is no causal text model"):
        models.describe(file, "new", backend="fsdp")
