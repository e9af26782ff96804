"""The gradients of the models that take images, against transformers', on both back ends."""

import functools

import pytest

from tests.support import gradient_check
from tests.support.bare import each_case
from tests.support.pictured import make_samples

WORDS = {
    "frozen": {"train.freeze_vision": True},
    "alone": {"train.micro_batch_tokens": 1},
    "fsdp": {"train.backend": "fsdp"},
}
LAYOUTS = {
    "one rank": (1, {"qwen2_5_vl": ["dp1", "dp1 frozen"], "qwen3_vl": ["dp1", "fsdp"], "qwen3_5_moe_vl": ["dp1"]}),
    "tensor and pipeline": (
        4,
        {"qwen2_5_vl": ["tp2 pp2 recompute", "tp2 pp2 frozen"], "qwen3_vl_moe": ["tp2 ep2 pp2 recompute"]},
    ),
    "full: Qwen2.5-VL": (4, {"qwen2_5_vl": ["tp2 nosp cp2", "tp2 cp2", "dp4 overlap", "tp2 dp2 bf16"]}),
    "full: one rank": (
        1,
        {
            "qwen3_vl": ["alone", "recompute frozen", "lora"],
            "qwen3_vl_moe": ["dp1", "alone"],
            "qwen3_5_vl": ["dp1", "alone"],
            "qwen3_5_moe_vl": ["alone"],
        },
    ),
    "full: two ranks": (
        2,
        {
            "qwen3_vl": [
                *("tp2", "tp2 nosp recompute", "cp2 recompute", "pp2", "dp2 overlap recompute"),
                *("tp2 recompute lora", "tp2 bf16"),
            ],
            "qwen3_vl_moe": ["tp2 ep2", "ep2 cp2 allgather", "ep2 lora"],
            "qwen3_5_vl": ["tp2", "tp2 nosp recompute", "pp2 frozen", "tp2 lora"],
            "qwen3_5_moe_vl": ["tp2 ep2 recompute", "pp2", "ep2 lora"],
        },
    ),
    "full: four ranks": (4, {"qwen3_vl": ["tp2 cp2 recompute", "tp2 nosp cp2"]}),
    "full: FSDP": (
        2,
        {
            "qwen3_vl": ["fsdp recompute", "fsdp alone frozen", "fsdp tp2", "fsdp lora", "fsdp bf16"],
            "qwen3_vl_moe": ["fsdp alone", "fsdp tp2"],
            "qwen3_5_vl": ["fsdp", "fsdp lora"],
            "qwen3_5_moe_vl": ["fsdp recompute", "fsdp tp2"],
        },
    ),
}


def settings_of(tiny_model, family, layout, folder):
    def model(family, num_hidden_layers, **sizes):  # deepstack needs the three layers that those models have
        return tiny_model(family, **sizes | ({} if "qwen3_vl" in family else {"num_hidden_layers": num_hidden_layers}))

    shared = " ".join(word for word in layout.split() if word not in WORDS)
    settings = gradient_check.settings_of(model, family, shared, folder)
    for word in layout.split():
        settings |= WORDS.get(word, {})
    return settings | {"name": f"{family} {layout}", "model.vision": "always"}


@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=[pytest.mark.full] * name.startswith("full")) for name in LAYOUTS]
)
def test_gradients_equal_transformers(tiny_model, tmp_path, group):
    ranks, layouts = LAYOUTS[group]
    cases = [settings_of(tiny_model, family, layout, tmp_path) for family in layouts for layout in layouts[family]]
    body = functools.partial(gradient_check.gradients_after_an_update, make_samples=make_samples)
    problems = {}
    for case, results in zip(cases, each_case(tmp_path, ranks, body, cases), strict=True):
        tower = [values for name, values in gradient_check.assembled(results).items() if name.startswith("visual.")]
        assert bool(tower) == case.keys().isdisjoint({"train.freeze_vision", "lora.rank"}), case["name"]
        assert all(gradient.any() for gradient in tower), case["name"]
        problems |= gradient_check.problems(case, results, make_samples)
    assert problems == {}
