"""Episodes of several turns, against a scripted engine and scripted environments."""

import itertools
import random
import statistics

import pytest

from tests.support.scripted import one_rank
from tests.support.scripted_games import LONGEST, Game, GameRun, user
from trainer.core import files
from trainer.core.errors import BrokenRewardError
from trainer.environments.protocol import StepResult
from trainer.records import metrics
from trainer.rewards import Score

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

ONE_STEP = {"train.steps": 1, "data.eval": None, "eval": {}, "log.samples": "all"}


class Unpunctual(Game):
    def wait(self):
        return random.SystemRandom().uniform(0, 0.002)


def played(run):
    """Run to the end, and return the first step's metrics, its records and its samples."""
    trainer, batches = run.trainer(), []
    update = trainer.learner.update
    trainer.learner.update = lambda samples, lr: batches.append(samples) or update(samples, lr)
    assert run.attempt(trainer)
    records = files.read_rows(run.dir / "samples/train-000001.round-00.rank-00000.jsonl")
    return run.metrics()[0], records, [sample for batch in batches for sample in batch]


def test_observations_are_masked_and_rewards_add_up(tmp_path):
    run = GameRun(tmp_path / "run", ONE_STEP | {"reward": "own.py"}, reward=lambda row, reply: 10 * len(reply))
    row, records, samples = played(run)
    assert {record["turns"] for record in records} == {1, 2, 3}
    for record, sample in zip(records, samples, strict=True):
        turns = record["turns"]
        runs = itertools.groupby(zip(sample.response, sample.loss_mask, strict=True), lambda pair: pair[1])
        pieces = ["".join(str(token) for token, _ in tokens) for _, tokens in runs]
        assert [piece.removesuffix("0") for piece in pieces[::2]] == record["response"].split("\n")
        assert pieces[1::2] == ["2", "3"][: turns - 1]  # the last observation is not a part of the sample
        from_game = 0.25 * record["response"].count("3") - 0.01 * turns
        assert record["reward"] == pytest.approx(from_game + 10 * len("".join(pieces).removesuffix("0")))
        assert record["end"] == ("done" if "3" in record["response"] else "max_turns")
        assert (record["length"], record["advantage"]) == (sum(sample.loss_mask), sample.advantage)
    assert row["train/response_tokens"] == sum(record["length"] for record in records)
    assert row["train/turns"] == row["train/reward/steps"] == statistics.fmean(record["turns"] for record in records)
    assert row["train/prob_error"] == pytest.approx(1)
    assert row.keys() - {"step", "train/reward/steps"} == {n for n in metrics.names(run.config) if "time/" not in n}
    assert all(game.closed for game in run.instances)


def test_a_group_shares_its_game_and_every_turn_has_its_own_seed(tmp_path):
    run = GameRun(tmp_path / "run", {"train.steps": 2, "eval.every_steps": 1})
    assert run.attempt()
    seeds = [game.seed for game in run.instances]
    evaluations, steps = [seeds[at : at + 12] for at in (0, 30, 60)], seeds[12:30] + seeds[42:60]
    assert evaluations[0] == evaluations[1] == evaluations[2] and len(set(evaluations[0])) == 12
    assert [len(list(same)) for _, same in itertools.groupby(steps)] == [6] * 6 and len(set(seeds)) == 18
    requests = run.engine.added
    assert len({request.seed for request in requests}) == len(requests)


def test_a_tool_loop_ends_with_a_reply_that_calls_nothing_and_runs_no_call_that_was_cut_off(tmp_path):
    class Tool(Game):
        tools, takes_text = ({"name": "two"},), False

        def answer(self, reply, calls):
            return StepResult([{"role": "tool", "content": "1"} for _ in calls])

    changes = ONE_STEP | {"algorithm.samples_per_prompt": 30, "rollout.max_turns": 2}
    row, records, _ = played(run := GameRun(tmp_path / "run", changes, Tool))
    assert {reply for game in run.instances for reply in game.replies} == {"2"}
    for record in records:
        last = record["response"].split("\n")[-1]
        assert record["end"] == ("max_turns" if last == "2" else "length" if len(last) == 2 else "stop")
        assert record["truncated"] == (record["end"] == "length")
    assert row["train/ended/stop"] > 0 < row["train/ended/length"] and row["train/tool_calls"] > 0


@pytest.mark.parametrize(("limit", "opening"), [(5, 0), (None, LONGEST - 7)])
def test_an_episode_keeps_to_its_tokens_and_to_the_context(tmp_path, limit, opening):
    class Endless(Game):
        def begin(self):
            return [user("1" * opening)]

        def answer(self, reply, calls):
            return StepResult([user("1")], len(reply))

    changes = ONE_STEP | {"rollout.max_episode_tokens": limit, "rollout.max_turns": 9}
    _, records, samples = played(GameRun(tmp_path / "run", changes, Endless))
    assert {(record["end"], record["truncated"]) for record in records} == {("max_episode_tokens", True)}
    assert {(len(s.prompt), len(s.response), s.loss_mask[-1]) for s in samples} == {
        (2 + opening, n, True) for n in (4, 5)
    }


def test_a_slow_environment_holds_up_only_its_own_episode_unless_in_lock_step(tmp_path):
    class Endless(Game):
        def wait(self):
            return 0.1 * (self is self.run.instances[0] and len(self.replies) == 1)

        def answer(self, reply, calls):
            return StepResult([user("1")], len(reply))

    def turns_of_requests(lock_step):
        run = GameRun(tmp_path / str(lock_step), ONE_STEP | {"rollout.lock_step": lock_step}, Endless)
        assert run.attempt()
        return [divmod(request.id, 2**32) for request in run.engine.added]

    free, locked = turns_of_requests(False), turns_of_requests(True)
    assert free[-2:] == [(1, 0), (2, 0)] and [turn for turn, _ in locked] == [0] * 18 + [1] * 18 + [2] * 18


def test_the_number_of_open_environments_is_limited_and_changes_no_result(tmp_path):
    few, most = GameRun(tmp_path / "few", ONE_STEP | {"rollout.concurrent_episodes": 4}, Unpunctual), []
    few.on_step = lambda game: most.append(sum(not each.closed for each in few.instances))
    assert played(few)[:2] == played(GameRun(tmp_path / "all", ONE_STEP))[:2] and max(most) == 4


@pytest.mark.parametrize(
    "changes",
    [{}, {"rollout.lock_step": True}, {"algorithm.dynamic_sampling": True, "reward": "own.py", "log.samples": "all"}],
    ids=["independent", "lock step", "dynamic sampling"],
)
def test_a_run_that_is_stopped_again_and_again_equals_an_unbroken_one(tmp_path, changes):
    changes |= {"train.steps": 2, "algorithm.prompts_per_step": 2, "algorithm.samples_per_prompt": 3}
    whole, run, finished = GameRun(tmp_path / "whole", changes), GameRun(tmp_path / "run", changes, Unpunctual), []
    assert whole.attempt()

    class Counted(Unpunctual):
        def close(self):
            finished.extend([self] * getattr(self, "counted", False))

        def final_score(self):
            self.counted = True
            return super().final_score()

    run.game = Counted
    for attempts in itertools.count(1):
        run.stop_at_step(7 + attempts)
        if run.attempt():
            break
    assert attempts > 4 and run.results() == whole.results() and not (run.dir / "episodes").exists()
    # Only an episode whose last answer was under way at a stop is finished twice.
    assert len(whole.instances) <= len(finished) < 1.5 * len(whole.instances)


def stopped_run(tmp_path, game=Game, changes=None):
    """Return a run that was stopped when some episodes of its only step had finished, and the number of the others."""
    run = GameRun(tmp_path / "run", ONE_STEP | (changes or {}), game)
    run.stop_at_step(20)
    assert not run.attempt() and all(game.closed for game in run.instances)
    saved = files.read_json(run.dir / "episodes/rank-00000.json")["episodes"]
    unfinished = sum(not record["transcript"]["end"] for record in saved)
    assert len(saved) == 18 and 0 < unfinished < 18
    return run, unfinished


def test_finished_episodes_are_not_played_again_and_unfinished_ones_are_replayed(tmp_path):
    class NotJson(Game):
        def begin(self):
            return [user("1") | {"tags": ("a", b"b")}]

    run, unfinished = stopped_run(tmp_path, NotJson)
    assert run.attempt()
    assert len(run.instances) == unfinished and run.metrics()[0]["train/restarted_episodes"] == 0
    assert min(request.id for request in run.engine.added) >= 2**32  # no first turn is generated again
    records = files.read_rows(run.dir / "samples/train-000001.round-00.rank-00000.jsonl")
    assert {"\n".join(game.replies) for game in run.instances} <= {record["response"] for record in records}


@pytest.mark.parametrize("what", ["observation", "opening", "opted out"])
def test_an_episode_that_cannot_be_replayed_starts_again(tmp_path, what):
    class Changing(Game):
        replay, digit = what != "opted out", "1"

        def begin(self):
            return [user(self.digit)] if what == "opening" else super().begin()

        def answer(self, reply, calls):
            return StepResult([user(self.digit if what == "observation" else "1")], len(reply), "3" in reply)

    run, unfinished = stopped_run(tmp_path, Changing)
    Changing.digit = "2"
    row, records, _ = played(run)
    assert row["train/restarted_episodes"] == unfinished and "started again" in (run.dir / "notices").read_text()
    assert len(run.instances) == unfinished * (1 if what == "opted out" else 2)
    assert all(len({m["content"] for m in record["conversation"] if m["role"] == "user"}) == 1 for record in records)


@pytest.mark.parametrize("spoiled", ["other settings", "damaged", "other weights"])
def test_saved_episodes_that_do_not_fit_are_played_again(tmp_path, spoiled):
    run, _ = stopped_run(tmp_path)
    file = run.dir / "episodes/rank-00000.json"
    run.fingerprint = "other" if spoiled == "other settings" else run.fingerprint
    text = file.read_text()
    file.write_text(
        {"damaged": text[:99], "other weights": text.replace('"versions": [0]', '"versions": [2]')}.get(spoiled, text)
    )
    run.on_step = lambda game: file.exists() and pytest.fail("a later attempt could take them for its own")
    assert played(run)[:2] == played(GameRun(tmp_path / "whole", ONE_STEP))[:2] and len(run.instances) == 18


def test_a_passing_failure_is_retried_and_changes_nothing(tmp_path):
    failed = set()

    class Flaky(Game):
        def answer(self, reply, calls):
            if len(self.replies) == 2 and (key := (self.seed, *self.replies)) not in failed:
                failed.add(key)
                raise OSError("the sandbox has crashed")
            return super().answer(reply, calls)

    assert played(GameRun(tmp_path / "run", ONE_STEP, Flaky))[:2] == played(GameRun(tmp_path / "whole", ONE_STEP))[:2]
    assert failed


def test_an_episode_that_keeps_failing_is_left_out_and_is_not_scored_0(tmp_path):
    class Broken(Game):
        def begin(self):
            return [user("1" * LONGEST)] if self.row.ground_truth == 0 else super().begin()

        def answer(self, reply, calls):
            return StepResult([], 5 + len(reply) / ("4" not in reply), True)

    row, records, _ = played(run := GameRun(tmp_path / "run", ONE_STEP, Broken))
    failed, scored = ([record for record in records if ("error" in record) == flag] for flag in (True, False))
    assert {(record["reward"], record["advantage"], record["end"]) for record in failed} == {(None, 0, "failed")}
    assert sum("data.max_prompt_tokens" in record["error"] for record in failed) == 6 < len(failed)
    assert (row["train/reward_faults"], row["train/ended/failed"]) == (len(failed), len(failed) / 18)
    assert row["train/reward"] == pytest.approx(statistics.fmean(record["reward"] for record in scored))
    assert sum(record["advantage"] for record in scored) == pytest.approx(0, abs=1e-9)
    assert f"failed in {len(failed)} of 18 episodes" in (run.dir / "notices").read_text()


def test_an_environment_that_always_fails_ends_the_run(tmp_path):
    class Unusable(Game):
        def begin(self):
            return [user("1" * LONGEST)]

    with pytest.raises(BrokenRewardError, match=r"environment=game.py:Game: failed in every episode \(the prompt"):
        GameRun(tmp_path / "run", ONE_STEP, Unusable).attempt()


def test_an_environment_with_side_effects_is_given_no_reply_twice_after_a_fault(tmp_path):
    class Mail(Game):
        replay = False

        def final_score(self):
            return Score(1 / self.row.ground_truth)

    row, _, _ = played(run := GameRun(tmp_path / "run", ONE_STEP, Mail))
    assert row["train/reward_faults"] == 6 and len(run.instances) == 18


def test_failed_episodes_are_left_out_of_an_evaluation_and_long_prompts_are_named(tmp_path):
    class Half(Game):
        def begin(self):
            return [user("1" * (LONGEST if self.row.ground_truth % 2 else 9))]

        def answer(self, reply, calls):
            return StepResult([], 1, True)

    changes = {"train.steps": 1, "data.max_prompt_tokens": 10, "algorithm.updates_per_step": 3}  # one update is empty
    run = GameRun(tmp_path / "run", changes, Half, sources=("works", "fails"))
    assert run.attempt()
    row = run.metrics()[0]
    assert [row[f"eval/{name}"] for name in ("accuracy", "pass@1", "turns", "reward_faults")] == [1, 1, 1, 6]
    assert [name for name in row if "/fails/" in name] == ["eval/fails/reward_faults"]
    assert (run.dir / "notices").read_text().count("a prompt has 11 tokens") == 1


def test_episodes_that_the_stop_signal_has_made_fail_are_not_left_out(tmp_path):
    class Signalled(Game):
        replay = False

        def answer(self, reply, calls):
            self.run.monitor.stop_requested = True
            raise InterruptedError

    run = GameRun(tmp_path / "run", ONE_STEP | {"rollout.lock_step": True}, Signalled)
    assert not run.attempt()
    run.game = Game
    assert played(run)[0]["train/reward_faults"] == 0
