"""All ranks wait for a reward's service, and end together if it stays away."""

import functools
from pathlib import Path

from launcher.config.settings import Training
from launcher.runs import snapshot
from tests.support import tiny
from tests.support.harness import rank
from tests.support.hooks import at, together
from trainer.config import Data

# While a rank's file is not empty, each call takes a character from it and fails, with an error that tells nothing.
JUDGED = f"""
import os, pathlib
{tiny.REWARD.replace("compute_score", "digits")}

def compute_score(**arguments):
    away = pathlib.Path(__file__).with_name("away-" + os.environ["RANK"])
    if away.exists() and (left := away.read_text()):
        away.write_text(left[1:])
        raise KeyError("score")
    return digits(**arguments)
"""
LONG = 10_000


def fail_calls(folder, count, job):
    if rank() == 1:
        Path(folder, "away-1").write_text("x" * count)


def outage(folder, phase, step, calls):
    """Return a hook after which that many of rank 1's calls fail."""
    return at(phase, step, functools.partial(fail_calls, folder, calls))


def test_outages_on_one_rank_change_nothing(new_run, unbroken, tmp_path):
    run = new_run({"reward": tiny.make_reward(tmp_path / "reward.py", JUDGED), "scoring.outage_minutes": 0.05})
    # In the first evaluation rank 1 has had no success yet, and so needs rank 0's probes.
    hook = together(outage(tmp_path, "evaluate", 1, 14), outage(tmp_path, "generate", 4, LONG))
    first = run.go(2, hook=hook, ends=1)
    assert (first.note("failure")["cause"], run.metrics()[-1]["step"]) == ("reward_outage", 3)
    assert "service answers again" in first.log and "Traceback" not in first.log
    (tmp_path / "away-1").unlink()
    run.go(2)
    run.assert_equals(unbroken(2))


def test_the_training_ranks_hear_of_an_outage_on_the_generator_ranks(new_run, tmp_path):
    changes = {"reward": tiny.make_reward(tmp_path / "reward.py", JUDGED), "scoring.outage_minutes": 0.02}
    changes |= {"rollout.gpus": 1, "train.steps": 3, "checkpoint.every_steps": 1}
    run, whole = new_run(changes), new_run(changes)
    for phase in ("generate", "evaluate"):
        attempt = run.go(2, hook=outage(tmp_path, phase, 3, LONG), ends=1)
        assert attempt.note("failure")["cause"] == "reward_outage" and "seems to be away" in attempt.notices
        assert "Traceback" not in attempt.log
        (tmp_path / "away-1").unlink()
    run.go(2)
    whole.go(2)
    run.assert_equals(whole)


# Its worker dies when the file beside it is edited.
WEIGHTED = """
import os, pathlib

FILE = pathlib.Path(__file__).with_name("weight.txt")
WEIGHT = FILE.read_text()

def compute_score(**arguments):
    return float(WEIGHT) if FILE.read_text() == WEIGHT else os._exit(1)
"""


def edit_weight(folder, job):
    Path(folder, "weight.txt").write_text("55")


def test_a_worker_that_restarts_after_an_edit_reads_the_runs_copy(new_run, tmp_path):
    (tmp_path / "weight.txt").write_text("1")
    reward = tiny.make_reward(tmp_path / "reward.py", WEIGHTED)
    run = new_run({"reward": reward, "train.steps": 2})
    settings = Training.model_construct(reward=reward, runs_dir=str(run.folder), data=Data(train="rows.jsonl"))
    snapshot.take(run.dir / "code/1", settings, tmp_path)
    hook = at("generate", 2, functools.partial(edit_weight, tmp_path))
    run.go(hook=hook, variables={"RL_REWARD_SNAPSHOT": str(run.dir / "code/1/reward")})
    assert [row["train/reward"] for row in run.metrics()[1:]] == [1, 1]
