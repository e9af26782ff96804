"""Rows with images: what is refused before the queue."""

import json

import pytest

from tests.support.launcher import VISION_RUN, write_image_rows, write_vision_task
from trainer import rewards
from trainer.core.errors import UserError
from trainer.records import catalog


@pytest.fixture(autouse=True)
def ready(user):
    write_vision_task(user)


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
    write_image_rows(user, {"images": ["a.png"]}, row)
    error = user.refused(*VISION_RUN)
    assert "rows.jsonl:2 " in error and says in error


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["data.train=set/rows.jsonl"], "rows.jsonl:1 has `images`; use a Qwen2.5-VL, Qwen3-VL or Qwen3.5 model"),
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
    assert says in user.refused(*VISION_RUN, *arguments)


def test_a_tower_needs_its_image_processor_in_either_file(user):
    (user.folder / "vision/preprocessor_config.json").unlink()
    assert "has no readable preprocessor_config.json" in user.refused(*VISION_RUN)
    user.write("vision/processor_config.json", json.dumps({"image_processor": {"size": {"longest_edge": 5000}}}))
    assert user.script(*VISION_RUN).startswith("#!")
    assert "is above data.max_pixels=5000" in user.refused(*VISION_RUN, "data.min_pixels=5001")


def test_only_megatron_trains_a_tower(user):
    assert "train.backend=fsdp: cannot train a model with a vision tower" in user.refused(
        *VISION_RUN, "train.backend=fsdp"
    )


def test_a_teacher_must_see_too(user):
    for name in ("model", "vision"):
        user.write(f"{name}/tokenizer.json", json.dumps({"model": {"vocab": {"a": 0}}}))
    error = user.refused(*VISION_RUN, "algorithm.name=distillation", "teacher.path=model")
    assert "does not accept the same images as the student" in error


def test_a_fork_keeps_the_tower_as_it_was(user):
    with pytest.raises(UserError, match=r"train\.freeze_vision=True: the checkpoint holds"):
        trained = {"settings": user.settings(*VISION_RUN).identity()}
        catalog.check_forks(trained, user.settings(*VISION_RUN, "train.freeze_vision=true"))


@pytest.mark.parametrize(
    ("text", "right", "formed"),
    [
        ("<think>a\nb</think> so \\boxed{\\frac{1}{2}}.", 1, 1),
        (r"<think>a</think>\boxed{3}", 0, 1),
        (r"\boxed{0.5}", 1, 0),
        (r"<think>\boxed{0.5}</think>", 0, 0),
        ("<think>a</think> Answer: 0.5", 0, 0),
        (r"<think>a</think>\boxed{0.5", 0, 0),
    ],
)
def test_math_format_pays_for_the_box_and_for_the_form(text, right, formed):
    score = rewards.load("math_format")(data_source="", solution_str=text, ground_truth="0.5", extra_info={})
    assert score == {"score": 0.9 * right + 0.1 * formed, "acc": right, "format": formed}
