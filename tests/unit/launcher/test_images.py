"""Rows with images: what is refused before the queue, and what the model is given."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launcher.commands.preview import preview
from tests.support import tiny
from trainer import models, rewards
from trainer.batch.samples import Sample
from trainer.core.errors import UserError
from trainer.data import open_split
from trainer.prompts import image_processing
from trainer.prompts.chat import Chat
from trainer.prompts.stream import PromptStream
from trainer.records import catalog

SEEING = ("recipe=r.yaml", "model.path=seeing", "data.train=set/rows.jsonl")
CONFIG = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "max_position_embeddings": 4096,
    "head_dim": 32,
    "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
    "vision_config": tiny.TOWER,
    "vision_start_token_id": tiny.VISION_START,
    "vision_end_token_id": tiny.VISION_END,
    "image_token_id": tiny.IMAGE,
}


def write_rows(user, *rows):
    tiny.make_data(user.folder / "set/rows.jsonl", [{"problem": "<image>?", "answer": "1"} | row for row in rows])


@pytest.fixture(autouse=True)
def ready(user):
    user.write("seeing/config.json", json.dumps(tiny.SIZES | CONFIG))
    user.write("seeing/model.safetensors", "")
    user.write("seeing/preprocessor_config.json", json.dumps({"patch_size": 2, "min_pixels": 16, "max_pixels": 1024}))
    user.write("set/notes.txt", "no image")
    for seed, name in enumerate(("a.png", "b.png")):
        (user.folder / "set" / name).write_bytes(tiny.make_image(8, 12, seed))
    write_rows(user, {"images": ["a.png"]}, {"images": ["b.png"]})


@pytest.fixture
def tokenizer(user):
    made = tiny.make_tokenizer()
    made.add_tokens(tiny.VISION_TOKENS, special_tokens=True)
    made.save_pretrained(user.folder / "seeing")
    return made


@pytest.fixture
def prompts(user, tokenizer):
    def make(*arguments):
        config, folder = user.settings(*SEEING, *arguments), Path("seeing")
        image_processor = image_processing.of(
            config, folder, models.describe(folder / "config.json", "seeing"), tokenizer
        )
        return PromptStream(
            open_split(config, "train"), Chat(tokenizer, config.data), 99, None, not config.generates, image_processor
        )

    return make


@pytest.mark.parametrize(
    ("row", "says"),
    [
        ({"images": ["gone.png"]}, "gone.png) that cannot be read (No such file"),
        ({"images": ["notes.txt"]}, "notes.txt) that is not PNG"),
        ({"images": ["a.png", "b.png"]}, "has 2 in `images` but 1 <image>"),
        ({"images": []}, "has 0 in `images` but 1 <image>"),
        ({"images": ["https://example.invalid/a.png"]}, "give an image's bytes, or the path"),
        ({"images": [{"image": "a.png", "max_pixels": 9}]}, "with `max_pixels`, which is not read"),
        ({"images": ["a.png"], "videos": ["a.mp4"]}, "has `videos`"),
    ],
)
def test_a_bad_image_is_named_with_its_row(user, row, says):
    write_rows(user, {"images": ["a.png"]}, row)
    error = user.refused(*SEEING)
    assert "rows.jsonl:2 " in error and says in error


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["data.train=set/rows.jsonl"], "rows.jsonl:1 has `images`; use a Qwen2.5-VL model"),
        (["train.freeze_vision=true"], "train.freeze_vision=True: the model has no vision tower"),
        (["data.max_pixels=99"], "data.max_pixels=99: the model has no vision tower"),
        (["reward=math_format", "reward_kwargs.wrong=-1"], "reward=math_format takes none"),
    ],
)
def test_what_a_text_model_cannot_use_is_refused(user, arguments, says):
    assert says in user.refused("recipe=r.yaml", *arguments)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["data.min_pixels=99", "data.max_pixels=98"], "data.min_pixels=99: is above data.max_pixels=98"),
        (["data.min_pixels=2000"], "data.min_pixels=2000: is above data.max_pixels=1024"),
    ],
)
def test_bounds_that_no_image_can_meet_are_refused(user, arguments, says):
    assert says in user.refused(*SEEING, *arguments)


def test_a_tower_needs_its_image_processor_in_either_file(user):
    (user.folder / "seeing/preprocessor_config.json").unlink()
    assert "has no readable preprocessor_config.json" in user.refused(*SEEING)
    user.write("seeing/processor_config.json", json.dumps({"image_processor": {"size": {"longest_edge": 5000}}}))
    assert user.script(*SEEING).startswith("#!")
    assert "is above data.max_pixels=5000" in user.refused(*SEEING, "data.min_pixels=5001")


def test_only_megatron_trains_a_tower(user):
    assert "train.backend=fsdp: trains no model with a vision tower" in user.refused(*SEEING, "train.backend=fsdp")


def test_a_teacher_must_see_too(user):
    for name in ("model", "seeing"):
        user.write(f"{name}/tokenizer.json", json.dumps({"model": {"vocab": {"a": 0}}}))
    error = user.refused(*SEEING, "algorithm.name=distillation", "teacher.path=model")
    assert "cannot take the student's pixels" in error


def test_a_fork_keeps_the_tower_as_it_was(user):
    with pytest.raises(UserError, match=r"train\.freeze_vision=True: the checkpoint holds"):
        trained = {"settings": user.settings(*SEEING).identity()}
        catalog.check_forks(trained, user.settings(*SEEING, "train.freeze_vision=true"))


def test_paths_and_verls_parquet_give_the_same_prompt(user, prompts):
    row = {
        "prompt": [{"role": "user", "content": "<image>?"}],
        "images": [{"bytes": tiny.make_image(8, 12), "path": "elsewhere.png"}],
        "reward_model": {"style": "rule", "ground_truth": "1"},
    }
    pq.write_table(pa.Table.from_pylist([row]), user.folder / "verl.parquet")
    by_path, by_bytes = prompts(), prompts("data.train=verl.parquet")[0]
    first, second = by_path[0], by_path[1]
    assert first.tokens[:9] == [tiny.BOS, tiny.VISION_START, *[tiny.IMAGE] * 6, tiny.VISION_END]
    assert (first.tokens, first.images, first.row.extra_info) == (by_bytes.tokens, by_bytes.images, {})
    assert np.array_equal(first.images[0].pixels, by_bytes.images[0].pixels)
    assert first.tokens == second.tokens and first.images != second.images and by_path.dataset.repeats == 0


def test_the_settings_bound_an_images_pixels(prompts):
    assert prompts("data.max_pixels=32")[0].images[0].tokens == 1
    assert prompts("data.min_pixels=384")[0].images[0].tokens == 24
    with pytest.raises(UserError, match=r"data\.min_pixels=2000: is above data\.max_pixels=1024"):
        prompts("data.min_pixels=2000")


def test_an_image_that_is_cut_short_is_named_when_it_is_drawn(user, prompts):
    (user.folder / "set/b.png").write_bytes(tiny.make_image(8, 12)[:90])
    with pytest.raises(UserError, match=r"rows\.jsonl:2 has an image \(.*b\.png\) that cannot be used"):
        prompts()[1]


def test_an_image_must_not_change_under_a_sample(user, prompts):
    from trainer.rollout import collector

    prompt = prompts()[1]
    bare = Sample(0, prompt.tokens, [5], None, False, row=1, images=prompt.images).without_pixels
    run = SimpleNamespace(prompts=prompts(), samples=[bare()])
    collector.restore_images(run)
    assert np.array_equal(run.samples[0].images[0].pixels, prompt.images[0].pixels)
    (user.folder / "set/b.png").write_bytes(tiny.make_image(8, 12, 7))
    with pytest.raises(UserError, match=r"rows\.jsonl:2 has another image"):
        collector.restore_images(SimpleNamespace(prompts=prompts(), samples=[bare()]))


def test_preview_shows_an_image_as_one_token(tokenizer, capsys):
    preview([*SEEING, "reward=math_format"], 1, r"<think>.</think>\boxed{1}")
    shown = capsys.readouterr().out
    assert "a.png: 2 x 3 tokens, shown as one\n<bos><|vision_start|><|image_pad|><|vision_end|>?" in shown
    assert "12 tokens" in shown and "--- reward: 1.0, acc=1.0, format=1.0" in shown


@pytest.mark.parametrize(
    ("text", "right", "formed"),
    [
        ("<think>a\nb</think> so \\boxed{\\frac{1}{2}}.", 1, 1),
        (r"<think>a</think>\boxed{3}", 0, 1),
        (r"\boxed{0.5}", 1, 0),
        (r"<think>\boxed{0.5}</think>", 1, 0),
        ("<think>a</think> Answer: 0.5", 0, 0),
        (r"<think>a</think>\boxed{0.5", 0, 0),
    ],
)
def test_math_format_pays_for_the_box_and_for_the_form(text, right, formed):
    score = rewards.load("math_format")(data_source="", solution_str=text, ground_truth="0.5", extra_info={})
    assert score == {"score": 0.9 * right + 0.1 * formed, "acc": right, "format": formed}
