"""Qwen2.5-VL: its gradients against transformers', and whole runs."""

import functools
import hashlib
import io
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel

from tests.support import gradient_check, reference, tiny
from tests.support.bare import each_case, weights_of
from tests.support.gradient_check import CLIP, KL, TEMPERATURE
from tests.support.harness import record, tensors_in, when_built
from tests.support.hooks import (
    around_learner,
    at,
    signal_self,
)
from trainer.batch.samples import Image, Sample
from trainer.config import Config
from trainer.core.attempt import EXIT_STOPPED
from trainer.models.parallel import RolloutLayout
from trainer.weights.pretrained import Pretrained

FAMILY = "qwen2_5_vl"
ADVANTAGES = [1.5, -0.7, 0.4, -1.1, 0.8, 0.6]


def make_samples():
    """A shared prompt, its tokens with another image, text alone, and two images with more in a later turn."""
    draw = functools.partial(random.Random(0).choices, range(len(tiny.VOCABULARY)))

    def image(start, height, width, seed):
        pixels = np.random.RandomState(seed).randn(4 * height * width, 24).astype("float32")
        return Image(start, height, width, hashlib.sha256(pixels).hexdigest(), pixels)

    def block(count):
        return [tiny.VISION_START, *[tiny.IMAGE] * count, tiny.VISION_END]

    shared, first = draw(k=2) + block(15) + draw(k=3), (image(3, 3, 5, 0),)
    several = (image(1, 1, 1, 2), image(5, 4, 2, 3), image(19, 2, 3, 4))
    parts = [
        (shared, draw(k=3), first),
        (shared, [5, tiny.IMAGE, tiny.IMAGE, 6], first),
        (shared, draw(k=2), (image(3, 3, 5, 1),)),
        (draw(k=5), draw(k=50), ()),
        (block(1) + draw(k=1) + block(8) + draw(k=2), draw(k=2) + block(6) + draw(k=4), several),
        (draw(k=3), draw(k=2), ()),
    ]
    return [
        Sample(id, prompt, response, [0.0] * len(response), False, advantage=ADVANTAGES[id], images=images)
        for id, (prompt, response, images) in enumerate(parts)
    ]


def gradients_after_an_update(bare):
    samples = make_samples()[bare.world.rank :: bare.world.size]
    bare.learner.compute_old_logprobs(samples)
    bare.learner.update(samples, 1e-4)
    sums = bare.learner.update(samples, 0.0)
    moments = [(region, view.clone().numpy()) for kind, region, view in bare.policy.state() if kind == "exp_avg"]
    shapes = bare.base.architecture.tensors
    return {"sums": sums, "moments": moments, "weights": weights_of(bare), "shapes": shapes, "peft": {}}


def problems(settings, results):
    folder, weights = settings["model.path"], results[0]["weights"]
    assert all(np.array_equal(result["weights"][name], weights[name]) for result in results for name in weights)
    base, model = reference.load(folder), reference.load(folder, weights)
    model.model.visual.requires_grad_("train.freeze_vision" not in settings)
    loss, _ = reference.loss(model, base, base, make_samples(), ADVANTAGES, TEMPERATURE, CLIP, KL)
    loss.backward()
    found, expected = gradient_check.assembled(results), reference.gradients(model)
    assert found.keys() == expected.keys()
    assert ("visual.patch_embed.proj.weight" in found) == ("train.freeze_vision" not in settings)
    errors = {name: reference.relative_error(found[name], expected[name]) for name in expected}
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    for name, value in {"loss": loss.detach(), "grad_norm": norm}.items():
        errors[name] = reference.relative_error(results[0]["sums"][name], value)
    print(f"{settings['name']}: worst relative error {max(errors.values()):.1e}")
    tolerance = 0.06 if "model.dtype" in settings else 1e-4
    return {f"{settings['name']}: {name}": error for name, error in errors.items() if not error < tolerance}


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, ["dp1", "dp1 frozen"]),
        (4, ["tp2 pp2 recompute", "tp2 pp2 frozen"]),
        pytest.param(4, ["tp2 nosp cp2", "tp2 cp2", "dp4 overlap", "tp2 dp2 bf16"], marks=pytest.mark.full),
    ],
    ids=["one rank", "tensor and pipeline", "others"],
)
def test_gradients_equal_transformers(tiny_model, tmp_path, ranks, layouts):
    cases = []
    for layout in layouts:
        case = gradient_check.settings_of(tiny_model, FAMILY, layout, tmp_path)
        cases.append(case | ({"train.freeze_vision": True} if case.pop("train.freeze_router", False) else {}))
    results = each_case(tmp_path, ranks, gradients_after_an_update, cases)
    found = [problems(case, result) for case, result in zip(cases, results, strict=True)]
    assert {name: error for each in found for name, error in each.items()} == {}


COLOURS = {"digit": (220, 0, 0), "letter": (0, 0, 220)}
SIZES = [(16, 20), (12, 8)]  # both colours come in each, so the tokens tell nothing
REWARD = """\
def compute_score(data_source, solution_str, ground_truth, extra_info):
    wanted = str.isdigit if ground_truth == "digit" else str.isalpha
    return sum(map(wanted, solution_str)) / max(len(solution_str), 1)
"""


def write_colours(path, seeds):
    """In geometry3k's layout. Red asks for digits, and blue for letters."""
    rows = [
        {
            "images": [{"bytes": tiny.make_image(*size, seed, colour), "path": None}],
            "problem": "<image>?",
            "answer": name,
        }
        for seed in seeds
        for size in SIZES
        for name, colour in COLOURS.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.fixture(scope="module")
def colours(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    return {
        "model.path": tiny_model(FAMILY),
        "data.train": write_colours(folder / "train.parquet", range(4)),
        "data.eval": write_colours(folder / "test.parquet", range(4, 6)),
        "reward": tiny.make_reward(folder / "reward.py", REWARD),
    }


def test_a_run_learns_what_only_the_image_tells(new_run, colours):
    from transformers import AutoModelForImageTextToText, AutoProcessor

    algorithm = {"prompts_per_step": 8, "samples_per_prompt": 8}
    changes = {"algorithm": algorithm, "train": {"steps": 10, "lr": 2e-3}, "rollout.max_new_tokens": 2}
    run = new_run(colours | changes | {"eval.every_steps": 10, "checkpoint.every_steps": 0})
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


SHORT = {"train.steps": 2, "train.warmup_steps": 0, "data.eval": None, "eval": {}}


@pytest.fixture(scope="module")
def mixed(colours, tmp_path_factory):
    """Paths: two images, none, and twice the same tokens, which fill whole blocks of vLLM's prefix cache."""
    folder = tmp_path_factory.mktemp("mixed")
    for seed, size in enumerate([(20, 28), (20, 28), (12, 4)]):
        (folder / f"{seed}.png").write_bytes(tiny.make_image(*size, seed))
    rows = [("a<image>b<image>?", [2, 0]), ("1 + 1?", []), ("<image>?", [0]), ("<image>?", [1])]
    rows = [{"prompt": text, "images": [f"{n}.png" for n in images], "answer": "digit"} for text, images in rows]
    return colours | SHORT | {"data.train": tiny.make_data(folder / "rows.jsonl", rows)}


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


def watch_the_teacher():
    def teacher_forward(original, teacher, samples):
        original(teacher, samples)
        record("taught", samples)

    when_built(lambda job: around_learner(job, teacher_forward=teacher_forward))


@pytest.mark.full
def test_distillation_and_dynamic_sampling_take_images(new_run, mixed, tiny_model):
    sizes, teacher = {"prompts_per_step": 4, "samples_per_prompt": 2}, tiny_model(FAMILY, seed=1)
    distils = {"algorithm": sizes | {"name": "distillation"}, "teacher.path": teacher, "reward": "math"}
    run = new_run(mixed | distils)
    attempt = run.go(2, hook=watch_the_teacher)
    samples, model = [s for rank in (0, 1) for s in attempt.recorded("taught", rank)[0]], reference.load(teacher)
    assert {len(sample.images) for sample in samples} == {0, 1, 2}
    for sample in samples:
        tokens, logits = (torch.as_tensor(each) for each in (sample.teacher_tokens, sample.teacher_logits))
        expected = reference.distributions(model, sample, 1.0).detach().gather(1, tokens.long()).log_softmax(-1)
        assert reference.relative_error(logits.log_softmax(-1), expected) < 1e-5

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
