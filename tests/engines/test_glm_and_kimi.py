"""Whole runs of GLM and Kimi K2, from folders that are laid out as published."""

import pytest
from transformers import AutoModelForCausalLM

from tests.support import kimi, reference, tiny
from tests.support.cluster import User
from tests.support.harness import copy_checkpoints, tensors_in
from trainer import models

pytestmark = pytest.mark.full
SHORT = {"train.steps": 3, "train.warmup_steps": 0, "data.eval": None, "eval": {}, "checkpoint.keep": 9}
FSDP = {"train.backend": "fsdp"}
PREDICTOR, BIAS, ROUTER = "model.layers.2.", "e_score_correction_bias", "mlp.gate.weight"
# On a CPU, vLLM cannot report the routes of a model with latent attention.
REPLAYS = {"glm4_moe": "vllm", "glm4_moe_lite": "trainer", "kimi_k2": "trainer"}


def published(folder, family):
    """Return the settings of a run on such a model, and the model's tensors."""
    settings = SHORT | {"model.path": folder}
    if family == "kimi_k2":  # a stop string makes vLLM load the tokenizer too
        tensors = kimi.publish(tiny.make_model(folder, family, vocab_size=kimi.VOCABULARY))
        return settings | {"rollout.stop": ["42"]}, tensors
    return settings, tensors_in(tiny.add_predictor(tiny.make_model(folder, family)))


def check_run(run, base):
    assert [1 <= row["train/prob_error"] < 1.001 for row in run.metrics()] == [True] * 3
    weights = run.weights()
    untrained = {name for name in base if name.startswith(PREDICTOR) or name.endswith(BIAS)}
    assert weights.keys() == base.keys() and all(weights[name].equal(base[name]) for name in untrained)
    assert not any(weights[name].equal(base[name]) for name in base.keys() - untrained if "o_proj" in name)
    _, report = AutoModelForCausalLM.from_pretrained(run.dir / "hf", trust_remote_code=False, output_loading_info=True)
    assert not report["missing_keys"] and all(name.startswith(PREDICTOR) for name in report["unexpected_keys"])


def check_same_training(run, whole, base):
    assert run.metrics() == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in whole.metrics()]
    weights = run.weights()
    for name, expected in whole.weights().items():
        assert reference.relative_error(weights[name] - base[name], expected - base[name]) < 1e-3, name


@pytest.mark.parametrize("family", REPLAYS)
def test_a_run_agrees_with_vllm_and_continues_under_another_layout(new_run, tmp_path, family):
    settings, base = published(tmp_path, family)
    settings |= {"train.routing_replay": REPLAYS[family]}
    whole = new_run(settings | {"train.tp": 2, "train.ep": 2})
    whole.go(2)
    check_run(whole, base)
    other = new_run(settings | {"train.pp": 2, "rollout.tp": 2, "rollout.ep": 2})
    copy_checkpoints(whole, other, "step-000002")
    assert "step-000002" in other.go(2).log
    check_run(other, base)
    check_same_training(other, whole, base)


@pytest.mark.parametrize("family", REPLAYS)
def test_the_launchers_tiny_model_trains(new_run, tmp_path, family):
    published(tmp_path / "model", family)
    User(tmp_path)("submit", "--dry-run", "--tiny", "recipe=quickstart", f"model.path={tmp_path / 'model'}")
    (folder,) = tmp_path.glob("runs/.tiny/*")
    run = new_run(SHORT | {"model.path": folder, "train.steps": 2})
    run.go()
    assert [row["train/grad_norm"] > 0 and 1 <= row["train/prob_error"] < 1.001 for row in run.metrics()] == [True] * 2


def test_kimi_runs_under_fsdp(new_run, tmp_path):
    settings, base = published(tmp_path, "kimi_k2")
    run = new_run(settings | FSDP)
    run.go(2)
    check_run(run, base)


def without_families():
    models.FAMILIES.clear()


@pytest.mark.parametrize(
    ("family", "changes"), [("glm4_moe", {"train.tp": 2, "rollout.tp": 2}), ("glm4_moe_lite", {"lora.rank": 4})]
)
def test_a_checkpoint_from_before_the_family_continues_under_fsdp(new_run, tmp_path, family, changes):
    # Without its family, the model has neither the fields that vLLM needs nor the right epsilon in vLLM.
    folder = tiny.make_model(tmp_path, family, rms_norm_eps=1e-6, first_k_dense_replace=1)
    settings, base = SHORT | FSDP | changes | {"model.path": tiny.add_predictor(folder)}, tensors_in(folder)
    earlier, later = new_run(settings), new_run(settings)
    earlier.go(2, hook=without_families)
    copy_checkpoints(earlier, later, "step-000002")
    assert "step-000002" in later.go(2).log
    check_run(later, base)
    check_same_training(later, earlier, base)


def test_in_bfloat16_the_router_is_trained_and_exported_in_float32(new_run, tmp_path):
    settings, _ = published(tmp_path, "glm4_moe")
    base = tensors_in(tiny.narrow(tmp_path, BIAS))
    run = new_run(settings | {"model.dtype": "bfloat16", "train.lr": 1e-6, "train.steps": 2, "train.ep": 2})
    run.go(2)
    assert all(1 <= row["train/prob_error"] < 1.05 for row in run.metrics())
    weights, name = run.weights(), f"model.layers.1.{ROUTER}"
    assert 0 < (weights.pop(name) - base[name].float()).abs().max() < 1e-5
    assert all(tensor.dtype == base[name].dtype for name, tensor in weights.items())
    assert all(weights[name].equal(base[name]) for name in base if name.startswith(PREDICTOR) or name.endswith(BIAS))
