"""Every family's loss and gradients under every parallelism, against transformers and PEFT."""

import gc

import pytest

from tests.support.bare import each_case
from tests.support.gradient_check import (
    DENSE,
    RECURRENT,
    ROUTED,
    gradients_after_an_update,
    make_samples,
    problems,
    settings_of,
)

ALONE = ["dp2", "tp2", "tp2 nosp", "pp2", "pp2 last2", "cp2", "ep2", "ep2 allgather", "dp2 recompute host"]
TOGETHER = [
    *("tp2 pp2 recompute", "tp2 cp2", "tp2 dp2 overlap", "pp2 cp2", "pp2 dp2", "cp2 dp2", "cp4", "pp4", "tp2 nosp cp2"),
    *("ep4 frozen", "ep2 dp4 overlap", "tp2 ep4", "tp2 ep2 pp2 allgather", "cp2 ep2 pp2 recompute", "tp2 cp2 ep4"),
    *("pp2 dp2 overlap", "cp2 ep2 pp2 allgather recompute lora overlap"),
]
ADAPTED = ["tp2 pp2 recompute lora", "tp2 nosp cp2 lora some", "tp2 ep2 dp2 lora", "pp2 ep2 allgather lora experts"]
HALF = ["tp2 pp2 host bf16", "cp2 ep2 dp2 bf16", "tp2 cp2 lora bf16"]
EVERYDAY = {
    "llama": ["tp2 nosp cp2", "tp2 nosp cp2 lora some", "tp2 pp2 host bf16"],
    "qwen2": ["tp2 dp2 overlap", "tp2 cp2 lora bf16"],
    "qwen3": ["pp4", "tp2 pp2 host bf16"],
    "gemma3": ["tp2 pp2 recompute", "tp2 pp2 recompute lora", "tp2 pp2 host bf16"],
    "qwen3_moe": ["tp2 ep2 pp2 allgather", "ep4 frozen", "cp2 ep2 dp2 bf16"],
    "deepseek_v3": ["tp2 cp2 ep4", "tp2 ep2 dp2 lora", "tp2 pp2 host bf16"],
    "glm4_moe": ["tp2 cp2 ep4"],
    "glm4_moe_lite": ["tp2 ep2 pp2 allgather"],
    "kimi_k2": ["tp2 ep2 dp2 lora"],
    "gpt_oss": ["cp2 ep2 pp2 recompute", "tp2 ep2 dp2 lora", "cp2 ep2 dp2 bf16"],
    "qwen3_5_text": ["tp2 nosp dp2", "tp2 pp2 recompute lora", "tp2 pp2 host bf16"],
    "qwen3_5_moe": ["tp2 ep2 pp2 allgather", "tp2 ep2 dp2 lora"],
}


def applies(family, layout):
    words = layout.split()
    if family in RECURRENT and any(word.startswith("cp") for word in words):
        return False
    if family in ROUTED:
        return "nosp" not in words
    return not any(word.startswith("ep") for word in words)


def check(tiny_model, folder, ranks, cases):
    cases = [settings_of(tiny_model, family, layout, folder) for family, layout in cases if applies(family, layout)]
    results = each_case(folder, ranks, gradients_after_an_update, cases)
    found = [problems(settings, result) for settings, result in zip(cases, results, strict=True)]
    assert {name: error for each in found for name, error in each.items()} == {}


@pytest.mark.parametrize("family", DENSE + ROUTED)
def test_gradients_equal_transformers_in_mixed_layouts(tiny_model, tmp_path, family):
    check(tiny_model, tmp_path, 4, [(family, layout) for layout in EVERYDAY[family]])


@pytest.mark.full
@pytest.mark.parametrize("family", DENSE + ROUTED)
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(1, ["dp1", "dp1 lora"]), (2, ALONE), (4, TOGETHER), (4, ADAPTED), (4, HALF)],
    ids=["one rank", "each alone", "together", "lora", "bfloat16"],
)
def test_gradients_equal_transformers_in_every_layout(tiny_model, tmp_path, family, ranks, layouts):
    check(tiny_model, tmp_path, ranks, [(family, layout) for layout in layouts])


def reduces_after_a_pass_without_gradients(bare):
    gc.disable()  # or it might close what the pass has left open
    bare.learner.compute_old_logprobs(make_samples()[bare.world.rank :: 2])
    return {group.is_last_microbatch for group in bare.policy._ddp.bucket_groups}


def test_a_pipeline_without_gradients_does_not_leave_their_reduction_turned_off(tiny_model, tmp_path):
    """The garbage collector would turn it on again in the middle of a later pass, on one rank only."""
    settings = settings_of(tiny_model, "qwen3", "pp2 overlap", tmp_path)
    assert each_case(tmp_path, 2, reduces_after_a_pass_without_gradients, [settings]) == [({True}, {True})]
