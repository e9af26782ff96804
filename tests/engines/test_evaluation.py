"""Evaluation: its figures, that it leaves training alone, the best checkpoints, and checkpoints used on their own."""

import shutil
import statistics

import pytest

from tests.support import tiny
from tests.support.harness import fork_server, tensors_in
from trainer.evaluation import Response, response_metrics
from trainer.rewards import Score


def test_figures_are_right_for_each_source_under_a_reward_of_plus_or_minus_one():
    marks = {0: [(2, 1), (4, -1)], 1: [(9, -1), (5, -1)]}
    answers = [Response("a", row, n, n == 9, Score(reward)) for row in marks for n, reward in marks[row]]
    # Paid for its format alone, and a fault.
    answers += [Response("b/c", 2, 7, False, Score(0.1, {"acc": 0.0, "pred": "x"})), Response("b/c", 2, 3, False, None)]
    figures = response_metrics(answers, 2)
    assert {key.removeprefix("eval/a/"): value for key, value in figures.items() if key.startswith("eval/a/")} == {
        "reward": -0.5,
        "accuracy": 0.25,
        "mean@2": 0.25,
        "pass@2": 0.5,
        "response_length": 5,
        "response_length_min": 2,
        "response_length_max": 9,
        "response_length_std": pytest.approx(6.5**0.5),
        "response_length_right": 2,
        "response_length_wrong": 6,
        "truncated_share": 0.25,
        "reward_faults": 0,
    }
    assert (figures["eval/b/c/mean@2"], figures["eval/b/c/reward"], figures["eval/b/c/reward/acc"]) == (0, 0.1, 0)
    assert "eval/b/c/response_length_right" not in figures and figures["eval/b/c/response_length_wrong"] == 7
    assert (figures["eval/mean@2"], figures["eval/pass@2"], figures["eval/reward_faults"]) == (1 / 6, 1 / 3, 1)


VERL = """
import asyncio
from helper import digits

async def compute_score(data_source, solution_str, ground_truth, extra_info, least):
    await asyncio.sleep(0)
    right = digits(solution_str) >= least and extra_info["num_turns"] is None
    return {"score": 1.0 if right else -1.0, "acc": right, "length": len(solution_str), "pred": solution_str}
"""


def test_sampled_evaluation_has_its_own_settings_and_leaves_training_as_it_was(new_run, tmp_path):
    (tmp_path / "helper.py").write_text("def digits(text): return sum(map(str.isdigit, text))")
    rows = [{"prompt": f"{n}?" * (1 + 99 * (n == 4)), "data_source": "ab"[n % 2]} for n in range(5)]
    common = {"reward": tiny.make_reward(tmp_path / "verl.py", VERL), "reward_kwargs.least": 2, "train.steps": 3}
    common |= {"data.max_prompt_tokens": 50, "log.samples": 99}
    sampled = {"every_steps": 1, "samples_per_prompt": 3, "temperature": 1.5, "top_p": 0.9, "max_new_tokens": 9}
    run = new_run(common | {"data.eval": tiny.make_data(tmp_path / "held.jsonl", rows), "eval": sampled})
    plain = new_run(common | {"data.eval": None, "eval": {}})
    run.go(2)
    plain.go(2)
    assert [{k: v for k, v in row.items() if "eval/" not in k} for row in run.metrics()[1:]] == plain.metrics()
    assert (run.dir / "hf/model.safetensors").read_bytes() == (plain.dir / "hf/model.safetensors").read_bytes()

    last, samples = run.metrics()[-1], run.samples()["eval-000003.jsonl"]
    assert [sample["row"] for sample in samples] == sorted([0, 1, 2, 3] * 3) and last["eval/skipped_prompts"] == 1
    assert last["eval/response_length_max"] == 9 and len({sample["response"] for sample in samples}) == 12
    for source in "ab":
        own = [sample for sample in samples if sample["data_source"] == source]
        assert last[f"eval/{source}/mean@3"] == statistics.fmean(sample["reward"] > 0 for sample in own)
        assert last[f"eval/{source}/reward/length"] == statistics.fmean(len(s["details"]["pred"]) for s in own)
    assert last["train/reward"] == pytest.approx(2 * last["train/reward/acc"] - 1)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}])
@pytest.mark.full
def test_evaluations_cut_offs_reach_the_engine(new_run, unbroken, narrow):
    run = new_run({"eval": {"only": True, "temperature": 2.0, **narrow}})
    run.go()
    assert run.samples() == {"eval-000000.jsonl": unbroken(1).samples()["eval-000000.jsonl"]}


# The evaluation's answers score by how many rows the run has written, and so by step.
BY_STEP = """
import pathlib
def compute_score(data_source, solution_str, ground_truth, extra_info):
    step = pathlib.Path({metrics!r}).read_text().count("\\n")
    return [0, 3, 9, 1, 7, 2, 4][step] if data_source == "held" else len(solution_str)
"""


def test_the_best_checkpoints_are_kept_across_attempts(new_run, tmp_path):
    changes = {"eval.every_steps": 1, "checkpoint": {"every_steps": 0, "keep": 1, "keep_best": 2}}
    run = new_run(changes | {"data.eval": tiny.make_data(tmp_path / "held.jsonl", 2), "train.schedule": "constant"})
    run.settings["reward"] = tiny.make_reward(tmp_path / "r.py", BY_STEP.format(metrics=str(run.dir / "metrics.jsonl")))
    error = run.go(changes={"checkpoint.best_metric": "eval/held/rewrd"}, ends=2).note("failure")["error"]
    assert error.endswith("no such metric; did you mean eval/held/reward?")
    run.go(changes={"train.steps": 3})
    assert run.checkpoints() == ["step-000001", "step-000002", "step-000003"]
    run.go()
    assert run.checkpoints() == ["step-000002", "step-000004", "step-000006"]


def export(*arguments):
    from trainer.export.__main__ import main

    main(*arguments)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"lora.rank": 2, "train.ep": 2}),
        ("gemma3", {"train.tp": 2, "model.dtype": "bfloat16"}),
        pytest.param("gpt_oss", {"lora.rank": 2}, marks=pytest.mark.full),
        pytest.param("deepseek_v3", {"train.freeze_router": True, "train.pp": 2}, marks=pytest.mark.full),
    ],
)
def test_a_checkpoint_alone_exports_and_evaluates_as_its_run_did(new_run, tiny_model, tmp_path, family, changes):
    changes = changes | {"model.path": tiny_model(family), "train.steps": 2, "train.warmup_steps": 0, "train.lr": 0.02}
    run = new_run(changes)
    config = run.go(2).folder / "config.yaml"
    checkpoint = run.dir / "checkpoints/step-000002"
    process = fork_server().Process(target=export, args=(config, checkpoint, tmp_path / "out"))
    process.start()
    process.join()
    assert process.exitcode == 0
    for ours, theirs in [("out", "hf"), *[("out/adapter", "adapter")] * ("lora.rank" in changes)]:
        found, expected = tensors_in(tmp_path / ours), tensors_in(run.dir / theirs)
        assert found.keys() == expected.keys() and found
        assert [name for name in found if not found[name].equal(expected[name])] == []

    alone = new_run(changes | {"eval.only": True, "from": f"{run.dir}@2"})
    shutil.copytree(checkpoint, alone.dir / "fork" / checkpoint.name)
    alone.go(2)
    assert alone.metrics() == [{key: value for key, value in run.metrics()[-1].items() if "train/" not in key}]
    answers = run.samples()
    assert alone.samples()["eval-000002.jsonl"] == answers["eval-000002.jsonl"] != answers["eval-000000.jsonl"]
