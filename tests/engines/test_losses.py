"""Each algorithm's loss and gradients in Megatron, against transformers with the formula written out token by token."""

import itertools

import pytest

from tests.support import reference
from tests.support.loss_check import CHANGES, LENGTHS, check


def test_each_loss_matches_its_formula_and_each_setting_changes_the_gradient(tiny_model, tmp_path):
    outcomes = check(tiny_model, tmp_path, 2, list(CHANGES))
    for one, other in itertools.combinations(outcomes, 2):
        assert reference.relative_error(outcomes[one][1], outcomes[other][1]) > 0.01, (one, other)
    sums = {name: outcome[0] for name, outcome in outcomes.items()}
    # Answers without a gradient are still measured, but with no backward pass.
    assert [sums[name]["forward_only"] for name in ("grpo", "kl", "masked", "sft")] == [2, 0, 3, 0]
    assert sums["masked"]["response_tokens"] == sum(LENGTHS) and 0 < sums["importance"]["capped_share"] < sum(LENGTHS)
    assert sums["masked"]["prob_error"] == pytest.approx(sums["kl"]["prob_error"])


@pytest.mark.parametrize(
    "layout", [{"train.tp": 2, "train.pp": 2}, pytest.param({"train.tp": 2, "train.cp": 2}, marks=pytest.mark.full)]
)
def test_every_algorithm_inherits_the_parallelism(tiny_model, tmp_path, layout):
    check(tiny_model, tmp_path, 4, ["masked sequence", "sft", "distillation", "loss mask"], layout)


def test_a_dense_student_learns_from_a_teacher_with_parallel_experts(tiny_model, tmp_path):
    check(tiny_model, tmp_path, 2, ["distillation"], {"train.ep": 2, "train.cp": 2}, "qwen3_moe")


@pytest.mark.full
def test_answers_without_a_gradient_are_left_out_under_parallel_experts(tiny_model, tmp_path):
    outcomes = check(tiny_model, tmp_path, 4, ["grpo", "masked"], {"train.ep": 2, "train.pp": 2}, family="qwen3_moe")
    assert [sums["forward_only"] for sums, _ in outcomes.values()] == [2, 3]
