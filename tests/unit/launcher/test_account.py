"""The account of GPU-hours and the expected times, from made-up records and a made-up Slurm."""

import json
import os
import random
import time

import pytest

from tests.unit.launcher.test_damage import damaged
from trainer.records.phase_log import OF_GENERATORS, OF_TRAINERS, Reading

T = 1_800_000_000


class Records:
    """A run of job 7. Times count from `T`, and results are in GPU-seconds."""

    def __init__(self, user, steps=9):
        self.user, self.folder, self.rows, self.count = user, user.folder / "runs/a", [], 0
        record = {"version": 1, "cluster": "h100", "steps": steps, "history": [{"time": 1}]}
        user.write("runs/a/run.json", json.dumps(record))
        user.write("runs/a/jobs", "7 submitted\n")
        self.queue()

    def queue(self, state=None, start="N/A"):
        row = f"7\t{state}\ta\t{self.folder}\tResources\tjob.sbatch\t{start}\n" if state else ""
        self.user.on_path("squeue", f"cat {self.user.write('squeue.txt', row)}")

    def charge(self, state, start, end, gpus=0):
        tres = f"cpu=4,gres/gpu:h100={gpus},gres/gpu={gpus},node=1" if gpus else "cpu=4,node=1"
        self.rows.append(f"7\t{state}\ta\t{self.folder}\t{T + end}\t{T + start}\t{tres}\n")
        self.user.on_path("sacct", f"cat {self.user.write('sacct.txt', ''.join(self.rows))}")

    def attempt(self, ranks, start, end, cause, saved=None):
        self.count += 1
        note = {"job": 7, "nodes": "n", "ranks": ranks, "restart": self.count - 1, "start": T + start}
        self.note("attempt", **note, **({"end": T + end, "cause": cause} if end else {}))
        self.note("started")
        if saved:
            self.note("saved", step=saved[0], stage=saved[1])

    def note(self, name, **fields):
        text = "".join(f"{key}={value}\n" for key, value in fields.items())
        return self.user.write(f"runs/a/attempts/{self.count:04}/{name}", text)

    def log(self, began, first, *phases, ended=True, generators=0):
        """Write a reading after each phase, which is a name, its seconds, and the position that it reaches."""
        seconds, lines = {}, []
        for number, (name, length, position) in enumerate(phases, 1):
            seconds[name] = seconds.get(name, 0) + length
            unix, last = T + began + sum(seconds.values()), ended and number == len(phases)
            lines.append(Reading(unix, T + began, seconds, first, position, generators, last).to_line() + "\n")
        name = OF_GENERATORS if generators else OF_TRAINERS
        return self.user.write(f"runs/a/attempts/{self.count:04}/{name}", "".join(lines))

    def status(self):
        return json.loads(self.user("status", "a", "--json").stdout)

    def spent(self):
        status = self.status()
        assert sum(status["account"].values()) == pytest.approx(status["gpu_hours"])
        return {part: round(3600 * hours, 3) for part, hours in status["account"].items() if abs(hours) > 1e-9}


def two_steps(run):
    return run.log(
        10,
        (0, 0),
        *[("start-up", 20, (0, 0)), ("handover", 2, (0, 0)), ("generate", 30, (0, 1)), ("score", 5, (0, 2))],
        *[("train", 10, (0, 3)), ("evaluate", 4, (1, 0)), ("save", 3, (1, 0))],
        *[("handover", 2, (1, 0)), ("generate", 30, (1, 1)), ("score", 5, (1, 2)), ("train", 9, (1, 2))],
        ended=False,
    )


ONE_STEP = {"startup": 60, "weight_sync": 4, "generation": 60, "scoring": 10, "training": 20, "evaluation": 8}


def test_a_killed_attempt_loses_what_followed_its_checkpoint_and_its_last_moments_are_unattributed(user):
    run = Records(user)
    run.attempt(2, 4, None, None, saved=(1, 0))
    run.charge("NODE_FAIL", 0, 137)
    two_steps(run)
    assert run.spent() == ONE_STEP | {"saving": 6, "lost": 92, "unattributed": 14}
    run.note("saved", step=1, stage=2)
    assert run.spent()["lost"] == 18


def test_an_evaluation_of_a_step_that_was_not_known_at_submission_shows_that_step(user):
    run = Records(user, steps=0)
    user.write("runs/a/metrics.jsonl", json.dumps({"step": 12, "time/step": 1, "eval/reward": 0.5}) + "\n")
    assert (run.status()["step"], run.status()["steps"]) == (12, 12)


def test_attempts_of_two_sizes_and_a_checkpoint_that_the_next_could_not_use(user):
    run = Records(user)
    run.attempt(2, 0, 130, "crash", saved=(1, 2))
    run.charge("REQUEUED", 0, 130)
    two_steps(run)
    run.attempt(8, 200, 251, "completed", saved=(2, 0))
    run.charge("COMPLETED", 200, 251)
    run.log(201, (1, 0), ("start-up", 9, (1, 0)), ("train", 35, (2, 0)), ("export", 4, (2, 0)))
    more = {"startup": 60 + 80, "training": 20 + 280, "saving": 6 + 32, "shutdown": 16, "lost": 92}
    assert run.spent() == ONE_STEP | more
    assert [attempt["gpus"] for attempt in run.status()["attempts"]] == [2, 8]
    lines = [line.split() for line in user("status", "a").stdout.splitlines()]
    assert ["lost", "work", "0.026", "13.8%"] in lines and ["unattributed", "0.000", "0.0%"] in lines
    assert [line[:3] for line in lines[-3:]] == [["ATTEMPT", "JOB", "GPUS"], ["1", "7", "2"], ["2", "7", "8"]]


def test_an_attempt_without_a_checkpoint_loses_all_its_work_unless_it_still_runs(user):
    run = Records(user)
    run.attempt(1, 0, None, None)
    run.charge("FAILED", 0, 130)
    two_steps(run)
    assert run.spent() == {"startup": 30, "saving": 3, "lost": 97}
    run.queue("RUNNING")
    assert "lost" not in run.spent()


def test_what_follows_slurms_end_of_a_preempted_job_is_not_counted(user):
    run = Records(user)
    run.attempt(2, 0, 131, "preempted", saved=(1, 2))
    run.charge("PREEMPTED", 0, 101)
    two_steps(run)
    assert run.spent() == ONE_STEP | {"saving": 6, "weight_sync": 8, "generation": 90}


def test_generators_are_counted_by_their_own_log(user):
    run = Records(user)
    run.attempt(4, 0, 60, "crash", saved=(1, 0))
    run.charge("FAILED", 0, 60)
    run.log(0, (0, 0), ("start-up", 10, (0, 0)), ("wait", 20, (0, 2)), ("train", 10, (1, 0)), ("train", 20, (1, 1)))
    phases = [("start-up", 10, None), ("generate", 25, None), ("wait", 5, None), ("generate", 20, None)]
    run.log(0, None, *phases, generators=3)
    assert run.spent() == {"startup": 40, "generation": 75, "training": 10, "waiting": 20 + 15, "lost": 80}


def test_a_job_without_an_attempt_is_unattributed_and_gpus_without_a_rank_are_named(user):
    run = Records(user)
    run.attempt(2, 0, 130, "crash", saved=(1, 0))
    run.charge("REQUEUED", 0, 130, gpus=8)
    run.charge("NODE_FAIL", 500, 510, gpus=8)  # before the script could begin an attempt
    two_steps(run)
    assert run.spent() == ONE_STEP | {"saving": 6, "lost": 92, "unattributed": 20}
    assert "Slurm allocated 8 GPUs for the 2 rank(s) of attempt 1" in user("status", "a").stdout


def test_without_sacct_the_attempts_own_times_count(user):
    run = Records(user)
    run.attempt(2, 4, 132, "crash", saved=(1, 0))
    two_steps(run)
    assert run.spent() == ONE_STEP | {"startup": 52, "saving": 6, "lost": 92, "unattributed": 4}


def test_an_older_trainers_attempts_are_not_passed_off_as_measured(user):
    run = Records(user)
    run.attempt(2, 0, 100, "preempted")
    assert run.spent() == {"not_recorded": 200} and "SPENT ON" not in user("status", "a").stdout
    run.attempt(1, 200, 210, "completed")
    run.log(200, (3, 0), ("start-up", 4, (3, 0)), ("train", 6, (4, 0)))
    assert run.spent() == {"not_recorded": 200, "startup": 4, "training": 6}
    assert "not recorded by the run's trainer" in user("status", "a").stdout


def test_a_command_and_the_list_of_all_runs_have_no_account(user):
    run = Records(user, steps=None)
    run.attempt(2, 0, 1800, "completed")
    assert (run.status()["account"], run.status()["gpu_hours"]) == (None, 1)
    (listed,) = json.loads(user("status", "--json").stdout)
    assert (listed["account"], listed["disk"], listed["attempts"][0]["gpus"]) == (None, None, 2)


def test_a_damaged_log_changes_only_how_the_total_is_divided(user):
    run, rng = Records(user), random.Random(0)
    run.attempt(2, 0, 130, "crash", saved=(1, 0))
    content = (path := two_steps(run)).read_bytes()
    for _ in range(25):
        path.write_bytes(damaged(content, rng))
        assert sum(run.spent().values()) == pytest.approx(260, abs=0.01)


def test_the_expected_start_and_end(user):
    run = Records(user)
    run.queue("PENDING")
    assert "Slurm has no estimate of the start" in user("status", "a").stdout
    run.queue("PENDING", T)
    assert (run.status()["expected_start"], run.status()["expected_end"]) == (T, None)
    shown = time.strftime("start %m-%d %H:%M:%S", time.localtime(T))
    assert shown in user("status", "a").stdout and shown in user("status").stdout

    run.queue("RUNNING", T)
    run.attempt(2, -(10**8), None, None)
    noted = int(time.time()) - 100
    os.utime(run.note("progress", first_step=0, step=3, seconds_left=600.0), (noted, noted))
    assert (run.status()["expected_start"], run.status()["expected_end"]) == (None, noted + 600)
    assert time.strftime("end %m-%d %H:%M:%S", time.localtime(noted + 600)) in user("status", "a").stdout
