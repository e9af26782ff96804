"""An outage of the reward's service changes no result, and a fault of the reward itself is reported."""

import itertools
import json
import random

import pytest

from tests.support.scripted import ScriptedRun, one_rank, share_of_threes  # noqa: F401
from trainer.core import files
from trainer.core.errors import RewardOutageError
from trainer.rollout.outages import OUTAGES_FILE

SOURCES = ("a", "b")
PATIENT = {"train.steps": 2, "scoring.outage_minutes": 0.002}


class Judge:
    """A reward whose service is away for the calls numbered `away`, on the rows that `affected` accepts."""

    def __init__(self, away=(), error=KeyError, affected=lambda row, reply: True):
        self.away, self.error, self.affected, self.calls, self.failures = away, error, affected, 0, 0

    def __call__(self, row, reply):
        self.calls += 1
        if self.calls in self.away and self.affected(row, reply):
            self.failures += 1
            raise self.error()
        return share_of_threes(row, reply)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = ScriptedRun(tmp_path_factory.mktemp("whole") / "run", PATIENT, sources=SOURCES)
    assert run.attempt()
    return run


def notices(run):
    return files.read_text(run.dir / "notices")


AFFECTED = {
    "every call": lambda row, reply: True,
    "one source": lambda row, reply: row % 2,
    "only the responses that are sent to the judge": lambda row, reply: "3" in reply,
}


@pytest.mark.parametrize("seed", range(6))
def test_an_outage_at_any_time_changes_nothing(tmp_path, whole, seed):
    """The first evaluation takes calls 1 to 12, the steps 18 each, and the last evaluation 49 to 60."""
    generator = random.Random(seed)
    start, affected = 31 + 5 * seed, list(AFFECTED.values())[seed % 3]
    error = generator.choice([KeyError, TimeoutError, lambda: RuntimeError("503")])
    judge = Judge(range(start, start + generator.randrange(8, 40)), error, affected)
    run = ScriptedRun(tmp_path / "run", PATIENT, judge, SOURCES)
    assert run.attempt() and judge.failures
    assert run.results() == whole.results()


@pytest.mark.parametrize(("start", "checkpoint"), [(40, "step-000001+1"), (55, "step-000001+4")])
def test_a_long_outage_ends_the_attempt_where_it_can_be_saved(tmp_path, whole, start, checkpoint):
    judge = Judge(range(start, 10**9), affected=AFFECTED["one source"])
    run = ScriptedRun(tmp_path / "run", PATIENT, judge, SOURCES)
    for _ in range(2):  # the second attempt has no call that has succeeded, and the error tells nothing
        trainer = run.trainer()
        with pytest.raises(RewardOutageError, match=r"outage_minutes=0.002 \(data source b: KeyError\)"):
            trainer.run()
        trainer.close(None)
        assert (run.dir / "checkpoints" / checkpoint).exists()
    assert "service seems to be away (data source b: KeyError)" in notices(run)
    judge.away = ()
    assert run.attempt() and run.results() == whole.results()


def test_a_stop_ends_the_wait_and_keeps_the_responses(tmp_path, whole):
    def stop_soon():
        trainer.monitor.stop_requested |= judge.failures > 20
        return ConnectionError()

    judge = Judge(range(31, 10**9), stop_soon)
    run = ScriptedRun(tmp_path / "run", PATIENT | {"scoring.outage_minutes": 60}, judge, SOURCES)
    trainer = run.trainer()
    assert not run.attempt(trainer)
    judge.away = ()
    trainer = run.trainer()
    assert run.attempt(trainer) and run.results() == whole.results()
    assert len(trainer.placement.engine.added) == 12  # only the last evaluation's


def test_a_fault_on_one_row_is_not_waited_for_as_an_outage(tmp_path):
    changes = {"train.steps": 1, "eval.every_steps": 0, "scoring.outage_minutes": 60}
    judge = Judge(range(10**9), lambda: RuntimeError("odd"), lambda row, reply: row == 1)
    run = ScriptedRun(tmp_path / "run", changes, judge)
    assert run.attempt() and run.metrics()[0]["train/reward_faults"] == 6 and judge.failures <= 4 * 6


class ServerError(Exception):
    status_code = 500


@pytest.mark.parametrize(("error", "earlier"), [(ValueError, ["rare"]), (ServerError, [])])
def test_a_fault_on_the_first_row_of_a_rare_source_does_not_end_the_run(tmp_path, error, earlier):
    """Row 1 fails alone in step 1, and rows 3 and 4 fail together in step 2."""
    judge = Judge(range(10**9), error, lambda row, reply: row in (1, 3, 4))
    run = ScriptedRun(
        tmp_path / "run", PATIENT | {"eval.every_steps": 0}, judge, ("a", "rare", "a", "rare", "rare", "a")
    )
    files.write_json(run.dir / OUTAGES_FILE, {"sources": earlier})
    assert run.attempt() and [row["train/rare/reward_faults"] for row in run.metrics()] == [6, 12]
    assert "away" not in notices(run)


def test_a_source_that_keeps_failing_shows_in_the_notices_the_metrics_and_the_samples(tmp_path):
    def reward(row, reply):
        return {0: len(reply) + int(reply or 0)}[row % 2]

    run = ScriptedRun(tmp_path / "run", {"train.steps": 2, "log.samples": 1}, reward, SOURCES)
    assert run.attempt()
    assert "failed on 30 of 30 responses of data source b in this attempt (KeyError: 1)" in notices(run)
    assert "data source a" not in notices(run) and "away" not in notices(run)
    rows = run.metrics()[1:]
    assert [(row["train/b/reward_faults"], row["train/zero_advantage_share"]) for row in rows] == [(6, 0), (12, 0)]
    assert "train/a/reward_faults" not in rows[0] and rows[1]["eval/b/reward_faults"] == 6
    records = [json.loads(text) for text in run.results()[1].values()]
    assert [(record["data_source"], record["error"]) for record in records] == [("b", "KeyError: 1")] * 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_responses_that_were_compared_count_towards_the_share_without_advantage(tmp_path, dynamic):
    """Row 0 has one reward, row 1 has the rewards 0, 1 and 2 beside three faults, and the other rows have no fault."""
    rewards = {0: [1, *[None] * 5], 1: [0, 1, 2, *[None] * 3]}
    counters = [itertools.count() for _ in range(12)]
    changes = {"train.steps": 1, "eval.every_steps": 0, "scoring.outage_minutes": 0}
    run = ScriptedRun(
        tmp_path / "run",
        changes | {"algorithm.dynamic_sampling": dynamic},
        lambda row, reply: rewards.get(row, [0, 1] * 3)[next(counters[row])],
    )
    assert run.attempt()
    assert run.metrics()[0]["train/zero_advantage_share"] == (1 / 15 if dynamic else 1 / 9)
