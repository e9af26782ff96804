"""Drawing from a mixture, and the loop with several sources and with a reward for whole groups."""

import itertools
import random
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.support import scripted
from tests.support.scripted import ScriptedRun, one_rank, watch_phases
from trainer.config import Config
from trainer.core import files
from trainer.core.errors import BrokenRewardError, UserError
from trainer.data import Row, SplitRows
from trainer.prompts.mixture import Mixture, apportion
from trainer.prompts.stream import PromptStream
from trainer.records import metrics
from trainer.rewards import Score
from trainer.rollout.scoring import Verdict

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

CHAT = SimpleNamespace(prompt=lambda row: [1] * row.ground_truth)


def mixture(config, lengths, split="train", chat=CHAT):
    """`lengths` has the prompts' lengths of each source. Those above 9 do not fit."""
    datasets = [scripted.Rows(Row([], length, "rows", {}) for length in each) for each in lengths]
    streams = [PromptStream(rows, chat, 9, config.seed + number) for number, rows in enumerate(datasets)]
    return Mixture(SplitRows(config.sources(split), datasets), streams, config.seed)


def weighted(*weights, seed=0):
    entries = [{"path": name, "weight": weight} for name, weight in zip("abcdefgh", weights, strict=False)]
    return Config(model={"path": "m"}, data={"train": entries}, seed=seed)


def steps(prompts, count, number, position=0):
    for _ in range(number):
        drawn, position = prompts.draw(position, count, range(count), lambda own, _: sorted(own))
        yield [drawn[slot] for slot in range(count)], position


def test_every_step_is_within_one_prompt_of_the_weights_and_the_errors_do_not_add_up():
    generator = random.Random(0)
    for seed in range(60):
        weights = [generator.choice([0.01, 0.3, 1, 2, 7.5]) for _ in range(generator.randint(1, 12))]
        count, credits, totals = generator.randint(1, 40), [0.0] * len(weights), [0] * len(weights)
        shares = [count * weight / sum(weights) for weight in weights]
        for step in range(1, 41):
            counts, credits = apportion(count, weights, credits, seed + step)
            totals = [total + own for total, own in zip(totals, counts, strict=True)]
            assert sum(counts) == count and all(abs(own - share) < 1 for own, share in zip(counts, shares, strict=True))
            assert all(abs(total - step * share) < 1.5 for total, share in zip(totals, shares, strict=True))


def test_a_row_that_is_too_long_gives_way_to_its_own_source_and_each_source_has_its_own_epochs():
    drawn = list(steps(mixture(weighted(3, 1), [[1, 2, 3, 4, 5, 6], [50, 60, 7, 70, 8]]), 8, 6))
    for prompts, _ in drawn:
        sources = [prompt.source_name for prompt in prompts]
        assert Counter(sources[:4]) == Counter(sources[4:]) == {"a": 3, "b": 1}
        assert sorted(prompt.index for prompt in prompts) == [0, 1, 2, 3, 4, 5, 8, 10]
    last = drawn[-1][1]
    assert (last["a"]["skipped"], last["b"]["next"] - last["b"]["skipped"]) == (0, 12) and last["b"]["skipped"] >= 15
    with pytest.raises(UserError, match=r"data\.train\.b: no prompt fits in 9 tokens"):
        list(steps(mixture(weighted(3, 1), [[1], [50, 60]]), 4, 1))


def test_draws_depend_only_on_the_seed_and_the_position():
    lengths = [[1, 50, 3, 4, 5], [6, 7, 60], [8, 9]]
    whole, other = (list(steps(mixture(weighted(1, 2, 0.4, seed=seed), lengths), 5, 8)) for seed in (0, 1))
    assert whole != other and list(steps(mixture(weighted(1, 2, 0.4), lengths), 5, 5, whole[2][1])) == whole[3:]
    # A rank that reads only its own slots, and hears of the others' that do not fit.
    prompts, heard = mixture(weighted(1, 2, 0.4), lengths), []
    prompts.draw(whole[0][1], 5, range(5), lambda own, _: heard.append(sorted(own)) or heard[-1])
    own, position = prompts.draw(whole[0][1], 5, [1, 4], lambda own, _: heard.pop(0))
    assert (own, position) == ({1: whole[1][0][1], 4: whole[1][0][4]}, whole[1][1])


SOURCES = [
    {"path": "a", "weight": 2, "max_new_tokens": 2},
    {"path": "b", "weight": 1, "reward": "judge.py", "max_new_tokens": 3},
    {"path": "c", "weight": 0.5},
]
MIXED = {"data": {"train": SOURCES, "eval": [{"path": "a"}, {"path": "b"}]}, "algorithm.prompts_per_step": 4}


def ranks(call):
    """Score a group by the order of its replies."""
    replies = [member.reply for member in call.members]
    return [float(sorted(replies).index(reply)) for reply in replies]


class MixedRun(ScriptedRun):
    """Source `b` has a reward for groups."""

    def __init__(self, folder, changes=None, judge=ranks, **options):
        super().__init__(folder, MIXED | (changes or {}), **options)
        self.judge, self.judged = judge, []

    def prompts(self, split):
        lengths = [[1, 2, 3, 4, 5], [1, 2, 50, 3], [4, 5]][: len(self.config.sources(split))]
        return mixture(self.config, lengths, split)

    def runner(self, prompts, world, monitor):
        runner = super().runner(prompts, world, monitor)

        def scorer(call):
            if not call.members:
                return runner.scorer(call)
            self.judged.append((call, bool(self.engine.running)))
            scores, future = self.judge(call), Future()
            members = tuple(map(Score, scores or ()))
            future.set_result(Verdict(Score(0.0), members=members) if scores else Verdict(None, "no grades"))
            return future

        return replace(runner, scorer=scorer, group_sources={"data.train.b", "data.eval.b"})


def test_each_source_has_its_own_limit_reward_and_metrics(tmp_path):
    run = MixedRun(tmp_path / "run", {"train.steps": 7, "log.samples": "all", "train.lr": 0})
    assert run.attempt()
    first, *rows = run.metrics()
    assert [sum(row[f"train/{name}/prompts"] for row in rows) for name in "abc"] == [16, 8, 4]
    assert {name for row in rows for name in row if name.startswith("train/")} == {
        name for name in metrics.names(run.config) if name.startswith("train/")
    }
    assert sum(row["train/b/skipped_prompts"] for row in rows) == sum(row["train/skipped_prompts"] for row in rows) > 0
    assert (
        first["eval/b/reward"] == 0 and first["eval/a/response_length_max"] <= 2 and first["eval/skipped_prompts"] == 1
    )
    for row in rows:
        (file,) = run.dir.glob(f"samples/train-{row['step']:06}.round*")
        records = list(files.read_rows(file))
        assert max(record["length"] for record in records if record["source"] == "a") == 2
        for name in "abc":
            rewards = [record["reward"] for record in records if record["source"] == name]
            assert row.get(f"train/{name}/reward") == (pytest.approx(sum(rewards) / len(rewards)) if rewards else None)
        for group in itertools.batched((record for record in records if record["source"] == "b"), 6):
            replies = sorted(record["response"] for record in group)
            assert [record["reward"] for record in group] == [replies.index(record["response"]) for record in group]
    assert len(run.judged) == 8 + 3 * 5  # once for each group, and for each row of five evaluations
    assert any(generating for call, generating in run.judged if len(call.members) == 6)


@pytest.mark.parametrize("changes", [{}, {"algorithm.dynamic_sampling": True, "algorithm.prompts_per_round": 3}])
def test_a_stop_within_a_step_changes_nothing(tmp_path, changes):
    changes, phases = changes | {"train.steps": 2}, []
    whole = MixedRun(tmp_path / "whole", changes)
    watch_phases(trainer := whole.trainer(), phases.append)
    assert whole.attempt(trainer)
    for row in whole.metrics()[1:]:
        assert sum(row[f"train/{name}/prompts"] for name in "abc") == 4
        discarded = sum(row.get(f"train/{name}/discarded_prompts", 0) for name in "abc")
        assert discarded == row.get("train/discarded_prompts", 0) >= 2 * ("algorithm.dynamic_sampling" in changes)
    for number in [number for number, phase in enumerate(phases[:-3]) if phase in ("generate", "score", "train")][
        -6:-1
    ]:
        run, left = MixedRun(tmp_path / str(number), changes), itertools.count(number, -1)
        monitor = (trainer := run.trainer()).monitor
        watch_phases(trainer, lambda _, m=monitor, c=left: next(c) or setattr(m, "stop_requested", True))
        assert not run.attempt(trainer) and run.attempt()
        assert run.results() == whole.results(), phases[: number + 1]


def test_a_failed_group_counts_as_a_fault_of_each_response_and_is_repeated_whole(tmp_path):
    def fails_on_one_row(call):
        return None if call.prompt.index == 5 else ranks(call)

    run = MixedRun(tmp_path / "run", {"data.eval": None, "eval": {}}, fails_on_one_row)
    assert run.attempt()
    assert {(row["train/reward_faults"], row.get("train/b/reward_faults")) for row in run.metrics()} == {
        (0, None),
        (6, 6),
    }
    failed = [call for call, _ in run.judged if call.prompt.index == 5]
    assert failed[0] == failed[1] and len(failed[0].members) == 6


def test_a_source_whose_reward_never_works_ends_the_run_although_the_others_are_scored(tmp_path):
    run = MixedRun(tmp_path / "run", {"data.eval": None, "eval": {}, "train.steps": 9}, lambda call: None)
    with pytest.raises(
        BrokenRewardError, match=r"data\.train\.b\.reward=judge\.py: failed on every response \(no grades"
    ):
        run.attempt()
    assert len(run.metrics()) < 4


@pytest.mark.parametrize(("key", "value"), [("weight", 3), ("max_new_tokens", None), ("system_prompt", "Hi")])
def test_a_run_is_not_resumed_with_other_settings_for_a_source(tmp_path, key, value):
    run = MixedRun(tmp_path / "run", {"train.steps": 1})
    assert run.attempt()
    changed = {"data.train": [SOURCES[0] | {key: value}, *SOURCES[1:]], "runs_dir": str(tmp_path), "name": "run"}
    run.config = Config(**scripted.merged(scripted.SETTINGS, MIXED | changed))
    with pytest.raises(UserError, match=rf"data\.train\.a\.{key}=.*: the run has trained with"):
        run.trainer()


def test_a_source_that_has_worked_before_a_resume_may_fail_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.rollout.runner.Retries", lambda *_: SimpleNamespace(run=lambda: None))
    run = MixedRun(tmp_path / "run", {"data.eval": None, "eval": {}, "train.steps": 3})
    assert run.attempt()
    run.config = run.config.model_copy(update={"train": run.config.train.model_copy(update={"steps": 9})})
    run.judge = lambda call: None
    assert run.attempt()
    assert sum(row["train/b/prompts"] for row in run.metrics()[3:]) > 4 and "train/b/reward" not in run.metrics()[-1]
