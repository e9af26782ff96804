"""reasoning-gym's generators as sources."""

import json
import shutil

import pytest

from tests.support.stopped import StoppedMixture
from trainer import rewards
from trainer.core.errors import UserError
from trainer.data import generated, open_sources

pytest.importorskip("reasoning_gym")
SMALL = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1, "allow_parentheses": False}


def puzzles(name, split, count, **arguments):
    return [json.loads(row["reasoning_gym"])["item"] for row in generated.rows(name, arguments, split, count)]


def score(row, text):
    return rewards.call(rewards.load("reasoning_gym"), {"solution_str": text, "extra_info": row})


def test_no_puzzle_is_in_both_splits_in_any_wording_even_when_they_use_up_the_generator():
    training, held_out = (puzzles("basic_arithmetic", split, 10**6, **SMALL) for split in ("train", "eval"))
    expressions = [{item["metadata"]["expression"] for item in items} for items in (training, held_out)]
    assert len(expressions[1]) > 10 and not expressions[0] & expressions[1]
    wider = puzzles("basic_arithmetic", "train", 500, **SMALL | {"max_terms": 3})
    questions = [item["question"] for item in training + held_out]
    assert len(set(questions)) == len(questions) and not {i["question"] for i in wider} & {
        i["question"] for i in held_out
    }


def test_only_a_full_score_in_the_last_answer_after_the_reasoning_is_correct():
    (row,) = generated.rows("spell_backward", {}, "train", 1)
    right = f"<answer>{row['ground_truth']}</answer>"
    assert score(row, f"<think><answer>no</answer></think> {right}").correct
    assert [score(row, text).reward for text in (f"<think>{right}", row["ground_truth"])] == [0, 0]
    partial = score(row, f"<answer>{row['ground_truth'][:-1]}#</answer>")
    assert 0 < partial.reward < 1 and not partial.correct


@pytest.mark.parametrize("name", ["spiral_matrix", "string_insertion", "binary_matrix", "simple_integration"])
def test_a_scorer_does_not_run_the_answer_as_python(name, tmp_path):
    (row,) = generated.rows(name, {}, "train", 1)
    assert score(row, f"<answer>{row['ground_truth']}</answer>").correct
    assert not score(row, f"<answer>[open({str(tmp_path / 'written')!r}, 'w').close()]</answer>").correct
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [("countdwn", {}, "did you mean countdown?"), ("countdown", {"max_number": 4}, "did you mean max_numbers?")],
)
def test_a_misspelt_generator_or_argument_is_named(name, arguments, message):
    with pytest.raises(UserError, match=message):
        next(generated.rows(name, arguments, "train", 1))


@pytest.mark.full
def test_a_run_keeps_its_generated_rows_and_is_evaluated_on_others(user):
    arguments = ["data.train=reasoning-gym:chain_sum", "data.train.chain_sum.generator_kwargs.max_terms=2"]
    run = StoppedMixture(user, *arguments, "data.train.chain_sum.rows=30")
    shutil.rmtree(user.folder / "runs/.data")
    config, pinned = run.config, run.inputs.data_files(run.config)
    (training,), (held_out,) = (open_sources(config, split, pinned=pinned).datasets for split in ("train", "eval"))
    assert (len(training), len(held_out)) == (30, 200) and not list(user.folder.glob("runs/.data/*.jsonl"))
    row = held_out[0]
    assert row.messages[0]["content"].endswith("between <answer> and </answer>.") and row.data_source == "chain_sum"
    assert json.loads(row.extra_info["reasoning_gym"])["arguments"] == {"max_terms": 2}
    assert (
        config.views[1].reward == "reasoning_gym"
        and score(row.extra_info, f"<answer>{row.ground_truth}</answer>").correct
    )
