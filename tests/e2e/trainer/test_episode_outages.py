"""Episodes whose environment needs a service that goes away. The retries take seconds."""

import time

import pytest

from tests.support.scripted import one_rank
from tests.support.scripted_games import Game, GameRun
from trainer.core.errors import RewardOutageError

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

ONE_STEP = {"train.steps": 1, "data.eval": None, "eval": {}, "log.samples": "all"}


def away_while(condition):
    class Remote(Game):
        def answer(self, reply, calls):
            if condition(self):
                raise ConnectionRefusedError
            return super().answer(reply, calls)

    return Remote


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = GameRun(tmp_path_factory.mktemp("whole") / "run", ONE_STEP)
    assert run.attempt()
    return run.results()


def test_an_outage_that_outlasts_the_quick_retries_changes_nothing(tmp_path, whole):
    back = time.monotonic() + 5
    game = away_while(lambda game: time.monotonic() < back)
    run = GameRun(tmp_path / "run", ONE_STEP | {"scoring.outage_minutes": 1}, game)
    assert run.attempt() and run.results() == whole and "seems to be away" in (run.dir / "notices").read_text()


def test_a_long_outage_ends_the_attempt_and_the_next_one_continues_its_episodes(tmp_path, whole):
    run = GameRun(tmp_path / "run", ONE_STEP, away_while(lambda game: True))
    with pytest.raises(RewardOutageError, match="has been away for"):
        run.attempt()
    run.game = Game
    assert run.attempt() and run.results() == whole
    assert min(request.id for request in run.engine.added) >= 2**32  # no first turn is generated again


def test_a_service_that_only_some_rows_cannot_reach_is_no_outage(tmp_path):
    class Shop(Game):
        takes_text = False  # no episode has a step

        def begin(self):
            if self.row.ground_truth < 2:
                raise ConnectionRefusedError
            return super().begin()

    run = GameRun(tmp_path / "run", ONE_STEP | {"algorithm.prompts_per_step": 5}, Shop)
    assert run.attempt() and run.metrics()[0]["train/reward_faults"] == 12
