"""Compares runs with and without partial rollouts: their decode steps, and how well they learn.

python -m benchmarks.partial

Both use the real trainer and vLLM with a tiny random model. The figures are counts, so a busy machine does not matter.
"""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path
from typing import Any

from tests.support import tiny
from tests.support.harness import Run, merged

# The model ends a response with a chance of about 4% at each token. At this learning rate, that stays so.
LONG_TAILS = {
    "algorithm": {"prompts_per_step": 8, "samples_per_prompt": 8},
    "rollout": {"max_new_tokens": 400},
    "train": {"steps": 12, "lr": 1e-7},
}
LEARNING = merged(tiny.LEARNS, {"rollout.max_new_tokens": 16, "train.steps": 24})
SEEDS = 3


def train(folder: Path, settings: dict[str, Any], partial: bool, seed: int = 0) -> list[dict[str, float]]:
    inputs = {"model.path": folder / "model", "data.train": folder / "rows.jsonl", "reward": folder / "reward.py"}
    changes = inputs | {"rollout.partial": partial, "seed": seed, "checkpoint.every_steps": 0}
    run = Run(Path(tempfile.mkdtemp(dir=folder)), merged(settings, changes))
    with contextlib.redirect_stdout(io.StringIO()) as log:
        codes = run.start().finish(timeout=3600)
    assert codes == [0], log.getvalue()
    return list(run.metrics())


def total(rows: list[dict[str, float]], name: str) -> float:
    return sum(row.get(f"train/{name}", 0) for row in rows)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tiny.make_model(folder / "model")
        tiny.make_data(folder / "rows.jsonl")
        tiny.make_reward(folder / "reward.py")
        print("partial  decode steps  trained tokens  stale share  ratio  mean/last reward of each seed  stale share")
        baseline = 0.0
        for partial in (False, True):
            rows = train(folder, LONG_TAILS, partial)
            steps, tokens = total(rows, "decode_steps"), total(rows, "response_tokens")
            baseline = baseline or steps / tokens
            runs = [train(folder, LEARNING, partial, seed) for seed in range(SEEDS)]
            rewards = " ".join(f"{total(run, 'reward') / len(run):.2f}/{run[-1]['train/reward']:.2f}" for run in runs)
            stale = statistics.fmean(total(run, "stale_share") / len(run) for run in runs)
            print(
                f"{partial!s:7} {steps:13.0f} {tokens:15.0f} {total(rows, 'stale_share') / len(rows):12.2f} "
                f"{steps / tokens / baseline:6.2f}  {rewards:29} {stale:12.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
