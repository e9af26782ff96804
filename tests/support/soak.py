"""Hits one training run with faults at seeded random moments, and checks that it still equals the unbroken run.

python -m tests.support.soak [--events 100] [--seed 0]
"""

import argparse
import collections
import itertools
import random
import signal
import tempfile
import time
from pathlib import Path

from launcher.config import settings
from tests.support import chaos, tiny
from tests.support.cluster import Cluster, User
from tests.support.faults import ENDING, PASSING, REWARD, Striker
from trainer.core import files

WARM_UP_STEPS = 2
KILL_WAIT = 30  # Slurm's default; on a loaded machine, a preempted job may need more than 5 s to requeue itself
SHARE_ENDING = 0.31  # each costs a start of the engines; of 100 faults, this gives a preemption in each of four modes


def draw(events, chance):
    """Return the faults in random order: every kind if there are enough events, and the last one ends an attempt."""
    kinds = len(ENDING) + len(PASSING)
    count = max(round(SHARE_ENDING * events), min(len(ENDING), round(events * len(ENDING) / kinds)))
    ending = list(itertools.islice(itertools.cycle(ENDING), count))
    passing = list(itertools.islice(itertools.cycle(PASSING), events - count))
    last = ending.pop(chance.randrange(count))  # an edited file matters only to a later attempt
    return [*chance.sample(ending + passing, events - 1), last]


def submit(user, model, steps, *changes):
    """Write the run's inputs into the user's folder, and submit it."""
    user.folder.mkdir()
    common = chaos.settings(user.folder, model, steps)
    rows = [{"prompt": f"{n} + {n * n}?", "answer": "1", "padding": "x" * 30_000} for n in range(10)]
    tiny.make_data(user.folder / "train.jsonl", rows)  # large enough for the row cache
    (user.folder / "chat.jinja").write_text("{{ strftime_now('%d') }}" + tiny.TEMPLATE)
    (user.folder / "reward.py").write_text(REWARD)
    (user.folder / "weight.txt").write_text("2")
    return user.submit(*common, "data.chat_template=chat.jinja", *changes)


def say(text):
    print(f"{time.strftime('%H:%M:%S')} {text}", flush=True)


def soak(folder, slurm, events, seed):
    chance, began = random.Random(seed), time.monotonic()
    faults, steps = draw(events, chance), WARM_UP_STEPS + events + 1
    model, gate = Path(tiny.make_model(folder / "model")), folder / "gate"
    gate.mkdir()
    saving = ("checkpoint.every_minutes=0.002", "checkpoint.keep=4")  # so that faults also land in saves
    waiting = ("scoring.timeout_seconds=3600", "watchdog.minutes=60", "scoring.outage_minutes=0.25")
    retrying = ("retry.crashes=100", "retry.preemptions=100")
    hit = ("name=hit", f"cluster.env.SOAK_GATE={gate}", *saving, *waiting, *retrying)
    run = submit(User(folder / "hit", slurm), model, steps, *hit)
    date = settings.load(run.folder / "config.yaml").data.date  # the test may run over midnight
    unbroken = submit(User(folder / "unbroken", slurm), model, steps, f"data.date={date}")
    unbroken.end()
    expected = chaos.untimed(unbroken.metrics())

    striker = Striker(run, slurm, gate, model, chance)
    striker.warm_up(WARM_UP_STEPS)
    for number, fault in enumerate(faults, 1):
        say(f"{number:3} {fault}, in attempt {striker.attempt} after step {striker.allowed}")
        striker.strike(fault)
        so_far = chaos.untimed(files.read_rows(run.folder / "metrics.jsonl"))
        assert so_far == expected[: len(so_far)], f"the metrics differ after fault {number}, {fault}"
    status = striker.finish(steps)
    assert len(status["attempts"]) == striker.attempt, status
    chaos.assert_same(run, unbroken)
    say(f"{events} faults, {steps} steps, {striker.attempt} attempts, {(time.monotonic() - began) / 60:.0f} minutes")
    say(f"attempts ended by {dict(collections.Counter(striker.causes))}")
    say("the same metrics as the unbroken run, and the same weights bit for bit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that the cluster is taken down
        signal.signal(ending, signal.default_int_handler)
    scratch = Path(tempfile.mkdtemp(prefix="soak"))
    say(f"the runs are in {scratch}")
    with Cluster(kill_wait=KILL_WAIT) as cluster:
        soak(scratch, cluster, arguments.events, arguments.seed)
