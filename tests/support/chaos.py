"""A two-node training run to interrupt, the ways to interrupt it, and what it must still equal."""

import contextlib
import os
import signal
import struct

import psutil
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

from tests.support import tiny

# The test holds a step still through these files, so that an event meets the run at a known place.
REWARD = """\
import os, pathlib, random, time

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    gate = pathlib.Path(os.environ["RL_RUN_DIR"])
    metrics, began = gate / "metrics.jsonl", time.monotonic()
    while (stop := next(gate.glob("hold-at-*"), None)) and metrics.read_text().count("\\n") > int(stop.name[8:]):
        if time.monotonic() > began + 2:  # the first call is made while the other responses are still generated
            pathlib.Path(os.environ["RL_ATTEMPT_DIR"], "held").touch()
        time.sleep(0.1)
    return sum(map(str.isdigit, solution_str)) / max(len(solution_str), 1) + random.random() / 10
"""


def settings(folder, model, steps):
    """Warm-up, decay, KL, several updates a step, evaluation, and an epoch that ends inside a step."""
    return [
        *("cluster=gb200", "cluster.device=cpu", "cluster.gpus_per_node=1", "gpus=2", "cluster.cpus_per_task=1"),
        f"model.path={model}",
        f"data.train={tiny.make_data(folder / 'train.jsonl', 10)}",
        f"data.eval={tiny.make_data(folder / 'eval.jsonl', 3)}",
        f"reward={tiny.make_reward(folder / 'reward.py', REWARD)}",
        *("algorithm.prompts_per_step=4", "algorithm.samples_per_prompt=4", "algorithm.updates_per_step=2"),
        *("algorithm.kl_coef=0.05", "rollout.max_new_tokens=6", "eval.every_steps=3", "checkpoint.every_steps=2"),
        *(f"train.steps={steps}", "train.lr=3e-3", "train.warmup_steps=5", "train.schedule=cosine"),
    ]


def signal_rank(run, rank, number=signal.SIGKILL):
    """True if that rank of this run had a process to signal."""
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            is_trainer = (process.info["cmdline"] or [])[-2:] == ["trainer", str(run.folder / "config.yaml")]
            if is_trainer and process.environ()["RANK"] == str(rank):
                os.kill(process.pid, number)
                return True
    return False


def plotted_steps(run, tag):
    steps = []
    for path in (run.folder / "tensorboard").iterdir():
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            steps += [event.step for value in event.summary.value if value.tag == tag]
    return sorted(steps)


def untimed(rows):
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def assert_same(run, unbroken):
    def weights(one):
        return {name: array.tobytes() for name, array in load_file(one.folder / "hf/model.safetensors").items()}

    assert untimed(run.metrics()) == untimed(unbroken.metrics())
    assert weights(run) == weights(unbroken)
    last = unbroken.metrics()[-1]["step"]
    assert [row["step"] for row in run.metrics()] == list(range(last + 1))
    assert plotted_steps(run, "train/reward") == list(range(1, last + 1))


STEPS = 18


class Victim:
    """A run that is held in scoring, two steps further on each time, until its attempt has been ended."""

    def __init__(self, user, slurm, model, *changes):
        self.slurm, self.attempt = slurm, 0
        self.run = user.submit(*settings(user.folder, model, STEPS), "cluster.sbatch.hold=true", *changes)
        self.gate = self.run.folder / "hold-at-2"
        self.gate.touch()

    def held(self):
        """Returns the job's id."""
        self.attempt += 1
        self.run.until(lambda: (self.run.folder / f"attempts/{self.attempt:04}/held").exists(), 300)
        return self.run.said(self.attempt, "attempt")

    def move_on(self, partition=None, steps=2):
        """Once the attempt has ended, and before the next one can get there, move the gate."""
        self.run.until(lambda: "ended" in self.run.log(self.attempt) or self.run.log(self.attempt + 1), 300)
        self.gate = self.gate.rename(self.gate.with_name(f"hold-at-{int(self.gate.name[8:]) + steps}"))
        if partition:
            (job,) = self.slurm.queued()
            self.run.until(lambda: self.slurm.job(job)["JobState"] == "PENDING")
            self.slurm("scontrol", "update", f"JobId={job}", f"Partition={partition}")

    def preempt(self, then=None):
        high = self.slurm.preempt(self.held())
        if then:
            self.run.until(lambda: high not in self.slurm.queued())
        self.move_on(then)
