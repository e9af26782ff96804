"""Whole updates of real models at their real sizes on the CUDA path, with fake tensors in place of a GPU.

These tests say nothing about the results or the speed of CUDA's kernels, nor about fragmentation.
"""

import functools
import json
import subprocess
import sys

import pytest

from launcher.checks import shapes
from tests.support.harness import ROOT, environment

SHIPPED = shapes.shipped()
QWEN3_8B = SHIPPED["Qwen/Qwen3-4B-Base"] | {"hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B["tie_word_embeddings"] = False
QWEN3_30B = SHIPPED["Qwen/Qwen3-30B-A3B"]
# The length of a prompt, the number of its answers, and their length. Each fills a micro-batch.
SHARED, ALONE = (1024, 20, 154), (256, 1, 3840)


def cut(name, layers, **changes):
    """Return a shipped model's config with only its first layers."""
    config = SHIPPED[name]
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | {"num_hidden_layers": layers}} | changes
    return config | {"num_hidden_layers": layers} | changes


def case(model, gpus, samples, rank=0, lora=0, forward=True, **train):
    """With `forward`, a pass without gradients is measured too. Its peak does not depend on the number of layers."""
    algorithm = {"name": "sft"} if samples[1] == 1 else {"samples_per_prompt": samples[1]}
    settings = {"algorithm": algorithm, "lora.rank": lora} | {f"train.{key}": value for key, value in train.items()}
    return {"model": model, "gpus": gpus, "rank": rank, "samples": samples, "forward": forward, "settings": settings}


def with_image(name, layers, gpus, **train):
    """Return a case whose prompt is nearly all one image. The tower has all its layers."""
    found = case(cut(name, layers), gpus, (1024, 1, 3072), **train)
    return found | {"image_side": 31, "settings": found["settings"] | {"model.vision": "always"}}


DEEPSEEK = cut("deepseek-ai/DeepSeek-V3", 4)  # three dense layers, and one with experts
RECIPE_30B = {"tp": 2, "pp": 2, "ep": 8, "dispatcher": "allgather", "freeze_router": True}  # qwen3-30b-a3b on h100
# Three recurrent layers, and one with attention.
QWEN3_5, QWEN3_5_MOE = cut("Qwen/Qwen3.5-9B-Base", 4), cut("Qwen/Qwen3.5-35B-A3B-Base", 4)
RECIPE_35B = {"ep": 16, "dispatcher": "allgather", "recompute": True, "freeze_router": True}
EVERYDAY = {
    "8b shared": case(QWEN3_8B, 8, SHARED, forward=False),
    "30b allgather shared": case(QWEN3_30B, 32, SHARED, forward=False, **RECIPE_30B),
    "deepseek shared": case(DEEPSEEK, 16, SHARED, ep=16, recompute=True),
    "qwen3.5 shared": case(QWEN3_5, 8, SHARED),
}
LARGE = {"pp": 2, "recompute": True}
TOWER = SHIPPED["Qwen/Qwen2.5-VL-7B-Instruct"]["vision_config"] | {"depth": 2, "fullatt_block_indexes": [1]}
FURTHER = {
    "8b": case(QWEN3_8B, 8, ALONE, forward=False),
    "8b plain": case(QWEN3_8B | {"num_hidden_layers": 4}, 8, SHARED, disable_kernels="all"),
    "30b plain": case(QWEN3_30B | {"num_hidden_layers": 4}, 32, SHARED, disable_kernels="all", **RECIPE_30B),
    "30b alltoall": case(QWEN3_30B, 16, ALONE, forward=False, ep=8),
    "8b recompute": case(QWEN3_8B | {"num_hidden_layers": 4}, 8, SHARED, tp=2, recompute=True),
    "30b allgather last stage": case(QWEN3_30B | {"num_hidden_layers": 4}, 32, SHARED, rank=31, **RECIPE_30B),
    "deepseek": case(DEEPSEEK, 16, ALONE, ep=16, recompute=True),
    "deepseek long": case(
        DEEPSEEK | {"first_k_dense_replace": 0}, 128, (2048, 1, 14336), 127, tp=4, cp=4, ep=16, **LARGE
    ),
    "235b lora": case(cut("Qwen/Qwen3-235B-A22B", 4), 32, (512, 1, 7680), lora=128, tp=4, cp=2, ep=8, **LARGE),
    "gpt-oss": case(cut("openai/gpt-oss-20b", 2), 8, SHARED, ep=8),
    "gemma": case(cut("google/gemma-3-27b-it", 2), 8, ALONE, tp=2),
    "vision": case(cut("Qwen/Qwen2.5-VL-7B-Instruct", 2, vision_config=TOWER), 8, ALONE, tp=2),
}
PLAIN = case(QWEN3_5, 8, ALONE, disable_kernels="all")
PLAIN["settings"]["data.max_tokens"] = 4096  # the plain delta rule takes one sample at a time
FAMILIES = {
    "qwen3.5": case(QWEN3_5, 8, ALONE, tp=4, recompute=True),
    "qwen3.5 short": case(QWEN3_5, 8, (256, 96, 40), forward=False),
    "qwen3.5 plain": PLAIN,
    "qwen3.5 moe": case(QWEN3_5_MOE, 16, SHARED, ep=8),
    "qwen3.5 moe allgather": case(QWEN3_5_MOE, 16, ALONE, **RECIPE_35B),
    "qwen3.5 moe image": with_image("Qwen/Qwen3.5-35B-A3B-Base", 4, 16, **RECIPE_35B),
    "qwen3-vl": with_image("Qwen/Qwen3-VL-8B-Instruct", 4, 8, tp=2),
    "glm flash": case(cut("zai-org/GLM-4.7-Flash", 4), 32, SHARED, ep=32),
    "glm air": case(cut("zai-org/GLM-4.5-Air", 4), 32, SHARED, ep=8),
    "kimi": case(cut("moonshotai/Kimi-K2-Instruct", 2), 32, ALONE, ep=32, recompute=True),
}
FSDP = {
    "fsdp 8b": case(QWEN3_8B | {"num_hidden_layers": 4}, 8, SHARED, backend="fsdp"),
    "fsdp gathered": case(QWEN3_8B | {"num_hidden_layers": 4}, 8, SHARED, backend="fsdp", keep_gathered=True),
    "fsdp gpt-oss": case(cut("openai/gpt-oss-20b", 2), 8, SHARED, backend="fsdp"),
    "fsdp qwen3.5": case(cut("Qwen/Qwen3.5-9B-Base", 12), 8, ALONE, forward=False, backend="fsdp"),
}
MISTAKES = {"mistakes": {"gpus": 2, "rank": 0}}


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    """Return a case's result. The cases of one set share a process, which runs when the first of them is asked for."""
    sets = [EVERYDAY | MISTAKES, FURTHER | FSDP, FAMILIES]

    @functools.cache
    def launch(number):
        folder = tmp_path_factory.mktemp("fake")
        (folder / "cases.json").write_text(json.dumps(sets[number]))
        command = [sys.executable, "-m", "tests.support.fake_step", folder]
        return subprocess.run(command, env=environment(), cwd=ROOT, timeout=1800).returncode, folder

    def result(name):
        code, folder = launch(next(number for number, each in enumerate(sets) if name in each))
        assert code == 0, "the step failed, for instance because an operator mixed devices; see the first test's output"
        return json.loads((folder / "results.json").read_text())[name]

    return result


def cases(*further):
    return [*EVERYDAY, *(pytest.param(name, marks=pytest.mark.full) for each in further for name in each)]


@pytest.mark.parametrize("name", cases(FURTHER, FAMILIES))
def test_the_memory_of_the_state_and_of_each_pass_is_within_a_tenth_of_the_plan(result_of, name):
    measured, planned = (result_of(name)[key] for key in ("measured", "planned"))
    assert planned["state"] == pytest.approx(measured["state"], rel=0.01)
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.full
@pytest.mark.parametrize("name", FSDP)
def test_the_peak_under_fsdp_is_at_most_a_fifth_below_the_plan(result_of, name):
    """Only the sums compare, because FSDP2 makes its gradients during the pass and the plan counts them as state."""
    measured, planned = (result_of(name)[key] for key in ("measured", "planned"))
    assert 0.97 < (planned["state"] + planned["training"]) / (measured["state"] + measured["training"]) < 1.2


@pytest.mark.full
def test_short_responses_keep_no_copies_of_their_prompts_recurrent_state(result_of):
    """96 copies in each of three layers would take 576 MiB."""
    few, many = (result_of(name)["measured"]["training"] for name in ("qwen3.5 shared", "qwen3.5 short"))
    assert many < few + 100 * 2**20


@pytest.mark.full
def test_the_plan_has_room_for_the_weights_that_fsdp_keeps_gathered(result_of):
    usual, gathered = result_of("fsdp 8b"), result_of("fsdp gathered")
    more = {key: gathered[key]["training"] - usual[key]["training"] for key in ("measured", "planned")}
    assert 0 < more["measured"] <= more["planned"]


@pytest.mark.parametrize("name", cases(FURTHER, FSDP, FAMILIES))
def test_no_device_is_mixed_up_and_nothing_is_summed_in_bfloat16(result_of, name):
    assert result_of(name)["faults"] == []


def test_the_fake_gpu_finds_each_of_those_mistakes(result_of):
    mixed, *others = result_of("mistakes")["faults"]
    assert "cuda:0 and cpu" in mixed
    assert others == [
        "allreduce_ is given a host tensor, in the test",
        "index_add sums in torch.bfloat16, in IndexSelectBackward0",
        "index_put sums in torch.bfloat16, in IndexBackward0",
    ]


def test_the_host_makes_no_blocking_read_in_a_layer_but_for_the_counts_of_allgather(result_of):
    """The last stage reads five metrics. `alltoall` waits for its counts through an event, which is not counted."""
    assert result_of("8b shared")["waits"] == result_of("deepseek shared")["waits"] == 5
    assert result_of("qwen3.5 shared")["waits"] == 5
    layers, micro_batches = 24, 2
    # It also reads the lengths of the micro-batches once, and the shape of each gradient from the next stage.
    assert result_of("30b allgather shared")["waits"] == layers * micro_batches + 1 + micro_batches
