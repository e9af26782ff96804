"""DAPO, SFT and distillation as whole runs: what they count, and that a stop anywhere changes nothing."""

import functools
import sys

import pytest

from tests.support import tiny
from tests.support.harness import record, when_built
from tests.support.hooks import (
    around_learner,
    at,
    count_work,
    signal_self,
    stop_with_scores_outstanding,
    together,
)
from trainer.core.attempt import EXIT_STOPPED
from trainer.records import catalog

NO_EVAL = {"data.eval": None, "eval": {}}


def watch_updates():
    @when_built
    def _(job):
        def update(original, samples, lr):
            record("trained", [(job.worker.state.step, each.id, each.row, each.advantage) for each in samples])
            return original(samples, lr)

        around_learner(job, update=update)


def trained(run, ranks):
    parts = (part for attempt in run.attempts for rank in range(ranks) for part in attempt.recorded("trained", rank))
    return sorted(item for part in parts for item in part)


def test_dynamic_sampling_fills_the_batch_alike_on_any_ranks_and_across_stops(new_run, dapo):
    whole, broken, alone = (new_run(dapo) for _ in range(3))
    whole.go(2, hook=watch_updates)
    alone.go(1, hook=watch_updates)
    stops = {
        "step-000000+3": stop_with_scores_outstanding(1, 2),
        "step-000001+4": at("generate", 2, signal_self, 3),
        "step-000001+7": at("train", 2, signal_self),
    }
    for checkpoint, hook in stops.items():
        broken.go(2, hook=together(hook, count_work, watch_updates), ends=EXIT_STOPPED)
        assert broken.checkpoints()[-1] == checkpoint
    broken.go(2, hook=together(count_work, watch_updates))

    broken.assert_equals(whole)
    work = [item for attempt in broken.attempts for item in attempt.recorded("work")]
    assert len(work) == len(set(work)) == 2 * (3 + 2)
    assert trained(whole, 2) == trained(broken, 2) == trained(alone, 1)
    assert [row for _, id, row, _ in trained(whole, 2) if id % 6 == 0] == [2, 5, 8, 11, 2, 5]
    names = ("rounds", "prompts", "discarded_prompts", "all_right_prompts")
    for row in whole.metrics():
        assert [row[f"train/{name}"] for name in names] == [3, 3, 6, 3]
        assert row["train/all_wrong_prompts"] >= 3 and row["train/generated_tokens"] > 2 * row["train/response_tokens"]
        assert 0 < row["train/overlong_penalty"] < 1 and 1 <= row["train/prob_error"] < 1.001


@pytest.mark.full
def test_at_the_last_round_a_step_trains_on_what_it_has(new_run, dapo):
    run = new_run(dapo | {"algorithm.max_rounds": 2, "algorithm.prompts_per_round": 2, "train.steps": 1})
    run.go(2, hook=watch_updates)
    assert [(id, row) for _, id, row, _ in trained(run, 2)] == [(id, 2) for id in range(6)]
    assert (run.metrics()[0]["train/prompts"], run.metrics()[0]["train/rounds"]) == (1, 2)


def test_rewards_that_never_differ_stop_the_run_and_a_resume_counts_what_was_discarded(new_run, dapo, tmp_path):
    reward = tiny.make_reward(
        tmp_path / "reward.py", tiny.MIXED_REWARD.replace("sum(map(ord, solution_str)) % 3 - 1", "0")
    )
    run = new_run(dapo | {"reward": reward, "algorithm.max_rounds": 2, "train.steps": 1})
    failure = run.go(2, ends=1).note("failure")
    assert (
        failure["cause"] == "no_signal" and "6 prompts, 2 had only rewards above 0 and 4 had none" in failure["error"]
    )
    assert catalog.read_manifest(run.dir / "checkpoints/step-000000+4")["state"]["position"] == 6

    tiny.make_reward(tmp_path / "reward.py", tiny.MIXED_REWARD)
    run.go(2, hook=watch_updates, changes={"algorithm.max_rounds": 3})
    assert [row for _, id, row, _ in trained(run, 2) if id % 6 == 0] == [8, 11, 2]
    assert (run.metrics()[0]["train/discarded_prompts"], run.metrics()[0]["train/rounds"]) == (6 + 6, 5)


def without_vllm():
    for name in [name for name in sys.modules if name.startswith(("vllm", "trainer.rollout.vllm.engine"))]:
        sys.modules[name] = None


def sft(folder):
    turns = [("user", "{n}?"), ("assistant", "a{n}"), ("user", "more"), ("assistant", "b")]
    rows = [{"messages": [{"role": r, "content": c.format(n=n)} for r, c in turns]} for n in range(10)]
    rows.append({"messages": [{"role": "user", "content": "x" * 99}, {"role": "assistant", "content": "y"}]})
    data = tiny.make_data(folder / "chats.jsonl", rows)
    algorithm = {"name": "sft", "prompts_per_step": 5, "updates_per_step": 2}
    return {
        "algorithm": algorithm,
        "data": {"train": data, "eval": data, "max_tokens": 50},
        "rollout": {},
        "reward": "math",
    }


def test_sft_trains_on_the_assistants_tokens_without_vllm_and_resumes_exactly(new_run, tmp_path):
    whole, broken = (new_run(sft(tmp_path)) for _ in range(2))
    whole.go(2, hook=without_vllm)
    for hook in (at("read", 2, signal_self), at("train", 3, signal_self)):
        broken.go(2, hook=hook, ends=EXIT_STOPPED)
    broken.go(2)
    broken.assert_equals(whole)
    first, *rows = whole.metrics()
    assert rows[-1]["eval/loss"] == rows[-1]["eval/chats/loss"] < first["eval/loss"] / 2
    assert {row["train/response_tokens"] for row in rows} == {5 * len(["a", "n", "<end>", "b", "<end>"])}
    assert first["eval/skipped_prompts"] == 1 and sum(row["train/skipped_prompts"] for row in rows) >= 2


def who_holds_memory(phase, job):
    parts = (job.placement.teacher.weights, job.policy.weights, job.policy.optimizer_state)
    record(
        "holders",
        (phase, *(part.resident_bytes > 0 for part in parts), not job.placement.engine.llm.llm_engine.is_sleeping()),
    )


def test_distillation_takes_turns_and_resumes_exactly(new_run, tiny_model):
    algorithm = {"name": "distillation", "prompts_per_step": 8, "updates_per_step": 2}
    teacher = {"path": tiny_model("qwen3", seed=1, num_hidden_layers=3), "top_k": 16}
    changes = NO_EVAL | {"algorithm": algorithm, "teacher": teacher, "reward": "math", "train.steps": 3}
    whole, broken = (new_run(changes) for _ in range(2))
    watch = [at(phase, 2, functools.partial(who_holds_memory, phase)) for phase in ("generate", "teach", "train")]
    assert whole.go(2, hook=together(*watch)).recorded("holders") == [
        ("generate", False, False, False, True),
        ("teach", True, False, False, False),
        ("train", False, True, True, False),
    ]
    broken.go(2, hook=at("train", 2, signal_self), ends=EXIT_STOPPED)
    broken.go(2)
    broken.assert_equals(whole)
    assert all(row["train/loss"] > 0 and 1 <= row["train/prob_error"] < 1.001 for row in whole.metrics())


@pytest.mark.parametrize(
    "changes", [{"algorithm.updates_per_step": 1}, {"algorithm.prompts_per_step": 3, "algorithm.updates_per_step": 5}]
)
@pytest.mark.full
def test_the_rate_that_is_logged_is_that_of_every_update_whatever_the_batch(new_run, unbroken, changes):
    run = new_run(NO_EVAL | changes)
    rates = run.go(hook=watch_rates).recorded("rates")
    expected = [row["train/lr"] for row in unbroken(2).metrics()[1:]]
    assert [row["train/lr"] for row in run.metrics()] == expected
    assert rates == [{rate} for rate in expected for _ in range(changes["algorithm.updates_per_step"])]


def watch_rates():
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(lambda adam, *_: record("rates", {group["lr"] for group in adam.param_groups}))
