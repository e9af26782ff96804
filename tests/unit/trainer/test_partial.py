"""Partial rollouts, against a scripted engine."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

from launcher.runs import gates
from tests.support.scripted import ROWS, ScriptedRun, one_rank, share_of_threes, watch_phases
from tests.support.scripted_games import Game, GameRun
from trainer.config import budgets
from trainer.core.errors import UserError
from trainer.environments.protocol import EnvironmentFaultError, StepResult
from trainer.rewards.faults import Cause, Fault
from trainer.rollout.slots import SlotTable

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

PARTIAL = {
    "rollout.partial": True,
    "rollout.max_new_tokens": 16,
    "algorithm.samples_per_prompt": 3,
    "train.lr": 0.5,
    "eval.every_steps": 0,
    "checkpoint.every_steps": 0,
}
DYNAMIC = {"algorithm.dynamic_sampling": True}
EPISODES = PARTIAL | {"rollout.max_new_tokens": 5, "rollout.max_turns": 4}


def every_other_row_varies(row, reply):
    return row % 2 and len(reply) % 3


def train(run):
    """Complete a run, and return each step's samples and the weights that the step began with."""
    trainer, steps = run.trainer(), {}
    state, table = trainer.state, trainer.learner.policy.table
    watch_phases(
        trainer, lambda name: name == "train" and steps.setdefault(state.step, (state.batch.samples, table.clone()))
    )
    assert run.attempt(trainer)
    return zip(*steps.values(), strict=True)


@pytest.mark.parametrize("max_lag", [1, 4])
def test_every_prompt_is_trained_on_once_and_each_token_keeps_its_own_logprob(tmp_path, max_lag):
    run = ScriptedRun(tmp_path / "run", PARTIAL | {"train.steps": 8, "rollout.max_lag": max_lag})
    batches, weights = train(run)
    assert sorted(sample.row for batch in batches for sample in batch) == sorted([*range(ROWS)] * 2 * 3)
    for step, (batch, row) in enumerate(zip(batches, run.metrics(), strict=True)):
        assert [(sample.id, sample.group, sample.index) for sample in batch] == [(n, *divmod(n, 3)) for n in range(9)]
        for sample in batch:
            assert sample.truncated == (sample.response[-1] != 0) and 0 not in sample.response[:-1]
            assert len(sample.response) == 16 or not sample.truncated
            pairs = zip(sample.lags, itertools.pairwise([sample.prompt[-1], *sample.response]), strict=True)
            expected = [weights[step - lag][last].log_softmax(-1)[token].item() for lag, (last, token) in pairs]
            assert sample.rollout_logprobs == pytest.approx(expected)
        lags = [lag for sample in batch for lag in sample.lags]
        assert row["train/max_lag"] == max(lags) <= max_lag
        assert row["train/stale_share"] == pytest.approx(np.count_nonzero(lags) / len(lags))
        assert row.get("train/prob_error") == (pytest.approx(1) if 0 in lags else None)
        assert (row["train/lag_error"] > 1.001) == any(lags)
    assert any(len(set(sample.lags)) > 1 for batch in batches for sample in batch)
    assert [row["train/carried_prompts"] for row in run.metrics()[::7]] == [3, 0]


def test_the_gradient_weights_stale_tokens_by_their_capped_importance_ratio(tmp_path):
    changes = {"algorithm.updates_per_step": 1, "train.steps": 3, "train.lr": 20.0}
    batches, weights = train(run := ScriptedRun(tmp_path / "run", PARTIAL | changes))
    table, loss, ratios = weights[2].detach().requires_grad_(), 0, []
    for sample in batches[2]:
        logprobs = table[[sample.prompt[-1], *sample.response[:-1]]].log_softmax(-1)
        logprobs = logprobs[range(len(logprobs)), sample.response]
        ratios += (ratio := (logprobs.detach() - torch.tensor(sample.rollout_logprobs)).exp()).tolist()
        loss -= (ratio.clamp(max=2) * sample.advantage * logprobs).sum()
    (loss / len(ratios)).backward()
    assert min(ratios) < 0.9 and max(ratios) > 2
    assert run.metrics()[2]["train/grad_norm"] == pytest.approx(table.grad.norm().item(), rel=1e-5)


def test_long_tails_take_fewer_decode_steps(tmp_path):
    changes = PARTIAL | {"algorithm.prompts_per_step": 8, "rollout.max_new_tokens": 64, "train.steps": 6}
    costs = []
    for partial in (False, True):
        run = ScriptedRun(tmp_path / str(partial), changes | {"rollout.partial": partial}, lambda row, reply: 0)
        trainer, steps = run.trainer(), itertools.count()
        run.engine.step = lambda step=run.engine.step, steps=steps: (next(steps), step())[1]
        assert run.attempt(trainer)
        taken = next(steps)
        assert sum(row["train/decode_steps"] for row in run.metrics()) == taken
        costs.append(taken / sum(row["train/response_tokens"] for row in run.metrics()))
    assert costs[1] <= 0.6 * costs[0]


@pytest.mark.parametrize(
    ("kind", "changes", "reward"),
    [
        (ScriptedRun, PARTIAL, share_of_threes),
        (ScriptedRun, PARTIAL | DYNAMIC, every_other_row_varies),
        (GameRun, EPISODES, share_of_threes),
    ],
    ids=["grpo", "dynamic sampling", "episodes"],
)
def test_a_run_that_is_stopped_again_and_again_equals_an_unbroken_one(tmp_path, kind, changes, reward):
    changes = changes | {"log.samples": "all", "train.steps": 3}
    whole, run = (kind(tmp_path / name, changes, reward=reward) for name in ("whole", "run"))
    assert whole.attempt()
    for stop_in in itertools.cycle(["score", "train", "generate"]):
        trainer = run.trainer()
        watch_phases(
            trainer, lambda phase, m=trainer.monitor, at=stop_in: phase == at and setattr(m, "stop_requested", 1)
        )
        if run.attempt(trainer):
            break
    assert run.results() == whole.results()
    assert any(row["train/stale_share"] for row in whole.metrics())


def test_dynamic_sampling_keeps_its_surplus_for_later_steps(tmp_path):
    changes = PARTIAL | DYNAMIC | {"train.steps": 8, "rollout.max_lag": 2}
    batches, _ = train(run := ScriptedRun(tmp_path / "run", changes, every_other_row_varies))
    assert all(len(batch) == 9 and all(sample.row % 2 and sample.lags[0] <= 2 for sample in batch) for batch in batches)
    assert all(any(sample.advantage for sample in batch[at : at + 3]) for batch in batches for at in (0, 3, 6))
    rows, state = run.metrics(), run.trainer().state
    left = sum(row["train/prompts"] + row["train/discarded_prompts"] for row in rows)
    assert state.data_position == left + rows[-1]["train/carried_prompts"] == left + len(state.carried) // 3
    assert sum(row["train/all_wrong_prompts"] for row in rows) <= sum(row["train/discarded_prompts"] for row in rows)


def test_an_unfinished_episode_keeps_its_environment_and_its_half_written_turn(tmp_path):
    class Unrepeatable(Game):
        replay = False

        def answer(self, reply, calls):
            return StepResult([{"role": "user", "content": "4"}], 0.25 * reply.count("3"), reply.startswith("3"))

    batches, _ = train(run := GameRun(tmp_path / "run", EPISODES, Unrepeatable))
    assert len(run.instances) == 4 * 9 and all(game.closed for game in run.instances)
    played, split_turns = [], 0
    for sample in itertools.chain(*batches):
        tokens = zip(sample.loss_mask, sample.response, sample.lags, strict=True)
        turns = [[each[1:] for each in turn] for own, turn in itertools.groupby(tokens, lambda each: each[0]) if own]
        assert all(len(turn) == 5 or turn[-1][0] == 0 for turn in turns) and max(map(len, turns)) <= 5
        played.append(["".join(str(token) for token, _ in turn if token) for turn in turns])
        split_turns += sum(turn[0][1] != turn[-1][1] for turn in turns)
    assert split_turns and sorted(played) == sorted(game.replies for game in run.instances)


def test_episodes_that_failed_while_they_waited_are_tried_again_once_the_game_is_mended(tmp_path):
    class Breaks(Game):
        broken = False

        def step(self, reply, calls):
            if self.broken:
                raise EnvironmentFaultError(Fault("it computes for ever", Cause.COMPUTING))
            return super().step(reply, calls)

    run = GameRun(tmp_path / "run", EPISODES, Breaks)
    watch_phases(trainer := run.trainer(), lambda phase: phase == "train" and setattr(Breaks, "broken", True))
    with pytest.raises(UserError, match="failed in every episode"):
        run.attempt(trainer)
    Breaks.broken = False
    assert run.attempt() and not run.metrics()[-1]["train/reward_faults"]


def test_rows_that_fail_at_once_may_fill_a_batch_but_do_not_end_the_run(tmp_path):
    class FailsOnHalf(Game):
        def reset(self):
            if self.row.ground_truth < 6:
                raise EnvironmentFaultError(Fault("it computes for ever", Cause.COMPUTING))
            return super().reset()

    run = GameRun(tmp_path / "run", EPISODES | {"algorithm.prompts_per_round": 12}, FailsOnHalf)
    assert run.attempt()
    faults = [row["train/reward_faults"] for row in run.metrics()]
    assert max(faults) == 9 and sum(faults) == 18


def test_a_gate_on_one_steps_prob_error_is_refused(tmp_path):
    config = ScriptedRun(tmp_path / "run", PARTIAL).config
    gates.check(["max(train/prob_error, 3..4) < 1.1"], config)
    with pytest.raises(UserError, match="some steps generate nothing"):
        gates.check(["train/prob_error@4 < 1.1"], config)


def test_whatever_order_groups_finish_in_none_is_trained_on_too_late(tmp_path):
    generator = random.Random(0)
    for case, (size, slots, max_lag) in enumerate([(2, 4, 1), (2, 6, 2), (3, 5, 1), (2, 7, 4), (1, 5, 4)]):
        changes = {"algorithm.prompts_per_step": size, "algorithm.prompts_per_round": slots, "rollout.max_lag": max_lag}
        config = ScriptedRun(tmp_path / str(case), PARTIAL | changes | {"train.steps": 40}).config
        table, oldest = SlotTable(*np.zeros((2, slots), int), np.zeros(slots, bool), *np.ones((2, slots), bool)), 0
        for step in range(1, 41):
            if not table.is_ready(config, step):
                table.step[table.to_fill(config, step)] = step
            while not table.is_ready(config, step):  # new groups finish first, more often than not
                unfinished = np.flatnonzero((table.step > 0) & ~table.finished)
                table.finished[max(unfinished, key=lambda slot: table.step[slot] + 2 * generator.random())] = True
            taken = table.oldest_finished[:size]
            oldest = max(oldest, step - table.step[taken].min())
            table.step[taken], table.finished[taken] = 0, False
        assert oldest == max_lag and len(table.free) == slots


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.gpus": 1}, "rollout.gpus=1 separates them"),
        ({"algorithm.prompts_per_round": 3}, "must start more prompts than the 3 of a step"),
        ({"algorithm.prompts_per_round": 16}, "rollout.max_lag=4: .* raise it to 5"),
        (DYNAMIC | {"rollout.max_lag": 1}, "rollout.max_lag=1: .* raise it to 2"),
        ({"rollout.partial": False, "rollout.max_lag": 2}, "has no effect unless rollout.partial is true"),
        ({"algorithm.name": "distillation", "teacher.path": "t"}, "rollout.partial=True: has no effect with"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        ScriptedRun(tmp_path / "run", PARTIAL | changes)


def test_a_rank_must_be_allowed_to_keep_all_its_episodes_open(tmp_path):
    config = GameRun(tmp_path / "run", EPISODES | {"rollout.concurrent_episodes": math.ceil(18 / 4)}).config
    budgets.check_open_episodes(config, 4)
    with pytest.raises(UserError, match=r"each of the 3 rank\(s\) keeps up to 6 episodes open"):
        budgets.check_open_episodes(config, 3)
