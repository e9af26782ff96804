"""Qwen3-VL and Qwen3.5 before the queue: when the tower is used, and which models and layouts are refused."""

import json

import pytest

from launcher.checks import model as model_check
from launcher.checks import shapes
from launcher.commands.tiny import tiny_arguments
from tests.support import tiny, tiny_vision
from tests.support.harness import merged
from tests.support.launcher import write_vision_task
from trainer import models
from trainer.core.errors import UserError
from trainer.records import catalog

TEXT, IMAGES = ("recipe=r.yaml", "model.path=vision"), "data.train=set/rows.jsonl"
CLASSES = {"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe", "qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"}


def config_of(family, changes=None):
    model_type, fields, tower = tiny_vision.SEEING[family]
    config = {
        "architectures": [f"{CLASSES[model_type]}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": tiny.SIZES | fields | {"max_position_embeddings": 4096},
        "vision_config": tower | {"out_hidden_size": tiny.SIZES["hidden_size"]},
    }
    return merged(config | tiny_vision.TOKEN_IDS, changes or {})


@pytest.fixture
def use(user):
    write_vision_task(user)
    return lambda family, changes=None: user.write("vision/config.json", json.dumps(config_of(family, changes)))


def checked(user, *arguments):
    return model_check.check(user.settings(*TEXT, *arguments), dry=True)


def test_qwen3_5_uses_its_tower_only_if_some_row_has_images(user, use):
    use("qwen3_5_vl")
    held_out = ("data.eval=set/rows.jsonl", "eval.every_steps=1")
    assert [checked(user, *each).model.vision for each in ((), (IMAGES,), held_out)] == ["auto", "always", "always"]
    assert user.script(*TEXT, IMAGES, "data.max_pixels=99", "train.backend=fsdp").startswith("#!")
    assert "data.max_pixels=99: no row has images" in user.refused(*TEXT, "data.max_pixels=99")
    (user.folder / "vision/preprocessor_config.json").unlink()
    assert user.script(*TEXT).startswith("#!")
    assert "has no readable preprocessor_config.json" in user.refused(*TEXT, IMAGES)


def test_plan_counts_the_tower_only_if_it_is_used(user, use):
    use("qwen3_5_vl", {"vision_config.hidden_size": 512, "vision_config.depth": 50})
    peaks = [json.loads(user("plan", "--json", "cluster=h100", *TEXT, *more).stdout) for more in ((), (IMAGES,))]
    assert peaks[1]["parameters"] > 100 * peaks[0]["parameters"]


def test_a_tower_that_is_not_used_need_not_be_supported(user, use):
    use("qwen3_5_vl", {"vision_config.hidden_act": "relu"})
    assert user.script(*TEXT).startswith("#!")
    for backend in ("megatron", "fsdp"):
        assert "hidden_act=relu, which is not supported" in user.refused(*TEXT, IMAGES, f"train.backend={backend}")


def test_a_checkpoint_is_continued_with_the_tower_as_it_was_and_evaluated_either_way(user, use):
    use("qwen3_5_vl")
    on_text, on_images = checked(user), checked(user, IMAGES)
    released = {key: value for key, value in on_text.identity().items() if key != "model.vision"}
    manifest = {"settings": released, "data": "same", "state": {"step": 1, "underway": {}}}
    catalog.check_continues(manifest, on_text, "same")
    with pytest.raises(UserError, match="was trained on text alone"):
        catalog.check_continues(manifest, on_images, "same")
    with pytest.raises(UserError, match="was trained on text alone"):
        catalog.check_forks(manifest, on_images)
    with pytest.raises(UserError, match="was trained with the vision encoder"):
        catalog.check_forks({"settings": on_images.identity()}, on_text)
    evaluation = checked(user, "eval.only=true", "data.eval=set/rows.jsonl")
    assert evaluation.model.sees
    catalog.check_forks(manifest, evaluation)


def test_a_model_without_a_tower_cannot_be_told_to_use_one(user):
    assert "model.vision=always: the model has no vision tower" in user.refused("recipe=r.yaml", "model.vision=always")


def test_the_first_stage_must_hold_the_layers_that_the_tower_feeds(user, use):
    use("qwen3_vl", {"text_config.num_hidden_layers": 4})
    arguments = (*TEXT, IMAGES, "cluster=h100", "gpus=8")
    assert user.script(*arguments, "train.pp=2").startswith("#!")
    for stages in (["train.pp=4"], ["train.pp=2", "train.first_stage_layers=1"]):
        error = user.refused(*arguments, *stages)
        assert "leaves 1 layer(s) on the first stage" in error and "train.first_stage_layers to at least 2" in error


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_vl", "text_config.rope_parameters.mrope_interleaved", False),
        ("qwen3_vl", "text_config.rope_parameters.mrope_section", [8, 8, 8]),
        ("qwen3_vl", "vision_config.deepstack_visual_indexes", [1, 0]),
        ("qwen3_vl", "vision_config.deepstack_visual_indexes", [3]),
        ("qwen3_vl", "vision_config.num_position_embeddings", 24),
        ("qwen3_vl_moe", "text_config.norm_topk_prob", False),
        ("qwen3_5_vl", "vision_config.deepstack_visual_indexes", [0]),
    ],
)
def test_a_field_on_which_the_engines_would_disagree_is_refused(family, key, value):
    assert models.of_config(config_of(family), "mine", images=True).tower
    with pytest.raises(UserError) as refusal:
        models.of_config(config_of(family, {key: value}), "mine", images=True)
    assert f"{key.rpartition('.')[2]}={value}, which is not supported" in str(refusal.value)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "qwen3_5_vl", "qwen3_5_moe_vl"])
def test_tiny_keeps_the_family_and_the_image_settings(user, use, family):
    use(family)
    arguments = tiny_arguments([*TEXT, IMAGES, "data.max_pixels=9999"])
    settings = user.settings(*arguments)
    config = json.loads((user.folder / settings.model.path / "config.json").read_text())
    assert config["architectures"] == config_of(family)["architectures"] and settings.model.sees
    assert user.script(*arguments).startswith("#!")


def test_tiny_shrinks_the_axes_of_a_text_only_qwen3_5_with_its_heads(user, use):
    """vLLM asserts that they fill the rotated part of a head, even if there are no images."""
    text = shapes.shipped()["Qwen/Qwen3.5-9B-Base"]["text_config"]
    user.write("vision/config.json", json.dumps(text | {"architectures": ["Qwen3_5ForCausalLM"]}))
    folder = user.folder / user.settings(*tiny_arguments(TEXT)).model.path
    rope = models.describe(folder / "config.json", "tiny").attention[0].rope
    assert 2 * sum(rope.options["mrope_section"]) == rope.size
