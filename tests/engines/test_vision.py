"""Whole runs of the models that take images."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support import reference, tiny
from tests.support.harness import record, tensors_in, when_built
from tests.support.hooks import (
    around_learner,
    at,
    signal_self,
)
from tests.support.pictured import COLOURS, REWARD, SHORT, SIZES, make_samples, write_colours, write_mixed
from trainer.config import Config
from trainer.core.attempt import EXIT_STOPPED
from trainer.models.parallel import RolloutLayout
from trainer.weights.pretrained import Pretrained

FAMILY = "qwen2_5_vl"


@pytest.fixture(scope="module")
def colours(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    return {
        "model.path": tiny_model(FAMILY),
        "data.train": write_colours(folder / "train.parquet", range(4)),
        "data.eval": write_colours(folder / "test.parquet", range(4, 6)),
        "reward": tiny.make_reward(folder / "reward.py", REWARD),
    }


@pytest.mark.parametrize("family", [FAMILY, pytest.param("qwen3_vl", marks=pytest.mark.full)])
def test_a_run_learns_what_only_the_image_tells(new_run, colours, tiny_model, family):
    algorithm = {"prompts_per_step": 8, "samples_per_prompt": 8}
    changes = {"algorithm": algorithm, "train": {"steps": 10, "lr": 2e-3}, "rollout.max_new_tokens": 2}
    run = new_run(
        colours | changes | {"model.path": tiny_model(family), "eval.every_steps": 10, "checkpoint.every_steps": 0}
    )
    run.go()
    first, *steps = run.metrics()
    print([round(row["train/reward"], 2) for row in steps], max(row["train/prob_error"] for row in steps))
    assert all(1 <= row["train/prob_error"] < 1.001 for row in steps)
    # Blind, the best is 0.5.
    assert first["eval/reward"] < 0.7 and steps[-1]["eval/reward"] > 0.9
    assert run.samples()["train-000001.jsonl"][0]["images"][0].endswith(" bytes")

    model, report = AutoModelForImageTextToText.from_pretrained(run.dir / "hf", output_loading_info=True)
    assert not any(report.values())
    processor = AutoProcessor.from_pretrained(run.dir / "hf")
    text = "<bos><|vision_start|><|image_pad|><|vision_end|>?\n="
    for colour, wanted in zip(COLOURS.values(), (str.isdigit, str.isalpha), strict=True):
        image = PIL.Image.open(io.BytesIO(tiny.make_image(*SIZES[0], 9, colour)))
        inputs = processor(text=[text], images=[image], add_special_tokens=False, return_tensors="pt")
        assert wanted(processor.decode(model(**inputs).logits[0, -1:].argmax(-1)))


@pytest.fixture(scope="module")
def mixed(colours, tmp_path_factory):
    return colours | SHORT | {"data.train": write_mixed(tmp_path_factory.mktemp("mixed"))}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        pytest.param(2, {"train.pp": 2, "rollout.tp": 2}, marks=pytest.mark.full),
        pytest.param(2, {"rollout.gpus": 1}, marks=pytest.mark.full),
    ],
    ids=["one rank", "two", "one step off"],
)
@pytest.mark.full
def test_a_run_stopped_between_updates_equals_its_twin(new_run, mixed, ranks, layout):
    whole, broken = (new_run(mixed | layout) for _ in range(2))
    whole.go(ranks)
    broken.go(ranks, hook=at("train", 2, signal_self), ends=EXIT_STOPPED)
    files = (broken.dir / "checkpoints" / broken.checkpoints()[-1]).glob("*.samples.json")
    images = [image for file in files for sample in json.loads(file.read_text()) for image in sample["images"]]
    assert len(images) == 16 and not any("pixels" in image for image in images)
    broken.go(ranks)
    broken.assert_equals(whole)
    assert all(1 <= row["train/prob_error"] < 1.001 for row in whole.metrics())


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen3_vl", 1, {}),
        full("qwen3_vl", 2, {"train.pp": 2, "rollout.tp": 2}),
        full("qwen3_vl", 2, {"train.backend": "fsdp", "rollout.tp": 2}),
        full("qwen3_vl_moe", 2, {"train.ep": 2, "rollout.tp": 2, "train.routing_replay": "vllm"}),
        full("qwen3_vl_moe", 2, {"train.tp": 2, "rollout.tp": 2, "rollout.ep": 2}),
        full("qwen3_5_vl", 2, {"train.pp": 2, "rollout.tp": 2}),
        full("qwen3_5_vl", 1, {"train.backend": "fsdp"}),
        full("qwen3_5_moe_vl", 2, {"train.tp": 2, "train.ep": 2}),
    ],
)
def test_vllm_and_the_export_have_the_trained_tower(new_run, mixed, tiny_model, family, ranks, changes):
    folder = tiny_model(family, tie_word_embeddings="moe" not in family)
    run = new_run(mixed | changes | {"model.path": folder})
    run.go(ranks)
    errors = [row["train/prob_error"] for row in run.metrics()]
    print("prob_error", errors)
    assert [1 <= error < 1.001 for error in errors] == [True, True]
    base, weights = tensors_in(folder), run.weights()
    assert {name: each.shape for name, each in weights.items()} == {name: each.shape for name, each in base.items()}
    unchanged = {name for name in base if weights[name].equal(base[name])}
    assert unchanged == {name for name in base if name.startswith("mtp.")}
    _, report = AutoModelForImageTextToText.from_pretrained(run.dir / "hf", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_vl"])
def test_a_resume_and_a_later_export_keep_the_tower(new_run, mixed, tiny_model, tmp_path, family):
    """The settings do not say that Qwen3.5's tower is used, as under torchrun."""
    from trainer.export.__main__ import main as export

    whole, broken = (new_run(mixed | {"model.path": tiny_model(family)}) for _ in range(2))
    whole.go()
    broken.go(hook=at("train", 2, signal_self), ends=EXIT_STOPPED)
    attempt = broken.go()
    broken.assert_equals(whole)
    export(attempt.folder / "config.yaml", broken.dir / "checkpoints" / broken.checkpoints()[-1], tmp_path / "later")
    assert (tmp_path / "later/model.safetensors").read_bytes() == (whole.dir / "hf/model.safetensors").read_bytes()


def look_for_a_tower():
    def look(job):
        names = job.host.engine.llm.apply_model(lambda model: list(dict(model.named_parameters())))[0]
        record("names", names + [region.name for _, region, _ in job.policy.state()])

    when_built(look)


@pytest.mark.parametrize("backend", [full("megatron"), full("fsdp")])
def test_qwen3_5_on_text_builds_no_tower_and_exports_it_unchanged(new_run, tiny_model, backend):
    folder = tiny_model("qwen3_5")
    assert not list(Path(folder).glob("*processor*"))
    run = new_run(SHORT | {"model.path": folder, "train.backend": backend})
    (names,) = run.go(hook=look_for_a_tower).recorded("names")
    assert any("embed_tokens" in name for name in names) and not any("visual" in name for name in names)
    assert [1 <= row["train/prob_error"] < 1.001 for row in run.metrics()] == [True, True]
    base, weights = tensors_in(folder), run.weights()
    unchanged = {name for name in base if weights[name].equal(base[name])}
    assert unchanged == {name for name in base if name.startswith(("model.visual.", "mtp."))} > set()


def watch_the_teacher():
    def teacher_forward(original, teacher, samples):
        original(teacher, samples)
        record("taught", samples)

    when_built(lambda job: around_learner(job, teacher_forward=teacher_forward))


@pytest.mark.full
def test_a_qwen3_5_teacher_uses_its_tower_when_the_student_does(new_run, mixed, tiny_model):
    teacher, algorithm = tiny_model("qwen3_5_vl", seed=1), {"name": "distillation", "prompts_per_step": 4}
    changes = {"model.path": tiny_model("qwen3_5_vl"), "teacher.path": teacher, "reward": "math", "train.steps": 1}
    run = new_run(mixed | changes | {"algorithm": algorithm | {"samples_per_prompt": 2}})
    assert_taught_as_by_transformers(teacher, run.go(hook=watch_the_teacher).recorded("taught")[0])


def assert_taught_as_by_transformers(teacher, samples):
    assert {len(sample.images) for sample in samples} == {0, 1, 2}
    model = reference.load(teacher)
    for sample in samples:
        tokens, logits = (torch.as_tensor(each) for each in (sample.teacher_tokens, sample.teacher_logits))
        expected = reference.distributions(model, sample, 1.0).detach().gather(1, tokens.long()).log_softmax(-1)
        assert reference.relative_error(logits.log_softmax(-1), expected) < 1e-5


@pytest.mark.full
def test_distillation_and_dynamic_sampling_take_images(new_run, mixed, tiny_model):
    sizes, teacher = {"prompts_per_step": 4, "samples_per_prompt": 2}, tiny_model(FAMILY, seed=1)
    distils = {"algorithm": sizes | {"name": "distillation"}, "teacher.path": teacher, "reward": "math"}
    run = new_run(mixed | distils)
    attempt = run.go(2, hook=watch_the_teacher)
    assert_taught_as_by_transformers(teacher, [s for rank in (0, 1) for s in attempt.recorded("taught", rank)[0]])

    # A group of one-token answers is often all right or all wrong, so the kept ones come from several rounds.
    dynamic = new_run(mixed | {"algorithm": sizes | {"dynamic_sampling": True}, "rollout.max_new_tokens": 1})
    dynamic.go(2)
    assert all(row["train/rounds"] > 1 and row["train/prompts"] == 4 for row in dynamic.metrics())
    for each in (run, dynamic):
        assert [1 <= row["train/prob_error"] < 1.001 for row in each.metrics()] == [True, True]
        name = "visual.patch_embed.proj.weight"
        assert not each.weights()[name].equal(tensors_in(mixed["model.path"])[name])


def test_vllm_is_told_of_more_positions(tiny_model):
    from transformers import AutoConfig

    from trainer.rollout.vllm.arguments import engine_arguments

    folder = Path(tiny_model(FAMILY))
    config = Config(model={"path": str(folder), "max_positions": 4096}, data={"train": "unused"})
    device = SimpleNamespace(dtype=torch.float32, engine_options=lambda *_: {}, engine_limits=lambda *_: {})
    arguments = engine_arguments(config, Pretrained(folder, ""), device, RolloutLayout(1, 1, 1, 0))
    told = arguments["hf_overrides"](AutoConfig.from_pretrained(folder)).get_text_config()
    assert told.max_position_embeddings == 4096 > arguments["max_model_len"] > 512


@pytest.mark.full
@pytest.mark.parametrize(
    ("changes", "tower_moves"),
    [
        ({"lora.rank": 4}, False),
        ({"train.freeze_vision": True}, False),
        ({"algorithm": {"name": "sft", "prompts_per_step": 4}, "rollout": {}, "reward": "math"}, True),
    ],
    ids=["lora", "frozen", "sft"],
)
@pytest.mark.full
def test_the_tower_is_trained_unless_it_is_frozen(new_run, colours, tiny_model, changes, tower_moves):
    folder = tiny_model(FAMILY, tie_word_embeddings=True)
    run = new_run(colours | SHORT | changes | {"model.path": folder})
    run.go()
    base, weights = tensors_in(folder), run.weights()
    assert weights.keys() == base.keys()
    moved = {name.startswith("visual.") for name in base if not weights[name].equal(base[name])}
    assert moved == {False, tower_moves}
    assert all(1 <= row.get("train/prob_error", 1) < 1.001 for row in run.metrics())
    if "lora.rank" in changes:
        adapted = PeftModel.from_pretrained(reference.load(folder), run.dir / "adapter")
        models = (adapted, reference.load(run.dir / "hf"), reference.load(folder))
        found, merged, before = (reference.logprobs(model, make_samples()[3], 1.0).detach() for model in models)
        assert reference.relative_error(found, merged) < 1e-4 < reference.relative_error(before, merged)
