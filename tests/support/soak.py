"""Hits one training run with faults at seeded random moments, and checks that it still equals the unbroken run.

python -m tests.support.soak [--events 100] [--seed 0]
"""

import argparse
import collections
import contextlib
import os
import random
import tempfile
import time
from pathlib import Path

import psutil

from launcher.config import settings
from tests.support import chaos, tiny
from tests.support.cluster import Cluster, User, causes
from trainer.core import files
from trainer.records import catalog

PARTITIONS = ("requeue", "cancel", "requeue-grace", "cancel-grace")
STEPS_PER_EVENT = 2
LONGEST_WAIT_SECONDS = 1.5
SHARE_IN_START_UP = 0.2
TIMEOUT = 600

# It depends on a file beside it, and on a service that is away while the run directory holds `judge-down`.
REWARD = (
    chaos.REWARD.replace("compute_score", "measure")
    + """
WEIGHT = float((pathlib.Path(__file__).parent / "weight.txt").read_text())

def compute_score(**arguments):
    score = measure(**arguments)
    if pathlib.Path(os.environ["RL_RUN_DIR"], "judge-down").exists():
        raise ConnectionError("the judge answered 503")
    return WEIGHT * score
"""
)


class Faults:
    """The faults, each a method. Those in `ENDING` end the attempt, which goes on through those in `PASSING`."""

    ENDING = (
        *("preemption", "requeue", "node_down", "killed_rank", "killed_ranks", "error_on_one_rank"),
        *("crash_without_controller", "damaged_checkpoint", "cancel_move_and_resume", "long_reward_outage"),
    )
    PASSING = (
        *("controller_outage", "reward_outage", "killed_reward_worker", "edited_data", "edited_template"),
        *("edited_reward", "touched_model", "damaged_row_cache", "damaged_record"),
    )

    def __init__(self, user, slurm, run, model, chance):
        self.user, self.slurm, self.run, self.model, self.chance = user, slurm, run, model, chance
        self.attempt, self.job, self.allowed_steps = 0, None, 0

    def preemption(self):
        self.slurm.preempt(self.job)

    def requeue(self):
        self.slurm("scontrol", "requeue", self.job)

    def node_down(self):
        nodes = self.slurm("scontrol", "show", "hostnames", self.slurm.job(self.job)["NodeList"]).split()
        with self.slurm.down(self.chance.choice(nodes)):
            pass

    def killed_rank(self):
        rank = self.chance.randrange(2)
        self._until(lambda: chaos.signal_rank(self.run, rank))

    def killed_ranks(self):
        self._until(lambda: chaos.signal_rank(self.run, 0))
        chaos.signal_rank(self.run, 1)

    def error_on_one_rank(self):
        """Rank 0 cannot write its samples."""
        self._held()
        samples = self.run.folder / "samples"
        aside = samples.rename(samples.with_name("samples-aside"))
        self._allow_steps()
        self._until((self.run.folder / f"attempts/{self.attempt:04}/failure").exists)
        aside.rename(samples)

    def crash_without_controller(self):
        self._held()
        with self.slurm.controller_away():
            self.killed_rank()
            time.sleep(self.chance.uniform(5, 25))

    def damaged_checkpoint(self):
        self._held()
        self._until(lambda: not list(self.run.folder.glob("checkpoints/.step-*")))
        checkpoints = catalog.listed(self.run.folder / "checkpoints")
        if len(checkpoints) > 1:
            self._flip_a_bit(self.chance.choice(sorted(checkpoints[0].glob("*.safetensors"))))
        self.killed_ranks()

    def cancel_move_and_resume(self):
        """The run gets another name, and goes on in a time zone where it is another day."""
        self.user("cancel", self.run.folder)
        self._until(lambda: not self.slurm.queued())
        self.run.folder = self.run.folder.rename(self.run.folder.with_name(f"hit-{self.attempt}"))
        self.user.env["TZ"] = "EAST-14" if self.user.env.get("TZ") == "WEST+12" else "WEST+12"
        self.user("resume", self.run.folder)

    def long_reward_outage(self):
        with self._judge_down():
            self._allow_steps()
            self._until((self.run.folder / f"attempts/{self.attempt:04}/failure").exists)

    def controller_outage(self):
        with self.slurm.controller_away(paused=self.chance.random() < 0.5):
            time.sleep(self.chance.uniform(1, 5))

    def reward_outage(self):
        with self._judge_down():
            time.sleep(self.chance.uniform(0.5, 3))

    def killed_reward_worker(self):
        self._held()
        self.chance.choice(self._until(self._reward_workers)).kill()
        self._allow_steps()  # a call that loses two workers counts as the reward's own fault

    def edited_data(self):
        with (self.user.folder / self.chance.choice(["train.jsonl", "eval.jsonl"])).open("a") as stream:
            stream.write('{"prompt": "1 + 1?", "answer": "2"}\n')

    def edited_template(self):
        (path := self.user.folder / "chat.jinja").write_text("edited " + path.read_text())

    def edited_reward(self):
        (self.user.folder / "weight.txt").write_text(str(self.chance.random()))
        (self.user.folder / "reward.py").write_text("raise SystemExit('edited')")

    def touched_model(self):
        os.utime(self.model / "model.safetensors")

    def damaged_row_cache(self):
        self._flip_a_bit(self.chance.choice(sorted(self.user.folder.glob("runs/.data/*.rows"))))

    def damaged_record(self):
        """An earlier attempt's record is cut off, or else the user's index of runs."""
        earlier = sorted(self.run.folder.glob("attempts/*/attempt"))[:-2]
        path = self.chance.choice([*earlier, self.user.folder / "state/slurm-rl/runs.jsonl"])
        path.write_bytes(path.read_bytes()[: self.chance.randrange(20)] + b"\0\xff")
        assert self.run.status()["state"] == "running"

    def strike(self, fault):
        """Let the run make a few more steps, and hit it with a fault meanwhile."""
        started = self.job is None
        if started:
            self.attempt += 1
            self.job = self.run.said(self.attempt, "attempt", seconds=TIMEOUT)
        if started and fault in self.ENDING and self.chance.random() < SHARE_IN_START_UP:
            time.sleep(self.chance.uniform(1, 10))
        else:
            self._held()
            self._allow_steps()
            time.sleep(self.chance.uniform(0, LONGEST_WAIT_SECONDS))
        getattr(self, fault)()
        if fault in self.ENDING:
            self._requeue_elsewhere()

    def _requeue_elsewhere(self):
        def waiting():
            return self.slurm("squeue", "-h", "-p", ",".join(PARTITIONS), "-t", "PENDING", "-o", "%i").split()

        self._until(lambda: waiting() or self.run.log(self.attempt + 1))  # it may start before it is seen to wait
        partition, self.job = self.chance.choice(PARTITIONS), None
        for id in waiting():
            self.slurm("scontrol", "update", f"JobId={id}", f"Partition={partition}", "ExcNodeList=", check=False)

    def _allow_steps(self):
        before, self.allowed_steps = self.allowed_steps, self.allowed_steps + STEPS_PER_EVENT
        (self.run.folder / f"hold-at-{before}").rename(self.run.folder / f"hold-at-{self.allowed_steps}")

    def _held(self):
        """Wait until this attempt has made all the steps that it may."""
        self._until((self.run.folder / f"attempts/{self.attempt:04}/held").exists)
        self._until(lambda: len(files.read_rows(self.run.folder / "metrics.jsonl")) > self.allowed_steps)

    def _until(self, condition):
        return self.run.until(condition, TIMEOUT)

    def _reward_workers(self):
        found = []
        for process in psutil.process_iter(["cmdline"]):
            with contextlib.suppress(psutil.Error):
                is_worker = "trainer.rewards.worker" in " ".join(process.info["cmdline"] or [])
                if is_worker and process.environ().get("RL_RUN_DIR") == str(self.run.folder):
                    found.append(process)
        return found

    @contextlib.contextmanager
    def _judge_down(self):
        (flag := self.run.folder / "judge-down").touch()
        yield
        flag.unlink()

    def _flip_a_bit(self, path):
        with path.open("r+b") as stream:
            at = self.chance.randrange(path.stat().st_size)
            os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, at)[0] ^ 1]), at)


def draw(events, chance):
    """Return each kind of fault about equally often, and those that end an attempt half as often, in random order."""
    kinds = [*Faults.ENDING, *Faults.PASSING, *Faults.PASSING]
    drawn = (kinds * events)[:events] if events >= len(kinds) else chance.sample(kinds, events)
    return chance.sample(drawn, events)


def write_task(folder, model, steps):
    """Write the run's inputs into `folder`, and return its settings."""
    folder.mkdir()
    common = chaos.settings(folder, model, steps)
    rows = [{"prompt": f"{n} + {n * n}?", "answer": "1", "padding": "x" * 30_000} for n in range(10)]
    tiny.make_data(folder / "train.jsonl", rows)  # large enough for the row cache
    (folder / "chat.jinja").write_text("{{ strftime_now('%d') }}" + tiny.TEMPLATE)
    (folder / "reward.py").write_text(REWARD)
    (folder / "weight.txt").write_text("2")
    return [*common, "data.chat_template=chat.jinja"]


def soak(folder, slurm, events, seed):
    chance, user, other = random.Random(seed), User(folder / "hit", slurm), User(folder / "unbroken", slurm)
    faults, model = draw(events, chance), Path(tiny.make_model(folder / "model"))
    doubled = sum(fault in ("error_on_one_rank", "long_reward_outage", "killed_reward_worker") for fault in faults)
    steps = STEPS_PER_EVENT * (events + doubled) + 2
    # Slower scoring and frequent timed saves make faults land in the middle of steps and saves.
    timing = ("cluster.env.REWARD_SECONDS=0.02", "checkpoint.every_minutes=0.002", "checkpoint.keep=4")
    limits = (
        f"scoring.timeout_seconds={TIMEOUT}",
        "scoring.outage_minutes=0.3",
        "retry.crashes=100",
        "retry.preemptions=100",
    )
    run = user.submit(*write_task(user.folder, model, steps), *timing, *limits, "name=hit")
    date = settings.load(run.folder / "config.yaml").data.date  # the test may run over midnight
    (run.folder / "hold-at-0").touch()  # long before the ranks have started

    striker = Faults(user, slurm, run, model, chance)
    for number, fault in enumerate(faults, 1):
        print(f"{time.strftime('%H:%M:%S')} {number:3} {fault}", flush=True)
        striker.strike(fault)
    (run.folder / f"hold-at-{striker.allowed_steps}").unlink()
    status = run.end()
    assert len(status["attempts"]) == 1 + sum(fault in Faults.ENDING for fault in faults), causes(status)
    unbroken = other.submit(*write_task(other.folder, model, steps), f"data.date={date}")
    unbroken.end()
    chaos.assert_same(run, unbroken)
    print(f"{events} faults, {status['step']} steps: the same metrics, and the same weights bit for bit")
    print(dict(collections.Counter(causes(status))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    scratch = Path(tempfile.mkdtemp(prefix="soak"))
    print(f"the runs are in {scratch}")
    with Cluster() as cluster:
        soak(scratch, cluster, arguments.events, arguments.seed)
