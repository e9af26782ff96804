"""The fused kernels against their references, in Triton's interpreter. That says nothing of their speed on a GPU."""

import json
import subprocess
import sys

import pytest

from launcher.checks import shapes
from tests.support import tiny
from tests.support.harness import ROOT, environment

TOLERANCE = 1e-4  # of each tensor's largest element, in float32
TRITON = ["accumulation", "head", "norm", "permutation", "rope", "swiglu"]
RECURRENT = ["convolution", "delta_rule"]
QWEN3_MOE = shapes.shipped()["Qwen/Qwen3-30B-A3B"] | tiny.SIZES | tiny.FAMILIES["qwen3_moe"] | {"vocab_size": 150}
SAMPLING = {"rollout.temperature": 0.7, "rollout.top_k": 7, "algorithm.entropy_coef": 0.1}


def run(folder, ranks, cases):
    """Return each case's result on each rank."""
    (folder / "cases.json").write_text(json.dumps({"ranks": ranks, "cases": cases}))
    command = [sys.executable, "-m", "tests.support.interpreted", folder]
    subprocess.run(command, env=environment(), cwd=ROOT, timeout=1800, check=True)
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [result[name] for result in results] for name in cases}


def wrong(results):
    assert any(result["errors"] for result in results)
    return {name: error for result in results for name, error in result["errors"].items() if not error < TOLERANCE}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreted")
    (folder / "config.json").write_text(json.dumps(QWEN3_MOE))
    model = {"folder": str(folder), "settings": SAMPLING | {"train.chunk_logits": 1}, "cuts": True, "checked": True}
    return run(folder, 1, {name: {"operation": name} for name in TRITON + RECURRENT} | {"model": model})


@pytest.mark.parametrize("name", TRITON + RECURRENT)
def test_a_kernel_has_the_values_and_the_gradients_of_its_reference(alone, name):
    assert wrong(alone[name]) == {}


def test_every_kernel_passes_the_check_and_a_model_then_has_the_gradients_of_the_plain_path(alone):
    (result,) = alone["model"]
    assert (result["fused"], result["notices"]) == (TRITON, [])
    assert wrong([result]) == {}
    assert max(result["errors"].values()) > 0, "the two sides ran the same code"


FSDP, LORA = {"train.backend": "fsdp"}, {"lora.rank": 3}
OVERLAP = {"train.megatron": {"overlap_grad_reduce": True, "bucket_size": 10000}}
TIED = {"tie_word_embeddings": True}
# By name: the family, its changes, the settings, what the batch has, and the kernels that are left to the references.
TWO_RANKS = {
    "tp, sp and teacher top-k": ("qwen3", {}, {"train.tp": 2}, "top_k", ""),
    "tp, tied and kept sets": ("llama", TIED, {"train.tp": 2, "train.sequence_parallel": False}, "cuts", ""),
    "cp and kept sets": ("qwen2", {}, {"train.cp": 2}, "cuts", ""),
    "dp, tied and overlap": ("qwen3", TIED, OVERLAP, "", ""),
    "dp, overlap and recompute": ("qwen3", {}, OVERLAP | {"train.recompute": True}, "", ""),
    "gemma, pp and recompute": ("gemma3", {}, {"train.pp": 2, "train.recompute": True}, "", "swiglu"),
    "lora and tp": ("qwen3", {}, LORA | {"train.tp": 2}, "", "accumulation"),
    "ep, overlap and a frozen router": (
        "qwen3_moe",
        {},
        OVERLAP | {"train.ep": 2, "train.freeze_router": True},
        "",
        "",
    ),
    "ep and routing replay": ("qwen3_moe", {}, {"train.ep": 2, "train.tp": 2}, "replays", ""),
    "allgather": ("qwen3_moe", {}, {"train.ep": 2, "train.dispatcher": "allgather"}, "", ""),
    "deepseek": ("deepseek_v3", {}, {"train.ep": 2, "train.tp": 2}, "", "rope"),
    "gpt-oss": ("gpt_oss", {}, {"train.ep": 2}, "", "swiglu"),
    "qwen3.5, tp and ep": ("qwen3_5_moe", {}, {"train.ep": 2, "train.tp": 2}, "", ""),
    "qwen3.5 and fsdp": ("qwen3_5_text", {}, FSDP | {"train.recompute": True}, "", "accumulation norm rope swiglu"),
    "fsdp, tied": ("qwen3", TIED, FSDP, "cuts", "accumulation norm rope swiglu"),
    "fsdp, experts": ("qwen3_moe", {}, FSDP, "top_k", "accumulation norm rope swiglu"),
    "fsdp, lora": ("qwen3", {}, FSDP | LORA, "", "accumulation norm rope swiglu"),
    "fsdp, soft-capping": ("gemma2", {}, FSDP, "", "accumulation norm rope swiglu"),
}


@pytest.fixture(scope="module")
def in_pairs(tiny_model, tmp_path_factory):
    cases = {
        name: {"folder": tiny_model(family, **changes), "settings": SAMPLING | settings, has: True}
        for name, (family, changes, settings, has, _) in TWO_RANKS.items()
    }
    return run(tmp_path_factory.mktemp("interpreted"), 2, cases)


@pytest.mark.full
@pytest.mark.parametrize("name", TWO_RANKS)
def test_each_layout_and_variant_has_the_gradients_of_the_plain_path(in_pairs, name):
    suitable = sorted(TRITON + RECURRENT * name.startswith("qwen3.5"))
    assert in_pairs[name][0]["fused"] == [each for each in suitable if each not in TWO_RANKS[name][-1].split()]
    assert wrong(in_pairs[name]) == {}


@pytest.mark.full
def test_the_check_passes_in_bfloat16_at_the_widths_of_published_models(tmp_path):
    """The interpreter truncates where a GPU rounds, so its errors are the larger ones."""
    names = ("Qwen/Qwen3-32B", "Qwen/Qwen3-30B-A3B", "google/gemma-3-27b-it", "openai/gpt-oss-20b")
    results = run(tmp_path, 1, {name: {"model": shapes.shipped()[name], "settings": SAMPLING} for name in names})
    assert [result["notices"] for (result,) in results.values()] == [[]] * len(names)
    assert [len(result["fused"]) for (result,) in results.values()] == [6, 6, 5, 5]


@pytest.mark.full
def test_the_check_passes_in_bfloat16_at_the_head_sizes_of_qwen3_5(tmp_path):
    """Here the interpreter is made to round as a GPU does. A rank has one key head and two value heads."""
    case = {"model": shapes.shipped()["Qwen/Qwen3.5-9B-Base"], "settings": {"train.tp": 16}}
    assert run(tmp_path, 1, {"qwen3.5": case}) == {"qwen3.5": [{"fused": sorted(TRITON + RECURRENT), "notices": []}]}
