"""The faults of the soak test. Each waits for evidence that it has met the run."""

import contextlib
import os
import re
import time

import psutil

from tests.support import cluster
from trainer.core import files
from trainer.records import catalog
from trainer.rewards.worker_process import WORKER

PARTITIONS = ("requeue", "cancel", "requeue-grace", "cancel-grace")
SHARE_IN_START_UP = 0.4
TIMEOUT = 600  # for any one wait; it only ends a test that has already failed

# The faults that end an attempt, with the causes that it may record. Slurm can kill a script before it records one.
ENDING = {
    "preemption": ("preempted", "requeued", "lost"),
    "requeue": ("requeued", "lost"),
    "node_down": ("node_failure", "requeued", "lost"),
    "killed_rank": ("crash",),
    "killed_ranks": ("crash",),
    "error_on_one_rank": ("crash",),
    "crash_without_controller": ("crash",),
    "damaged_checkpoint": ("crash",),
    "cancel_move_and_resume": ("cancelled", "lost"),
    "long_reward_outage": ("reward_outage",),
}
# The faults through which an attempt goes on.
PASSING = (
    *("controller_outage", "reward_outage", "killed_reward_worker", "edited_data", "edited_template"),
    *("edited_reward", "touched_model", "damaged_row_cache", "damaged_record"),
)

# It waits in the step after the one that the gate allows, reads a file beside it, and needs a service.
REWARD = """\
import os, pathlib, random, time

WEIGHT = float((pathlib.Path(__file__).parent / "weight.txt").read_text())

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if "SOAK_GATE" in os.environ:
        gate, metrics = pathlib.Path(os.environ["SOAK_GATE"]), pathlib.Path(os.environ["RL_RUN_DIR"], "metrics.jsonl")
        step = metrics.read_text().count("\\n")
        while not (gate / f"allow-{step}").exists():
            (gate / f"attempt-{os.environ['RL_ATTEMPT']}-held-in-{step}").touch()
            time.sleep(0.1)
        if (gate / "judge-down").exists():
            raise ConnectionError("the judge answered 503")
    return WEIGHT * (sum(map(str.isdigit, solution_str)) / max(len(solution_str), 1) + random.random() / 10)
"""


class Striker:
    """Hits a run with faults, each of which is a method, and lets it make at most one step for each."""

    def __init__(self, run, slurm, gate, model, chance):
        self.run, self.user, self.slurm = run, run.user, slurm
        self.gate, self.model, self.chance = gate, model, chance
        self.attempt, self.allowed, self.preemptions, self.causes = 1, -1, 0, []
        self._step_seconds, self._starting = 0.0, False
        self._notices = []  # for each, the first attempt that may print it, and its pattern

    def preemption(self):
        self._at_any_moment()
        self.slurm.preempt(self._job())
        self.preemptions += 1

    def requeue(self):
        self._at_any_moment()
        self.slurm("scontrol", "requeue", self._job())

    def node_down(self):
        self._at_any_moment()
        nodes = self.slurm("scontrol", "show", "hostnames", self.slurm.job(self._job())["NodeList"]).split()
        with self.slurm.down(self.chance.choice(nodes)):
            pass

    def killed_rank(self):
        self._at_any_moment()
        self._kill(self.chance.choice(self._ranks()))

    def killed_ranks(self):
        self._at_any_moment()
        self._kill(*self._ranks())

    def error_on_one_rank(self):
        """Rank 0 cannot write its samples."""
        self.wait_until_held()
        samples = self.run.folder / "samples"
        aside = samples.rename(samples.with_name("samples-aside"))
        self.allow_step()
        self._until("the error", lambda: "samples/" in self._note("failure").get("error", ""))
        aside.rename(samples)

    def crash_without_controller(self):
        self.wait_until_held()
        ranks = self._ranks()
        with self.slurm.controller_away():
            self._in_a_step()
            self._kill(*ranks)
            self._until("the job to miss the controller", self._says("the job waits for it"))

    def damaged_checkpoint(self):
        """The ranks are killed, and a bit of the newest checkpoint flips before the next attempt reads it."""
        self._in_a_step()
        self._kill(*self._ranks())
        newest = catalog.listed(self.run.folder / "checkpoints")[0]
        path = self.chance.choice(sorted(newest.glob("*.safetensors")))
        _flip_bits(path, [self.chance.randrange(path.stat().st_size)])
        self._expect_notice(f"{re.escape(newest.name)} is damaged")

    def cancel_move_and_resume(self):
        """The run gets another name, and goes on in a time zone where it is another day."""
        self._at_any_moment()
        self.user("cancel", self.run.folder)
        cluster.until(lambda: not self.slurm.queued(), TIMEOUT, "the cancelled job to leave the queue")
        self.run.folder = self.run.folder.rename(self.run.folder.with_name(f"hit-{self.attempt}"))
        self.user.env["TZ"] = "EAST-14" if self.user.env.get("TZ") == "WEST+12" else "WEST+12"
        self.user("resume", self.run.folder, f"cluster.partition={self._partition()}")

    def long_reward_outage(self):
        with self._judge_down():
            self._until("the run to give up", lambda: self._note("failure"))

    def controller_outage(self):
        """The run makes a whole step while the controller is stopped or paused."""
        self.wait_until_held()
        with self.slurm.controller_away(paused=self.chance.random() < 0.5):
            self.allow_step()
            self.wait_until_held()

    def reward_outage(self):
        noticed, recovered = self._says("retrying for up to"), self._says("service answers again")
        with self._judge_down():
            self._until("the run to notice the outage", noticed)
            time.sleep(self.chance.uniform(0, 2))
        self._until("the run to recover", recovered)

    def killed_reward_worker(self):
        """A worker or its keeper is killed. The step then ends, since a call that loses two workers is a fault."""
        self.wait_until_held()
        self._kill(self.chance.choice(self._processes("the reward's workers", WORKER, 4)))
        self.allow_step()
        self.wait_until_held()

    def edited_data(self):
        self._edit(self.chance.choice(["train.jsonl", "eval.jsonl"]), '{"prompt": "1 + 1?", "answer": "2"}\n')

    def edited_template(self):
        self._edit("chat.jinja", "edited")

    def edited_reward(self):
        self._edit("weight.txt", "1")
        (self.user.folder / "reward.py").write_text("raise SystemExit('edited')")

    def touched_model(self):
        self._in_a_step()
        os.utime(self.model / "model.safetensors")

    def damaged_row_cache(self):
        """Every row loses a bit, so that the next one drawn is damaged."""
        self.wait_until_held()
        rebuilt = self._says("the cache was rebuilt")
        for path in self.user.folder.glob("runs/.data/*.rows"):
            _flip_bits(path, [row.start() + 50 for row in re.finditer(b"x{100,}", path.read_bytes())])
        self.allow_step()
        self._until("the row cache to be rebuilt", rebuilt)

    def damaged_record(self):
        """An earlier attempt's record is cut off, or else the user's index of runs."""
        self._in_a_step()
        earlier = sorted(self.run.folder.glob("attempts/[0-9]*/attempt"))[:-1]
        path = self.chance.choice([*earlier, self.user.folder / "state/slurm-rl/runs.jsonl"])
        path.write_bytes(path.read_bytes()[: self.chance.randrange(20)] + b"\0\xff")
        assert (status := self.run.status())["state"] == "running", status

    def strike(self, fault):
        """Hit the run. If that ends the attempt, check its cause, and return when the next one has begun."""
        getattr(self, fault)()
        if fault in ENDING:
            self._until("the next attempt", self._steer_next_attempt)
            self.causes.append(self._note("attempt").get("cause"))
            assert self.causes[-1] in ENDING[fault], f"{fault} was recorded as {self.causes[-1]}{self._logs()}"
            self.attempt, self._starting = self.attempt + 1, True

    def allow_step(self):
        self.allowed += 1
        (self.gate / f"allow-{self.allowed}").touch()

    def wait_until_held(self):
        """Wait until this attempt has made all the steps that it may, and check the notices that are due by then."""
        self._until("the run to reach the gate", self._is_held)
        self._starting = False
        for first, pattern in [notice for notice in self._notices if notice[0] <= self.attempt]:
            logs = "".join(map(self.run.log, range(first, self.attempt + 1)))
            assert re.search(pattern, logs), f"no attempt from {first} on said `{pattern}`{self._logs()}"
            self._notices.remove((first, pattern))

    def warm_up(self, steps):
        """Let the run make some steps unharmed, so that it has checkpoints, and time the last one."""
        for _ in range(steps + 1):  # step 0 is the evaluation before training
            began = time.monotonic()
            self.allow_step()
            self.wait_until_held()
        self._step_seconds = time.monotonic() - began

    def finish(self, steps):
        """Let the run complete, and return its status."""
        self.wait_until_held()
        assert not self._notices, f"no attempt began after the faults that cause {self._notices}"
        while self.allowed < steps:
            self.allow_step()
        self._until("the run to complete", (self.run.folder / "completed").exists)
        return self.run.end()

    def _is_held(self):
        return (self.gate / f"attempt-{self.attempt}-held-in-{self.allowed + 1}").exists()

    def _in_a_step(self):
        """Return at a random moment of the next step: in its scoring, updates, evaluation, saves or generation."""
        self.wait_until_held()
        self.allow_step()
        time.sleep(self.chance.uniform(0, min(self._step_seconds, 2)))

    def _at_any_moment(self):
        if self._starting and self.chance.random() < SHARE_IN_START_UP:
            time.sleep(self.chance.uniform(0, 10))
        else:
            self._in_a_step()

    def _partition(self):
        """Return the partition whose mode of preemption is the next to be tried."""
        return PARTITIONS[self.preemptions % len(PARTITIONS)]

    def _steer_next_attempt(self):
        """Move a waiting job to the right partition, with all nodes, and return whether its attempt has begun."""
        waiting = self.slurm("squeue", "-h", "-p", ",".join(PARTITIONS), "-t", "PENDING", "-o", "%i", check=False)
        for job in waiting.split():
            changes = (f"Partition={self._partition()}", "ExcNodeList=")
            self.slurm("scontrol", "update", f"JobId={job}", *changes, check=False)  # it may have started meanwhile
        return self._folder(self.attempt + 1).exists()

    def _edit(self, name, addition):
        self._in_a_step()
        with (self.user.folder / name).open("a") as stream:
            stream.write(addition)
        self._expect_notice(f"{re.escape(name)}.* changed since the run was submitted")

    @contextlib.contextmanager
    def _judge_down(self):
        self.wait_until_held()
        (flag := self.gate / "judge-down").touch()
        self.allow_step()
        yield
        flag.unlink()

    def _ranks(self):
        return self._processes("both ranks", str(self.run.folder / "config.yaml"), 2)

    def _processes(self, what, argument, count):
        """Wait until this attempt has `count` processes with this argument, and return them by rank."""
        attempt = str(self._folder(self.attempt))

        def all_found():
            found = []
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error):
                    if argument in process.cmdline() and process.environ().get("RL_ATTEMPT_DIR") == attempt:
                        found.append((process.environ()["RANK"], process.pid, process))
            return len(found) == count and [process for *_, process in sorted(found)]

        return self._until(what, all_found)

    def _kill(self, first, *others):
        first.kill()
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):  # srun ends the others when the first has died
                process.kill()
        self._until("the killed processes to end", lambda: not any(cluster.is_alive(p.pid) for p in (first, *others)))

    def _job(self):
        return self._note("attempt")["job"]

    def _folder(self, attempt):
        return self.run.folder / f"attempts/{attempt:04}"

    def _note(self, name):
        return files.read_note(self._folder(self.attempt) / name)

    def _says(self, text):
        """Return a test for whether this attempt has logged the text once more than it has now."""
        before = self.run.log(self.attempt).count(text)
        return lambda: self.run.log(self.attempt).count(text) > before

    def _expect_notice(self, pattern):
        self._notices.append((self.attempt + 1, pattern))

    def _until(self, what, condition):
        """Wait for a condition, and fail at once if the next attempt begins or the run fails instead."""

        def reached():
            note = self._note("attempt")
            stopped = "verdict" in note or self._folder(self.attempt + 1).exists()
            value = condition()
            assert value or not stopped, f"attempt {self.attempt} ended ({note}) before {what}{self._logs()}"
            return value

        return cluster.until(reached, TIMEOUT, lambda: f"{what} in attempt {self.attempt}{self._logs()}")

    def _logs(self):
        numbers = range(max(self.attempt - 1, 1), self.attempt + 2)
        logs = "".join(f"\n--- attempt {number}\n{self.run.log(number)[-4000:]}" for number in numbers)
        return f"{logs}\n--- squeue\n{self.slurm('squeue', check=False)}"


def _flip_bits(path, offsets):
    with path.open("r+b") as stream:
        for at in offsets:
            os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, at)[0] ^ 1]), at)
