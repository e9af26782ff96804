"""Times a round of 64 episodes whose environment takes from 0.1 to 2 s for each answer.

python -m benchmarks.episodes [CASE ...]

Each case is evaluated three times by the real trainer: without waits, which gives the generation time; with waits; and
with waits in lock step. No schedule can beat the larger of the generation time and the slowest episode's waits.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tests.support import tiny
from trainer.core import files

EPISODES, TURNS = 64, 4
ENVIRONMENT = """\
import random
import time


class Slow:
    def __init__(self, waits):
        self.waits, self.waited = waits, 0.0

    def step(self, reply):
        seconds = random.uniform(0.1, 2) * self.waits
        time.sleep(seconds)
        self.waited += seconds
        return "go on.", 0.0, False

    def get_reward(self):
        return {"score": 0.0, "waited": self.waited}
"""


class Case(NamedTuple):
    model: str | None  # None stands for a tiny random model
    turn_tokens: int
    warm_up: bool = False  # time the evaluation after a training step, and not a process's first generation


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {"tiny": Case(None, 8, warm_up=True), "short": Case(SMOLLM2, 4), "long": Case(SMOLLM2, 24)}


def play(folder: Path, case: Case, waits: bool, lock_step: bool = False) -> tuple[float, float]:
    """Return the seconds of the round, and those that its slowest episode has waited."""
    run = folder / f"waits-{waits}-lock-step-{lock_step}"
    settings: dict[str, Any] = {
        "runs_dir": str(folder),
        "name": run.name,
        "model": {"path": case.model or str(folder / "model")},
        "data": dict.fromkeys(("train", "eval"), str(folder / "rows.jsonl")),
        "environment": f"{folder}/slow.py:Slow",
        "environment_kwargs": {"waits": waits},
        "rollout": {"max_turns": TURNS, "max_new_tokens": case.turn_tokens, "lock_step": lock_step},
        "eval": {"only": not case.warm_up, "temperature": 1.0},
        "log": {"samples": EPISODES},
    }
    if case.warm_up:
        settings |= {"train": {"steps": 1}, "algorithm": {"prompts_per_step": 1}}
    (folder / "config.yaml").write_text(json.dumps(settings))
    subprocess.run([sys.executable, "-m", "trainer", folder / "config.yaml"], check=True, stdout=subprocess.DEVNULL)
    metrics = files.read_rows(run / "metrics.jsonl")[-1]
    episodes = files.read_rows(run / f"samples/eval-{metrics['step']:06}.jsonl")
    assert len(episodes) == EPISODES and metrics["eval/turns"] == TURNS
    return metrics["time/evaluate"], max(episode["details"]["waited"] for episode in episodes)


def main() -> None:
    print("case   generation  slowest waits   round  ratio  in lock step  ratio  (seconds)")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as temporary:
            folder, case = Path(temporary), CASES[name]
            (folder / "slow.py").write_text(ENVIRONMENT)
            tiny.make_data(
                folder / "rows.jsonl", [{"prompt": f"tell a story about {n} cats."} for n in range(EPISODES)]
            )
            if not case.model:
                tiny.make_model(folder / "model")
            (generation, _), (seconds, waited) = play(folder, case, False), play(folder, case, True)
            locked, least = play(folder, case, True, lock_step=True)[0], max(generation, waited)
        print(
            f"{name:6} {generation:10.1f} {waited:14.1f} {seconds:7.1f} {seconds / least:6.2f} {locked:13.1f} "
            f"{locked / least:6.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
