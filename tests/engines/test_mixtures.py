"""A mixture with real vLLM on several ranks: single turns, episodes, and a judge whose groups span ranks."""

import itertools

import pytest

from tests.support import games, tiny
from tests.support.games import episodes_of
from tests.support.hooks import stop_with_scores_outstanding
from trainer.core.attempt import EXIT_STOPPED

JUDGE = """
import asyncio, random

async def rank(solution_strs, data_sources, messages, bonus):
    await asyncio.sleep(random.SystemRandom().random() / 50)
    assert set(data_sources) == {"chat"} and messages[-1]["content"].startswith("say ")
    luck = random.random()
    return [{"score": bonus + sorted(solution_strs).index(text), "luck": luck} for text in solution_strs]
"""


@pytest.fixture
def mixture(tmp_path, inputs):
    chats = tiny.make_data(tmp_path / "chat.jsonl", [{"prompt": "9" * n} for n in (1, 2, 90, 3)])
    judged = {"reward": games.write(tmp_path, JUDGE, "rank"), "reward_kwargs": {"bonus": 10}}
    chat = {"path": chats, "name": "chat", "prompt_template": "say {{ prompt }}", "max_prompt_tokens": 30} | judged
    sums = {"path": inputs["data"]["train"], "name": "sums", "max_new_tokens": 2}
    # Three groups of four on two ranks, in two updates: every group is on both ranks.
    return {
        "data": {"train": [sums, chat], "eval": [{"path": chats, "name": "chat"}]},
        "algorithm.prompts_per_step": 3,
        "train.steps": 2,
        "eval": {"every_steps": 2, "samples_per_prompt": 3},
        "log.samples": "all",
    }


def check_records(run):
    by_group = itertools.groupby(episodes_of(run).items(), lambda item: (item[0][0], item[1]["row"]))
    groups = [[record for _, record in items] for _, items in by_group]
    judged = [group for group in groups if group[0]["source"] == "chat"]
    assert {len(group) for group in judged} == {3, 4}
    for group in judged:
        texts = [record["response"] for record in group]
        assert [record["reward"] for record in group] == [10 + sorted(texts).index(text) for text in texts]
        assert len({record["details"]["luck"] for record in group}) == 1
    assert max(record["length"] for group in groups for record in group if record["source"] == "sums") == 2
    assert all(row["train/prob_error"] < 1.001 for row in run.metrics()[1:])
    return groups


def test_sources_with_and_without_an_environment_train_together_and_resume_exactly(new_run, mixture, tmp_path):
    game = {"path": mixture["data"]["train"][0]["path"], "name": "game", "max_turns": 3, "max_new_tokens": 3}
    mixture["data"]["train"].append(game | {"environment": games.write(tmp_path, games.COUNT, "Count")})
    whole, stopped = (new_run(mixture | {"rollout.lock_step": True}) for _ in range(2))
    whole.go(2)
    groups = check_records(whole)
    assert {(group[0]["source"], "turns" in group[0]) for group in groups} == {("sums", 0), ("chat", 0), ("game", 1)}
    for row in whole.metrics()[1:]:
        assert [row[f"train/{name}/prompts"] for name in ("sums", "chat", "game")] == [1, 1, 1]
        assert row["train/chat/reward"] >= 10 > row["train/sums/reward"] and 1 <= row["train/turns"] <= 3
    stopped.go(2, hook=stop_with_scores_outstanding(2), ends=EXIT_STOPPED)
    stopped.go(2)
    stopped.assert_equals(whole)


@pytest.mark.full
@pytest.mark.parametrize("layout", [{}, {"rollout.gpus": 1}], ids=["colocated", "one step off"])
def test_unscored_groups_of_a_checkpoint_are_scored_whole_on_another_number_of_ranks(new_run, mixture, layout):
    length = {"train": {"epochs": 0.5, "lr": 3e-3}}  # 12 rows, so two steps
    whole, stopped = (new_run({k: v for k, v in mixture.items() if k != "train.steps"} | length | layout) for _ in "12")
    whole.go(2)
    stopped.go(2, hook=stop_with_scores_outstanding(2), ends=EXIT_STOPPED)
    assert layout or "step-000001+1" in stopped.checkpoints()
    stopped.go(3)
    drawn = [[(group[0]["source"], group[0]["row"]) for group in check_records(run)] for run in (whole, stopped)]
    assert drawn[0] == drawn[1] and [row["step"] for row in stopped.metrics()] == [0, 1, 2]


@pytest.mark.full
def test_sft_follows_the_weights_and_reports_each_sources_loss(new_run, tmp_path):
    rows = [{"prompt": f"{n}?", "text": str(n * n)} for n in range(5)]
    path = tiny.make_data(tmp_path / "rows.jsonl", rows)
    sources = [{"path": path, "name": "a", "response_column": "text"}, {"path": "builtin:addition", "weight": 3}]
    sft = {"algorithm": {"name": "sft", "prompts_per_step": 4}, "rollout": {}, "reward": "math", "train.steps": 2}
    run = new_run(sft | {"data": {"train": sources, "eval": [{"path": path, "name": "a"}]}})
    run.go(2)
    first, *steps = run.metrics()
    assert [(row["train/a/prompts"], row["train/addition/prompts"]) for row in steps] == [(1, 3)] * 2
    assert first["eval/a/loss"] == first["eval/loss"] > steps[-1]["eval/loss"]
