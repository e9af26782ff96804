"""Each algorithm's loss and gradients in Megatron, against transformers with the formula written out token by token."""

import itertools

import pytest

from tests.support import reference
from tests.support.loss_check import ADVANTAGES, CHANGES, LENGTHS, check


def test_each_loss_matches_its_formula_and_each_setting_changes_the_gradient(tiny_model, tmp_path):
    outcomes = check(tiny_model, tmp_path, 2, list(CHANGES))
    for one, other in itertools.combinations(outcomes, 2):
        assert reference.relative_error(outcomes[one][1], outcomes[other][1]) > 0.01, (one, other)
    sums = {name: outcome[0] for name, outcome in outcomes.items()}
    # Answers without a gradient are still measured, but with no backward pass.
    assert [sums[name]["forward_only"] for name in ("grpo", "kl", "masked", "sft")] == [2, 0, 3, 0]
    assert sums["masked"]["response_tokens"] == sum(LENGTHS) and 0 < sums["importance"]["capped_share"] < sum(LENGTHS)
    assert sums["masked"]["prob_error"] == pytest.approx(sums["kl"]["prob_error"])
    # Each trust region and each mask acts on some tokens and not on others.
    with_advantage = sum(length for length, advantage in zip(LENGTHS, ADVANTAGES, strict=True) if advantage)
    assert all(0 < sums[name]["clipped_share"] < with_advantage for name in ("gspo", "cispo", "dppo")), sums
    assert all(0 < sums[f"{name} mask"]["masked_share"] < sum(LENGTHS) for name in ("token", "sequence", "product"))
    own = sums["own"]
    assert (own["forward_only"], own["loss/samples"], own["loss_entries/samples"]) == (0, len(LENGTHS), len(LENGTHS))
    assert (own["loss/kl"], own["loss_entries/kl"]) == (2 * sum(LENGTHS), sum(LENGTHS))


EVERYTHING_AT_ONCE = ["gspo, top-k, entropy and a loss mask", "own with top-k and a loss mask"]


@pytest.mark.parametrize(
    "layout", [{"train.tp": 2, "train.pp": 2}, pytest.param({"train.tp": 2, "train.cp": 2}, marks=pytest.mark.full)]
)
def test_every_algorithm_inherits_the_parallelism(tiny_model, tmp_path, layout):
    check(tiny_model, tmp_path, 4, ["masked sequence", "sft", "distillation", "loss mask", *EVERYTHING_AT_ONCE], layout)


@pytest.mark.parametrize("layout", [{"train.cp": 2}, {"train.backend": "fsdp"}], ids=str)
def test_a_loss_over_whole_samples_has_the_same_gradient_when_they_are_split(tiny_model, tmp_path, layout):
    check(tiny_model, tmp_path, 2, ["gspo", *EVERYTHING_AT_ONCE], layout)


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"train.tp": 2, "train.cp": 2}, {"train.pp": 2, "train.cp": 2}], ids=str)
def test_every_policy_loss_has_the_same_gradient_in_every_layout(tiny_model, tmp_path, layout):
    names = ["gspo", "cispo", "sapo", "dppo", "dr. grpo", "entropy", "token mask", "sequence mask", "product mask"]
    check(tiny_model, tmp_path, 4, names, layout)


def test_a_dense_student_learns_from_a_teacher_with_parallel_experts(tiny_model, tmp_path):
    check(tiny_model, tmp_path, 2, ["distillation"], {"train.ep": 2, "train.cp": 2}, "qwen3_moe")


@pytest.mark.full
def test_answers_without_a_gradient_are_left_out_under_parallel_experts(tiny_model, tmp_path):
    outcomes = check(tiny_model, tmp_path, 4, ["grpo", "masked"], {"train.ep": 2, "train.pp": 2}, family="qwen3_moe")
    assert [sums["forward_only"] for sums, _ in outcomes.values()] == [2, 3]
