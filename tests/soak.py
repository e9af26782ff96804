"""Hits one training run at seeded random moments, and checks that it still equals the unbroken run.

python -m tests.soak [--events 30] [--seed 0]
"""

import argparse
import collections
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.support import chaos, tiny
from tests.support.cluster import Cluster, User, causes

PARTITIONS = ("requeue", "cancel", "requeue-grace", "cancel-grace")
EVENTS = ("preempt", "preempt", "preempt", "kill rank", "kill rank", "kill both", "requeue", "node down")
STEPS_PER_EVENT = 5
LONGEST_WAIT_SECONDS = 2.5
SHARE_IN_START_UP = 0.2


def strike(slurm, run, job, event, chance):
    if event == "preempt":
        slurm.preempt(job)
    elif event == "requeue":
        slurm("scontrol", "requeue", job)
    elif event == "node down":
        with slurm.down(chance.choice(slurm("scontrol", "show", "hostnames", slurm.job(job)["NodeList"]).split())):
            pass
    else:
        for rank in (0, 1) if event == "kill both" else [chance.randrange(2)]:
            chaos.signal_rank(run, rank, signal.SIGKILL)


def soak(folder, slurm, events, seed):
    chance, user = random.Random(seed), User(folder, slurm)
    settings = chaos.settings(folder, tiny.make_model(folder / "model"), STEPS_PER_EVENT * events)
    unbroken = user.submit(*settings, "name=unbroken", "--wait")
    # Slower scoring and frequent timed saves make events land in the middle of steps and saves.
    timing = ("cluster.env.REWARD_SECONDS=0.05", "checkpoint.every_minutes=0.002")
    run = user.submit(*settings, *timing, "name=hit", "retry.crashes=100", "retry.preemptions=100")

    def waiting():
        return slurm("squeue", "-h", "-n", "hit", "-t", "PENDING", "-o", "%i").split()

    for attempt in range(1, events + 1):
        job = run.said(attempt, "attempt", seconds=600)
        if chance.random() < SHARE_IN_START_UP:
            time.sleep(chance.uniform(1, 10))
        else:
            run.said(attempt, " step ", seconds=600)
            time.sleep(chance.uniform(0, LONGEST_WAIT_SECONDS))
        event, partition = chance.choice(EVENTS), chance.choice(PARTITIONS)
        print(f"{attempt:3} {event:10} in {slurm.job(job)['Partition']}", flush=True)
        strike(slurm, run, job, event, chance)
        # A successor may start before it has been seen to wait.
        run.until(lambda: waiting() or run.log(attempt + 1))  # noqa: B023
        for id in waiting():
            slurm("scontrol", "update", f"JobId={id}", f"Partition={partition}", "ExcNodeList=", check=False)
    status = run.end()
    assert len(status["attempts"]) == events + 1, causes(status)
    chaos.assert_same(run, unbroken)
    print(f"{events} events, {status['step']} steps: same metrics, bit-identical weights")
    print(dict(collections.Counter(causes(status))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="soak"))
    print(f"the runs are in {scratch}")
    with Cluster() as cluster:
        soak(scratch, cluster, arguments.events, arguments.seed)
