"""Whole runs of every family, with one layout for training and another for generation."""

import shutil

import pytest
from safetensors import safe_open

from tests.support import reference, tiny
from tests.support.harness import copy_checkpoints, tensors_in
from tests.support.hooks import at, signal_self
from trainer.core.attempt import EXIT_STOPPED

SHORT = {"train.steps": 3, "train.warmup_steps": 0, "data.eval": None, "eval": {}}
# How each is published, and a layout for two ranks.
PUBLISHED = {
    "llama": ("bfloat16", {"train.pp": 2, "rollout.tp": 2}),
    "qwen2": ("bfloat16", {"train.tp": 2}),
    "qwen3": ("fp8", {"train.cp": 2, "rollout.tp": 2}),
    "gemma3": ("bfloat16", {"train.pp": 2, "rollout.tp": 2}),
    "qwen3_moe": ("bfloat16", {"train.tp": 2, "rollout.tp": 2, "rollout.ep": 2}),
    "deepseek_v3": ("fp8", {"train.ep": 2, "rollout.tp": 2}),
    "gpt_oss": ("mxfp4", {"train.pp": 2, "rollout.tp": 2, "rollout.ep": 2}),
}
EVERYDAY = ("gemma3", "deepseek_v3", "gpt_oss")


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in EVERYDAY else pytest.mark.full) for f in PUBLISHED]
)
def test_at_a_rate_of_zero_the_export_is_the_published_model(new_run, tiny_model, tmp_path, family):
    kind, layout = PUBLISHED[family]
    folder = shutil.copytree(tiny_model(family, dtype="bfloat16"), tmp_path / "model")
    meant = tensors_in(folder) if kind == "bfloat16" else tiny.quantize(folder, kind)
    changes = {"model.path": tiny.shard(folder), "model.dtype": "bfloat16", "train.lr": 0, "train.steps": 1}
    run = new_run(SHORT | layout | changes)
    run.go(2)
    exported = run.weights()
    assert exported.keys() == meant.keys()
    assert [name for name, tensor in meant.items() if not exported[name].equal(tensor.bfloat16())] == []
    (row,) = run.metrics()
    assert row["train/grad_norm"] > 0 and 1 <= row["train/prob_error"] < 1.05


WRITTEN = {"train.tp": 2, "train.pp": 2, "train.ep": 2, "rollout.tp": 4, "rollout.ep": 4}


@pytest.fixture(scope="module", params=[{}, {"lora.rank": 4}], ids=["all weights", "adapters"])
def stopped(request, new_run, tiny_model):
    """Settings, their unbroken run on four ranks, and a run of them that has stopped between two updates."""
    settings = SHORT | request.param | {"model.path": tiny_model("qwen3_moe")}
    whole, broken = (new_run(settings | WRITTEN) for _ in range(2))
    whole.go(4)
    broken.go(4, hook=at("train", 2, signal_self), ends=EXIT_STOPPED)
    return settings, whole, broken


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"train.ep": 2}),
        pytest.param(4, WRITTEN, marks=pytest.mark.full),
        pytest.param(1, {}, marks=pytest.mark.full),
        pytest.param(4, {"train.cp": 2, "train.ep": 4, "train.optimizer_on_host": True}, marks=pytest.mark.full),
    ],
)
def test_a_checkpoint_continues_under_another_layout(new_run, stopped, ranks, layout):
    settings, whole, broken = stopped
    run = new_run(settings | layout)
    copy_checkpoints(broken, run, "step-000001+3")
    assert "step-000001+3" in run.go(ranks).log

    assert all(1 <= row["train/prob_error"] < 1.001 for row in whole.metrics() + run.metrics())
    if layout == WRITTEN:
        run.assert_equals(whole)
    assert run.metrics() == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in whole.metrics()]
    base, weights = tensors_in(settings["model.path"]), run.weights()
    changes = {name: expected - base[name] for name, expected in whole.weights().items()}
    assert sum(bool(change.any()) for change in changes.values()) > 50
    for name, change in changes.items():
        assert reference.relative_error(weights[name] - base[name], change) < 1e-3, name


def test_a_checkpoint_holds_what_was_trained_once(stopped):
    settings, whole, _ = stopped
    stored = 0
    for file in (whole.dir / "checkpoints/step-000003").glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            stored += sum(opened.get_tensor(key).numel() for key in opened.keys())  # noqa: SIM118
    trained = tensors_in(whole.dir / ("adapter" if "lora.rank" in settings else "hf"))
    # PEFT's form of an expert's adapter is no larger than ours.
    assert stored == 3 * sum(tensor.numel() for tensor in trained.values())
