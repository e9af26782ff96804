"""`plan`, the shipped recipes, and `--tiny`, before any job."""

import re

import pytest

from launcher.checks import shapes
from launcher.checks.plan.sizes import Sizes
from launcher.config import paths
from tests.support.examples import EXAMPLES
from tests.support.launcher import LIBRARY, no_network, plan
from trainer import models
from trainer.config import Lora

__all__ = ["no_network"]  # importing the fixture applies it to every test here

# The recipes that are not ports of a peer's.
OTHER_CREDITS = {"gspo-qwen3-30b-a3b": "of the GSPO paper."}
OTHER_CREDITS |= dict.fromkeys(
    ("qwen3-4b-mixture", "qwen2.5-7b-judge", "glm4.5-air", "kimi-k2", *EXAMPLES), "The settings are a starting point."
)


def test_the_library_has_every_row_and_is_listed(user):
    listed = user("list").stdout
    assert len(LIBRARY) == 31 and all(f"recipe={name} " in listed for name in LIBRARY) and "cluster=gb200" in listed


@pytest.mark.parametrize("recipe", LIBRARY)
def test_every_recipe_has_its_credit_its_mark_and_gates(user, recipe):
    text = (paths.shipped("recipes") / f"{recipe}.yaml").read_text()
    credit = OTHER_CREDITS.get(recipe, r"# Settings from (NeMo RL|SkyRL|verl)'s \S+.*")
    assert re.search(f"{credit} Not yet run on its hardware", text)
    for cluster in ("h100", "gb200"):
        settings = user.settings(f"recipe={recipe}", f"cluster={cluster}")
        largest = any(name in recipe for name in ("235b", "deepseek", "kimi"))
        assert settings.gates and settings.cluster.env["NCCL_NVLS_ENABLE"] == ("0" if largest else "1")


def test_tiny_writes_a_model_of_the_recipes_family(user):
    assert user.script("recipe=qwen3-30b-a3b", "--tiny").startswith("#!")
    assert len(list(user.folder.glob("runs/.tiny/qwen3_moe-*/model.safetensors"))) == 1


def test_null_unsets_a_recipes_engine_option(user):
    assert user.settings("recipe=dapo-qwen2.5-math-7b", "rollout.vllm.enforce_eager=null").rollout.vllm == {}


def test_recipes_keep_their_sources_exceptions(user):
    def of(recipe, cluster):
        return user.settings(f"recipe={recipe}", f"cluster={cluster}")

    assert of("gpt-oss-20b", "gb200").rollout.vllm == {"attention_backend": "TRITON_ATTN"}
    assert of("gpt-oss-20b", "h100").rollout.vllm == {}
    assert of("dapo-qwen2.5-math-7b", "gb200").rollout.vllm == {"enforce_eager": True}
    assert [of(name, "gb200").train.weight_decay for name in ("deepseek-v3", "deepseek-v3-dapo-math")] == [0, 0.01]
    assert "mean(time/step, -6..-2) < 400" in of("qwen3-32b", "h100").gates


@pytest.mark.parametrize(
    ("recipe", "billions"),
    [
        ("qwen3-235b", 235.1),
        ("deepseek-v3", 671.0),
        ("gpt-oss-20b", 20.9),
        ("gemma3-27b", 27.0),
        ("qwen2.5-vl-7b", 8.3),
        ("small-distillation", 0.1),
    ],
)
def test_the_shipped_shapes_have_the_published_sizes(user, recipe, billions):
    assert round(plan(user, f"recipe={recipe}", "cluster=gb200")["parameters"] / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("name", "images", "parameters"),
    [
        ("Qwen/Qwen3.5-9B-Base", False, 8_953_803_264),
        ("Qwen/Qwen3.5-9B-Base", True, 9_409_813_744),
        ("Qwen/Qwen3.5-35B-A3B-Base", False, 34_660_610_688),
        ("Qwen/Qwen3.5-35B-A3B-Base", True, 35_107_181_936),
        ("Qwen/Qwen3-VL-8B-Instruct", True, 8_767_123_696),
        ("zai-org/GLM-4.7-Flash", False, 29_943_393_920),
        ("zai-org/GLM-4.5-Air", False, 106_852_251_264),
        ("moonshotai/Kimi-K2-Instruct", False, 1_026_408_232_448),
    ],
)
def test_the_shipped_shapes_have_as_many_parameters_as_the_checkpoints(name, images, parameters):
    """The counts are those of the published tensors, without prediction layers and scales of quantisation."""
    model = models.of_config(shapes.shipped()[name], name, images=images)
    assert Sizes(model, Lora(), False, False).total == parameters


def test_the_remedy_is_the_layout_that_auto_would_choose(user):
    seven = ("recipe=grpo", "model.path=Qwen/Qwen2.5-7B-Instruct", "data.train=data.jsonl", "cluster=h100")
    too_large, automatic = plan(user, *seven, "train.micro_batch_tokens=65536"), plan(user, *seven, "parallelism=auto")
    assert too_large["proposal"] and set(too_large["proposal"]) <= set(automatic["chosen"])
    assert too_large["proposed_seconds_per_step"] == pytest.approx(automatic["seconds_per_step"])


@pytest.mark.parametrize(
    "arguments",
    [
        "recipe=llama3.1-8b cluster=h100 train.backend=megatron",
        "recipe=qwen3-30b-a3b cluster=h100 train.tp=1 train.pp=1 train.ep=8",
        "recipe=qwen3-30b-a3b cluster=gb200 gpus=16 train.tp=1 train.pp=1 train.ep=16 rollout.tp=1",
        "recipe=qwen3-32b cluster=gb200 train.pp=1 rollout.tp=1",
        "recipe=qwen3-32b cluster=h100 gpus=64 rollout.gpus=32",
    ],
)
def test_other_layouts_with_a_published_speed_fit(user, arguments):
    assert plan(user, *arguments.split())["problems"] == []


def test_max_positions_allows_longer_sequences(user):
    long = ("recipe=r.yaml", "cluster=h100", "rollout.max_new_tokens=8000")
    assert "the model has only 4096 positions" in user.refused(*long)
    assert "the model has only 4096 positions" in user("plan", *long, code=2).stderr
    for positions, longest in ((8192, 8192), (16384, 1024 + 8000)):
        assert user.script(*long, f"model.max_positions={positions}")
        assert f"samples of up to {longest} tokens" in user("plan", *long, f"model.max_positions={positions}").stdout


def test_submit_warns_with_the_estimates_and_refuses_an_impossible_layout(user):
    tight = ("recipe=r.yaml", "cluster=h100", "gpus=4")
    said = user("submit", "--dry-run", *tight, "cluster.gpu_memory_gib=4.001").stderr
    assert "may not fit" in said and "GiB of a GPU's 4.0" in said
    assert "notice" not in user("submit", "--dry-run", *tight).stderr
    assert "train.tp=3: does not divide the 4 ranks; make it one of 1, 2, 4" in user.refused(*tight, "train.tp=3")
    assert "train.tp=3: does not divide" in user("plan", *tight, "train.tp=3", code=2).stderr
    assert "did you mean train.tp?" in user.refused(*tight, "train.ttp=2")


def test_a_dry_run_checks_a_shipped_model_that_is_not_cached(user):
    said = user("submit", "--dry-run", "recipe=qwen3-235b", "cluster=h100", "gpus=8", code=2).stderr
    assert "rollout.tp=16: does not divide the 8 ranks" in said


def test_groups_that_leave_an_nvlink_domain_are_marked(user):
    found = {name: plan(user, "recipe=qwen3-235b", f"cluster={name}")["within_nvlink"] for name in ("h100", "gb200")}
    assert found["h100"] == {"train.tp": True, "train.ep": False, "rollout.tp": False}
    assert found["gb200"] == {"train.tp": True, "train.ep": True, "rollout.tp": True}


def test_only_a_segment_that_slurm_takes_widens_the_domain(user):
    job = ("recipe=qwen3-235b", "cluster=gb200")
    assert "domain of 4 GPUs, train.ep may cross racks" in user("plan", *job, "cluster.segment=0").stdout
    user.on_path("sbatch", "exit 1")
    said = user("plan", *job)
    assert (
        "no --segment" in said.stderr
        and "train.tp stays in an NVLink domain of 4 GPUs, train.ep may cross racks" in said.stdout
    )


@pytest.mark.parametrize(("plugin", "inside"), [("topology/block", True), ("topology/tree", False)])
def test_a_segment_is_an_nvlink_domain_only_under_a_block_topology(user, plugin, inside):
    user.on_path("scontrol", f"[[ $2 == config ]] && echo TopologyPlugin = {plugin}")
    said = user("plan", "recipe=qwen3-235b", "cluster=gb200")
    assert ("train.ep stays in" in said.stdout, "no block topology" not in said.stderr) == (inside, inside)


def test_a_side_that_lies_in_one_domain_stays_in_it(user):
    sides = ("recipe=qwen3-32b", "cluster=gb200", "gpus=12", "rollout.gpus=4", "train.tp=8", "train.pp=1")
    assert plan(user, *sides)["within_nvlink"] == {"train.tp": True, "rollout.tp": True}
