"""Writes run directories whose metrics are given step by step, as the trainer would have left them."""

import json

from launcher.config import settings
from launcher.runs import Run, registry

# A step of 64 prompts with 8 responses each, in which nothing is wrong.
STEP = {
    "train/reward": 0.3,
    "train/reward_faults": 0,
    "train/all_right_prompts": 4,
    "train/all_wrong_prompts": 12,
    "train/zero_advantage_share": 0.25,
    "train/truncated_share": 0.02,
    "train/response_tokens": 51200,
    "train/entropy": 0.8,
    "train/clipped_share": 0.001,
    "train/skipped_updates": 0,
    "train/loss": 0.01,
    "train/lr": 1e-6,
    "time/step": 100,
    "time/train": 50,
}
ALL_WRONG = {"train/reward": 0, "train/zero_advantage_share": 1, "train/all_right_prompts": 0}
ALL_WRONG |= {"train/all_wrong_prompts": 64}
ALL_RIGHT = ALL_WRONG | {"train/reward": 1, "train/all_right_prompts": 64, "train/all_wrong_prompts": 0}
CUT_OFF = ALL_WRONG | {"train/truncated_share": 0.98}
OWN_REWARD = "reward=mine.py:score"


def rewards(*values):
    return [{"train/reward": value} for value in values]


def write_steps(run, steps):
    """Write metrics.jsonl, in which each step is `STEP` with the given changes."""
    rows = ({"step": step, "time/unix": step} | STEP | changes for step, changes in enumerate(steps, 1))
    (run.folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def make(user, name, steps, *arguments):
    """Write a completed run with these steps and settings."""
    run, config = Run(user.folder / "runs" / name), user.settings("recipe=r.yaml", f"name={name}", *arguments)
    user.write(f"runs/{name}/config.yaml", settings.dump(config))
    run.write_record({"cluster": "local", "steps": len(steps), "gates": [], "history": [{"time": 0}]})
    write_steps(run, steps)
    run.completed.touch()
    registry.remember(run)
    return run
