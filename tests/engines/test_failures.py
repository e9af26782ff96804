"""A failed attempt says which rank failed, where, and whether trying again can help."""

import errno
import functools
import sys
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.support import tiny
from tests.support.harness import rank, record, until
from tests.support.hooks import around_engine, at
from tests.support.hub import served
from trainer import settings
from trainer.core.attempt import Attempt
from trainer.core.files import read_note
from trainer.runtime import failures
from trainer.runtime.monitor import Monitor


class Listener(Monitor):
    """Counts the advances that it hears of while a file in the hub's cache is incomplete."""

    incomplete_files = 0

    def heartbeat(self):
        super().heartbeat()
        self.incomplete_files += any(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


def download_bytewise(url, cache, monitor):
    from trainer.resources import Resources

    monitor = Listener(monitor.attempt)
    constants.ENDPOINT, constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = url, str(cache), False
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.DOWNLOAD_CHUNK_SIZE = 1

    try:
        Resources(settings.load(Path(sys.argv[1]))[0], "cpu", monitor)
    finally:
        record("advances", monitor.incomplete_files)


def test_a_download_is_no_hang_while_bytes_arrive(new_run, tmp_path):
    content = '{"architectures": ["Unknown"]}'
    with served() as hub:
        hub.publish("org/model", {"config.json": content})
        program = functools.partial(download_bytewise, hub.url, tmp_path)
        attempt = new_run({"model.path": "org/model"}).go(program=program, ends=2)
    assert attempt.recorded("advances")[0] >= len(content)


def block_rank_1(job):
    record("timeout", job.monitor.timeout)
    job.monitor.timeout = 3
    while rank() == 1:
        time.sleep(1)


def test_the_watchdog_names_the_stuck_rank_and_phase_and_dumps_its_stack(new_run):
    attempt = new_run({"watchdog.minutes": 7}).go(2, hook=at("train", 2, block_rank_1), ends=1)
    failure = attempt.note("failure")
    assert (failure["cause"], failure["rank"], failure["phase"]) == ("hang", "1", "train")
    assert "rank 1 is stuck in train" in failure["error"]
    assert "in block_rank_1" in attempt.log
    assert attempt.recorded("timeout") == [7 * 60]


def raise_on_rank_1(job):
    if rank() == 1:
        raise ZeroDivisionError("planted")


def test_the_first_failure_is_on_record_and_not_its_echo(new_run):
    attempt = new_run().go(2, hook=at("train", 2, raise_on_rank_1), ends=1)
    failure = attempt.note("failure")
    assert (failure["cause"], failure["rank"], failure["error"]) == ("crash", "1", "ZeroDivisionError: planted")
    assert "in raise_on_rank_1" in attempt.log


def fail_while_generating(job):
    def step(original):
        original()
        raise_on_rank_1(job)
        return []

    if rank() == 1:
        around_engine(job, step=step)


def raise_on_rank_0(job):
    if rank() == 0:
        raise ZeroDivisionError("planted")


def test_an_error_on_one_rank_is_followed_by_a_save_and_changes_nothing(new_run, unbroken):
    run = new_run({"checkpoint.every_steps": 0, "checkpoint.keep": 1})
    first = run.go(2, hook=at("train", 2, fail_while_generating), ends=1)
    assert (first.note("failure")["phase"], run.checkpoints()) == ("generate", ["step-000002"])
    second = run.go(2, hook=at("train", 4, raise_on_rank_0, nth=2), ends=1)
    assert (second.note("failure")["rank"], run.checkpoints()) == ("0", ["step-000003+3"])
    assert second.log.count("Traceback") == 1
    run.go(2)
    run.assert_equals(unbroken(2))


def test_the_trainers_save_when_a_generator_rank_fails(new_run):
    run = new_run({"checkpoint.every_steps": 0, "rollout.gpus": 1})
    failure = run.go(2, hook=at("generate", 4, raise_on_rank_1), ends=1).note("failure")
    assert (failure["rank"], run.checkpoints()) == ("1", ["step-000002"])


def wait_for_the_rival(job):
    record("holding", True)
    until((job.config.run_dir / "rival-has-left").exists)


@pytest.mark.full
def test_a_second_trainer_cannot_write_the_same_run(new_run, unbroken):
    run = new_run()
    first = run.start(hook=at("train", 2, wait_for_the_rival))
    until(lambda: first.recorded("holding"))
    assert "another trainer is writing this run" in run.go(ends=1).note("failure")["error"]
    (run.dir / "rival-has-left").touch()
    assert first.finish() == [0]
    run.assert_equals(unbroken(1))


def allocate_too_much(job):
    torch.empty(1 << 60, dtype=torch.uint8)


def test_running_out_of_memory_is_named_with_a_remedy(new_run):
    failure = new_run().go(hook=at("train", 1, allocate_too_much), ends=1).note("failure")
    assert failure["cause"] == "out_of_memory"
    assert failure["error"].startswith("out of memory in train; lower train.micro_batch_tokens")


@pytest.mark.parametrize(
    ("error", "phase", "cause", "says"),
    [
        (torch.OutOfMemoryError("CUDA out of memory."), "train", "out_of_memory", "train.recompute"),
        (RuntimeError("CUDA Error: out of memory"), "handover", "out_of_memory", "rollout.gpu_memory_utilization"),
        (ValueError("No available memory for the cache blocks."), "start-up", "out_of_memory", "rollout."),
        (MemoryError(), "save", "out_of_memory", "in save"),
        (OSError(errno.ENOSPC, "No space left on device"), "export", "storage", "free some space"),
        (ModuleNotFoundError("vllm", name="vllm"), "start-up", "user_error", f"{sys.executable}: has no `vllm`"),
        (KeyError("memory"), "train", "crash", "KeyError"),
    ],
)
def test_an_exception_becomes_a_cause(tmp_path, error, phase, cause, says):
    monitor = Monitor(Attempt(folder=tmp_path))
    monitor.current = phase
    assert failures.report(error, monitor) != 0
    note = read_note(tmp_path / "failure")
    assert (note["cause"], note["phase"]) == (cause, phase)
    assert says in note["error"]


SOMETIMES = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return 1 / int(ground_truth) * len(solution_str)
"""


def test_reward_faults_are_counted_and_get_no_advantage(new_run, tmp_path):
    changes = {"train.steps": 1, "data.shuffle": False}
    run = new_run(changes | {"reward": tiny.make_reward(tmp_path / "reward.py", SOMETIMES)})
    assert "4 reward call(s) failed, such as: ZeroDivisionError" in run.go(2).log
    row = run.metrics()[1]
    assert (row["train/reward_faults"], row["eval/reward_faults"]) == (4, 1)
    assert row["train/zero_advantage_share"] < 4 / 16


UNRULY = """
from trainer.rewards import load

def compute_score(data_source, solution_str, ground_truth, extra_info):
    while extra_info["kind"] == "spins":
        pass
    if extra_info["kind"] == "right":
        return load("math")(data_source, "So it is #### 1,200", ground_truth)
    return {"nan": float("nan")}[extra_info["kind"]]
"""


def test_rewards_that_spin_raise_or_give_nan_are_counted_beside_a_right_answer(new_run, tmp_path):
    rows = [{"prompt": kind, "answer": 1200, "kind": kind} for kind in ("spins", "raises", "nan", "right")]
    changes = {"data": {"train": tiny.make_data(tmp_path / "rows.jsonl", rows), "shuffle": False}, "eval": {}}
    changes |= {"train.steps": 1, "algorithm.samples_per_prompt": 2, "scoring.timeout_seconds": 10}
    run = new_run(
        changes | {"reward": tiny.make_reward(tmp_path / "reward.py", UNRULY), "algorithm.updates_per_step": 1}
    )
    run.go(variables={"RL_CPUS": "2"})
    (row,) = run.metrics()
    assert (row["train/reward"], row["train/reward_faults"], row["train/all_right_prompts"]) == (1, 6, 1)


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import no_such_module", "does not import (ModuleNotFoundError"),
        ("def compute_score(**arguments): return None", "failed on every response (ValueError: returned None"),
    ],
)
def test_a_broken_reward_is_the_users_mistake(new_run, tmp_path, source, says):
    changes = {"reward": tiny.make_reward(tmp_path / "reward.py", source), "scoring.outage_minutes": 0.01}
    failure = new_run(changes).go(ends=2).note("failure")
    assert failure["cause"] == "user_error"
    assert says in failure["error"]


def test_a_gpu_run_never_falls_back_to_the_cpu(new_run):
    failure = new_run({"cluster.device": "cuda"}).go(ends=2).note("failure")
    assert failure["error"].startswith("cluster.device=cuda: torch finds no usable GPU")
