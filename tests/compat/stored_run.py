"""A small run directory that release 0.1.0 (commit d53cde9) wrote, and stopped in the middle of its second step.

`python -m tests.compat.stored_run RELEASE_FOLDER` made the archive, from a checkout of that commit. It is never made
again: a later format gets an archive of its own.
"""

import contextlib
import fcntl
import shutil
import sys
import tarfile
from pathlib import Path

from tests.support import tiny
from tests.support.cluster import User

ARCHIVE = Path(__file__).with_name("run-v1.tar.xz")
HOME = Path("/tmp/slurm-rl-run-v1")  # a run records absolute paths, so it is unpacked where it was made
SETTINGS = (
    "model.path=model data.train=data.jsonl data.eval=data.jsonl reward=reward.py:score cluster.device=cpu "
    "cluster.env.OMP_NUM_THREADS=1 rollout.max_new_tokens=6 algorithm.prompts_per_step=4 "
    "algorithm.samples_per_prompt=4 algorithm.updates_per_step=2 algorithm.kl_coef=0.05 train.lr=3e-3 train.steps=2 "
    "checkpoint.every_minutes=0.000001 checkpoint.keep=9 checkpoint.every_steps=1"
)
KEPT_CHECKPOINT = "step-000001+3"  # after the first of step 2's two updates
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
# While the file `stop` exists, it stops the trainer in the evaluation that ends step 2.
REWARD = f"""\
import os, signal, time
{tiny.REWARD}
def score(data_source, solution_str, ground_truth, extra_info=None):
    if os.path.exists("stop") and os.path.exists("runs/stored/checkpoints/{KEPT_CHECKPOINT}"):
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(10)
    return compute_score(data_source, solution_str, ground_truth)
"""


@contextlib.contextmanager
def unpacked():
    """Yield a user whose folder holds the stopped run `stored`, and what its unbroken twin ended with."""
    with HOME.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(HOME, ignore_errors=True)
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(HOME, filter="data")
        try:
            yield User(HOME)
        finally:
            shutil.rmtree(HOME)


def make(release):
    HOME.mkdir()
    shutil.copytree(release, HOME / "release")
    (HOME / "venv").symlink_to(sys.prefix)
    user = User(HOME, python=HOME / "venv/bin/python")
    user.env["PYTHONPATH"] = str(HOME / "release")
    tiny.make_model(HOME / "model", **SMALL)
    tiny.make_data(HOME / "data.jsonl", 8)
    tiny.make_reward(HOME / "reward.py", REWARD)
    settings = SETTINGS.split()
    twin = user.submit(*settings, "name=twin", "--wait")
    (HOME / "stop").touch()
    stored = user.submit(*settings, "name=stored", "--wait", code=1)
    for checkpoint in (stored.folder / "checkpoints").iterdir():
        if checkpoint.name != KEPT_CHECKPOINT:
            shutil.rmtree(checkpoint)
    kept = ["model", "data.jsonl", "reward.py", stored.folder, twin.folder / "metrics.jsonl", twin.folder / "hf"]
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in (HOME / name for name in kept):
            archive.add(path, path.relative_to(HOME), filter=lambda file: None if "__pycache__" in file.name else file)
    shutil.rmtree(HOME)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
