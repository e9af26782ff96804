"""Agents with real vLLM and real training: branches, layouts, and stops within an episode."""

import itertools
import re
from pathlib import Path

import pytest
import torch

from tests.support import reference, services, tiny
from tests.support.games import SHORT, episodes_of
from tests.support.hooks import at, record_samples, signal_every_process, stop_in_turn
from trainer.core.attempt import EXIT_STOPPED

AGENTS = Path(__file__).parents[1] / "support/agents"
BRANCHING = SHORT | {"agent": f"{AGENTS}/branching.py:run", "reward": "none", "rollout.lock_step": True}
REPLAYS = {"train.routing_replay": "vllm", "rollout.top_k": 20}
full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen3", 1, {}),
        pytest.param("qwen3_moe", 2, REPLAYS | {"rollout.tp": 2, "algorithm.dynamic_sampling": True}, marks=full),
        pytest.param("qwen3", 2, {"rollout.gpus": 1, "algorithm.average": "sequence"}, marks=full),
    ],
    ids=["one rank", "replay, tp and dynamic sampling", "one step off"],
)
def test_a_run_with_branches_that_is_stopped_equals_its_twin_bit_for_bit(new_run, tiny_model, family, ranks, changes):
    folder = tiny_model(family)
    whole, broken = (new_run(BRANCHING | changes | {"model.path": folder}) for _ in range(2))
    first_update = whole.go(ranks, hook=record_samples).recorded("samples")[0]
    broken.go(ranks, hook=stop_in_turn(2), ends=EXIT_STOPPED)
    if "rollout.gpus" not in changes:  # this stop is between two updates, so the checkpoint holds the branches
        assert " finished and " in broken.go(ranks, hook=at("train", 2, signal_every_process), ends=EXIT_STOPPED).log
    broken.go(ranks)
    broken.assert_equals(whole)

    model, sequences = reference.load(folder), list(itertools.chain(*(each.sequences() for each in first_update)))
    assert len(sequences) > len(first_update)
    for sample in sequences if not changes else ():
        errors = torch.tensor(sample.rollout_logprobs) - reference.logprobs(model, sample, 1.0).detach()
        assert errors[sample.target_positions].abs().max() < 1e-4
    for step, row in enumerate(whole.metrics()[1:], 1):
        records = [each for (name, _), each in episodes_of(whole).items() if name.startswith(f"train-{step:06}")]
        branches = sum(each.get("branches", 1) for each in records) / len(records)
        assert row["train/prob_error"] < 1.001 and (row["train/turns"], row["train/ended/done"]) == (4, 1)
        assert row["train/branches"] == pytest.approx(branches) and branches > 1.5
        assert row["train/prefix_break_share"] == pytest.approx((branches - 1) / 3)
        assert changes or row["train/response_tokens"] == sum(each["length"] for each in records)


def test_the_job_names_only_the_columns_that_the_agent_does_not_take(new_run, tmp_path):
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"seed": seed, "note": "unused"} for seed in range(3)])
    log = new_run(BRANCHING | {"data": {"train": rows, "eval": rows}, "train.steps": 1}).go().log
    assert re.findall(r"reach neither the model nor a reward: (.*) \(first", log) == ["`note`"] * 2


@full
def test_a_model_learns_a_game_through_an_agent_although_its_judge_dies_once(new_run, tmp_path):
    judge = services.judge(tmp_path, dies_at=500, deaths=1)
    by_digits = "sum(map(str.isdigit, text)) / max(len(text), 1)"
    (tmp_path / "judge.py").write_text(services.SERVER.replace(by_digits, "float(text[0] == text[2:])"))
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"secret": secret} for secret in range(1, 5)])
    changes = {
        "agent": f"{AGENTS}/guess.py:run",
        "services": {"judge": judge},
        "reward": "none",
        "data": {"train": rows, "eval": rows},
        "algorithm": {"prompts_per_step": 4, "samples_per_prompt": 12},
        "rollout": {"max_new_tokens": 1},
        "train": {"steps": 50, "lr": 5e-4},
        "eval.every_steps": 50,
        "checkpoint.every_steps": 0,
    }
    attempt = (run := new_run(changes)).start()
    assert attempt.finish(timeout=1800) == [0]
    first, *steps = run.metrics()
    print([round(row["train/reward"], 2) for row in steps], steps[-1]["eval/reward"])
    assert first["eval/reward"] <= 0.25 and steps[-1]["eval/reward"] > 0.7  # the blind rate is a quarter
    assert all(1 <= row["train/prob_error"] < 1.001 and row["train/branches"] == 1 for row in steps)
    assert "is restarted (1 of 3)" in attempt.notices and not any(row["train/reward_faults"] for row in steps)
    assert attempt.log.count("its calls set temperature") == 1 and not services.processes(tmp_path)
