"""Partial rollouts with real vLLM and real training."""

import itertools

import pytest

from tests.support import games, tiny
from tests.support.harness import copy_checkpoints
from tests.support.hooks import at, record_samples, signal_every_process, stop_with_scores_outstanding
from trainer.core.attempt import EXIT_STOPPED
from trainer.rollout.engine import Generation, Request, Sampling

PARTIAL = {
    "algorithm": {"prompts_per_step": 3, "samples_per_prompt": 3, "updates_per_step": 2, "kl_coef": 0.05},
    "rollout": {"partial": True, "max_new_tokens": 48, "stop": list("012345")},
    "train": {"steps": 4, "lr": 3e-3},
    "eval": {"every_steps": 0},
    "log.samples": "all",
}
UNEVEN_REWARD = "def compute_score(solution_str, **unused):\n    return len(solution_str) % 3 == 0\n"


def trained(attempt):
    return [
        sample
        for rank in range(len(attempt.processes))
        for some in attempt.recorded("samples", rank)
        for sample in some
    ]


def responses(run):
    """Return what each step has trained on, whichever rank has generated it."""
    fields = ("id", "row", "response", "lag")
    return sorted((name[:12], *map(row.get, fields)) for name, rows in run.samples().items() for row in rows)


def check_metrics(run):
    rows = [row for row in run.metrics() if row["step"]]
    assert any(0 < row["train/stale_share"] < 1 and row["train/lag_error"] > 1.01 for row in rows)
    assert all(row["train/stale_share"] == 1 or 1 <= row["train/prob_error"] < 1.001 for row in rows)


def test_unfinished_responses_survive_a_stop_and_another_number_of_ranks_trains_on_the_same(new_run):
    whole, stopped = new_run(PARTIAL), new_run(PARTIAL)
    whole.go(2)
    check_metrics(whole)
    assert len(responses(whole)) == 4 * 9
    stopped.go(2, hook=stop_with_scores_outstanding(2), ends=EXIT_STOPPED)
    assert "step-000001+1" in stopped.checkpoints()
    alone = new_run(PARTIAL)
    copy_checkpoints(stopped, alone, "step-000001+1")
    stopped.go(2)
    stopped.assert_equals(whole)
    alone.go(1)
    assert responses(alone) == responses(whole)


def continue_across_a_stop_string(job):
    prompt = [tiny.BOS, 20, 21, 22]
    with job.generating() as engine:

        def reply(written, stop=(), declared=True):
            sampling = Sampling(0.0, 8 - len(written), stop=stop)
            request = Request(0, prompt + written, 0, sampling, written_tokens=len(written) * declared)
            return [(each.tokens, each.truncated) for each in Generation(engine, [request], lambda: True)]

        [(whole, _)] = reply([])
        stop = ("".join(tiny.VOCABULARY[token] for token in whole[:3]),)
        return whole, reply(whole[:2], stop), reply(whole[:2], stop, declared=False)


def test_a_stop_string_is_found_across_a_cut(new_run):
    [(whole, continued, as_prompt)] = new_run(PARTIAL).go(body=continue_across_a_stop_string).results()
    assert continued == [(whole[2:3], False)] != as_prompt


@pytest.mark.full
def test_episodes_go_on_across_steps_and_resume_exactly(new_run, tmp_path):
    game = {"environment": games.write(tmp_path, games.COUNT, "Count"), "reward": "none", "eval.every_steps": 2}
    changes = PARTIAL | game | {"rollout.max_new_tokens": 16, "rollout.max_turns": 12, "rollout.lock_step": True}
    whole, stopped = new_run(changes), new_run(changes)
    whole.go(2)
    check_metrics(whole)
    stopped.go(2, hook=at("generate", 2, signal_every_process), ends=EXIT_STOPPED)
    stopped.go(2)
    stopped.assert_equals(whole)


@pytest.mark.full
def test_kept_sets_and_routes_are_carried_with_dynamic_sampling_on_a_replica_of_two(new_run, tiny_model, tmp_path):
    changes = PARTIAL | {
        "model.path": tiny_model("qwen3_moe"),
        "reward": tiny.make_reward(tmp_path / "reward.py", UNEVEN_REWARD),
        "algorithm.dynamic_sampling": True,
        "rollout.tp": 2,
        "rollout.top_k": 30,
        "train.routing_replay": "vllm",
    }
    whole, stopped = new_run(changes), new_run(changes)
    samples = trained(whole.go(2, hook=record_samples))
    check_metrics(whole)
    assert all(len(each.routes) == len(each) and len(each.kept.sizes) == len(each.response) for each in samples)
    stopped.go(2, hook=at("train", 2, signal_every_process), ends=EXIT_STOPPED)
    stopped.go(2)
    stopped.assert_equals(whole)


@pytest.mark.full
def test_a_fork_continues_the_started_responses_only_if_it_generates_alike(new_run):
    source = new_run(PARTIAL | {"checkpoint.keep": 9})
    source.go()
    alike, other = (new_run(PARTIAL | changes) for changes in ({}, {"rollout.temperature": 0.9}))
    for run in (alike, other):
        copy_checkpoints(source, run, "step-000002", folder="fork")
    assert "are left out" not in alike.go().notices
    assert responses(alike) == list(itertools.dropwhile(lambda each: each[0] < "train-000003", responses(source)))
    assert "rollout.temperature differs from the forked run, so the 9 responses" in other.go().notices
