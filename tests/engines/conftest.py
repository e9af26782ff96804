import functools

import pytest
import torch

from tests.support import tiny
from tests.support.harness import Run, merged
from trainer import devices

devices.hide_packages()  # as in a rank, or making a tiny Qwen3.5 would import flash-linear-attention
torch.set_num_threads(1)  # the references are so small that more threads only wait for each other

# Everything that a resume must get right is in play: warm-up, decay, KL, two updates a step, and 8 prompts at 4 a step.
BUSY = {
    "algorithm": {"prompts_per_step": 4, "samples_per_prompt": 4, "updates_per_step": 2, "kl_coef": 0.05},
    "rollout": {"max_new_tokens": 6},
    "train": {"steps": 6, "lr": 3e-3, "warmup_steps": 4, "schedule": "cosine", "micro_batch_tokens": 40},
    "checkpoint": {"every_steps": 2},
    "eval": {"every_steps": 3},
}


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = tiny.make_data(folder / "prompts.jsonl", 8)
    return {
        "model": {"path": tiny.make_model(folder / "model")},
        "data": {"train": data, "eval": data},
        "reward": tiny.make_reward(folder / "reward.py"),
    }


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny.make_model`, once for each set of arguments. Leave the folder as it is."""

    @functools.cache
    def make(family, **options):
        return str(tiny.make_model(tmp_path_factory.mktemp(family), family, **options))

    return make


@pytest.fixture(scope="session")
def new_run(inputs, tmp_path_factory):
    """Makes a run of BUSY with some dotted keys changed."""
    runs = []

    def make(changes=None):
        runs.append(Run(tmp_path_factory.mktemp("run"), merged(inputs | BUSY, changes or {})))
        return runs[-1]

    yield make
    for run in runs:
        for attempt in run.attempts:
            attempt.kill()


@pytest.fixture(scope="session")
def unbroken(new_run):
    """BUSY, run to its end in one attempt on this many ranks."""
    runs = {}

    def get(ranks):
        if ranks not in runs:
            run = new_run({"checkpoint.keep": 9})
            run.go(ranks)
            runs[ranks] = run
        return runs[ranks]

    return get


@pytest.fixture(scope="session")
def dapo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dapo")
    rows = [{"prompt": f"{n}?", "n": n} for n in range(12)]
    return {
        "data.eval": None,
        "eval": {},
        "algorithm": {"name": "dapo", "prompts_per_step": 3, "samples_per_prompt": 6, "updates_per_step": 2},
        "algorithm.overlong_tokens": 3,
        "data.train": tiny.make_data(folder / "rows.jsonl", rows),
        "data.shuffle": False,
        "reward": tiny.make_reward(folder / "reward.py", tiny.MIXED_REWARD),
        "train.steps": 2,
    }
