"""A training step of ours beside one of TRL's GRPOTrainer: the same model, prompts, reward and threads, on the CPU.

python -m benchmarks.speed [--data GSM8K.jsonl]

TRL is installed into .venv-peers, with this environment's versions of torch and transformers.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from trainer.config import Config
from trainer.core import files, schema
from trainer.data import open_split
from trainer.records import catalog

ROOT = Path(__file__).parents[1]
MODEL, THREADS, PROMPTS, SAMPLES, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 4, 8, 1e-6
REWARD = "import zlib\ndef compute_score(solution_str, **rest): return zlib.crc32(solution_str.encode()) / 2**32\n"
TOPICS = ("the sea", "a city", "the moon", "a forest", "a dragon", "an old clock", "a long war", "two sisters")


@dataclass(frozen=True)
class Workload:
    new_tokens: int
    trl: dict[str, Any]  # docs/status-and-benchmarks.md lists the others that were tried


WORKLOADS = {
    "gsm8k": Workload(32, {"per_device_train_batch_size": 8}),
    "stories": Workload(256, {"per_device_train_batch_size": 4}),
}


def prompts(workload: str, data: str, count: int, folder: Path) -> list[Any]:
    if workload == "stories":
        asked = [f"Tell a long story about {TOPICS[n % len(TOPICS)]}." for n in range(count)]
        return [[{"role": "system", "content": "Write."}, {"role": "user", "content": text}] for text in asked]
    config = schema.validate(Config, {"model": {"path": MODEL}, "data": {"train": data}, "runs_dir": str(folder)})
    rows = open_split(config, "train")
    return [rows[index].messages for index in range(count)]


def peers_python() -> Path:
    python, uv = ROOT / ".venv-peers/bin/python", Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, python.parents[1]], check=True)
    same = [f"{name}=={version(name)}" for name in ("torch", "transformers")]
    subprocess.run(
        [uv, "pip", "install", "-q", "--python", python, "-r", ROOT / "benchmarks/peers.txt", *same], check=True
    )
    return python


def peak_of(command: list[Any], log: Path) -> int:
    """The most resident memory of a process, plus the most of each of its children."""
    variables = os.environ | {"OMP_NUM_THREADS": str(THREADS), "RL_CPUS": str(THREADS), "CUDA_VISIBLE_DEVICES": ""}
    peaks: dict[int, int] = {}
    with log.open("w") as stream, subprocess.Popen(command, env=variables, stdout=stream, stderr=stream) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for each in (parent := psutil.Process(process.pid), *parent.children()):
                    peaks[each.pid] = 1024 * int(
                        Path(f"/proc/{each.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                    )
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{command} failed:\n{log.read_text()[-3000:]}")
    return sum(peaks.values())


def ours(job: dict[str, Any], folder: Path) -> tuple[list[dict[str, float]], int]:
    """With a checkpoint in the background halfway, which TRL is spared."""
    settings = {
        "runs_dir": str(folder),
        "model": {"path": MODEL},
        "data": {"train": job["data"], "shuffle": False},
        "reward": job["reward"],
        "algorithm": {"prompts_per_step": PROMPTS, "samples_per_prompt": SAMPLES},
        "rollout": {"max_new_tokens": job["new_tokens"]},
        "train": {"steps": job["steps"], "lr": LR},
        "checkpoint": {"every_steps": job["steps"] // 2 + 1},
    }
    files.write_json(folder / "ours.yaml", settings)
    peak = peak_of([sys.executable, "-m", "trainer", folder / "ours.yaml"], folder / "ours.log")
    rows = files.read_rows(folder / "run/metrics.jsonl")
    saved = catalog.read_manifest(min(catalog.listed(folder / "run/checkpoints")))
    rows[-1]["background"] = saved["save_seconds"]
    return rows, peak


def trl(job: dict[str, Any], folder: Path) -> tuple[list[dict[str, float]], int]:
    files.write_json(folder / "trl.json", job | {"folder": str(folder / "trl"), "metrics": str(folder / "trl.jsonl")})
    peak = peak_of([peers_python(), "-P", ROOT / "benchmarks/trl_side.py", folder / "trl.json"], folder / "trl.log")
    return files.read_rows(folder / "trl.jsonl"), peak


def report(side: str, rows: list[dict[str, float]], peak: int) -> float:
    def median(key: str) -> float:
        return statistics.median(row.get(key, 0) for row in rows)

    times, step = sorted(row["time/step"] for row in rows), median("time/step")
    print(
        f"  {side:5} step {step:5.2f} s ({times[0]:.2f} to {times[-1]:.2f}): generate {median('time/generate'):.2f}, "
        f"train {median('time/train'):.2f}; peak {peak / 2**30:.2f} GiB; "
        f"{median('train/prompt_tokens'):.0f} prompt and {median('train/response_tokens'):.0f} answer tokens"
    )
    if side == "ours":
        floor = statistics.median(row["time/mfu"] * row["time/step"] for row in rows)
        elapsed = rows[-1]["time/unix"] - rows[0]["time/unix"] + rows[0]["time/step"]
        other = 1 - sum(row["time/generate"] + row["time/train"] for row in rows) / elapsed
        print(f"        floor {floor:.2f} s at the measured matrix rate; outside generate and train {other:.1%},")
        print(
            f"        or {other + rows[-1]['background'] / elapsed:.1%} if the checkpoint's writing hid behind nothing"
        )
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="openai/gsm8k:main:train", help="a file or a hub id")
    parser.add_argument("--steps", type=int, default=10, help="that are timed, after one that is not")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=("trl", "ours"), default=["trl", "ours"])
    parser.add_argument("--trl", type=json.loads, default={}, help="other GRPOConfig options, as JSON")
    given = parser.parse_args()
    data = str(Path(given.data).absolute()) if Path(given.data).exists() else given.data
    for name in given.workloads:
        with tempfile.TemporaryDirectory() as temporary:
            folder, workload = Path(temporary), WORKLOADS[name]
            rows = prompts(name, data, PROMPTS * (given.steps + 1), folder)
            (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": row}) + "\n" for row in rows))
            (folder / "reward.py").write_text(REWARD)
            job = {"model": MODEL, "data": str(folder / "rows.jsonl"), "reward": str(folder / "reward.py"), "lr": LR}
            job |= {"steps": given.steps + 1, "threads": THREADS, "prompts": PROMPTS, "samples": SAMPLES}
            job |= {"new_tokens": workload.new_tokens, "options": workload.trl | given.trl}
            print(f"{name}: {PROMPTS} prompts x {SAMPLES} answers of up to {workload.new_tokens} tokens", flush=True)
            steps = {}
            for side in given.sides:
                measured, peak = {"ours": ours, "trl": trl}[side](job, folder)
                steps[side] = report(side, measured[1:], peak)
            if len(steps) == 2:
                print(f"  ours is {steps['trl'] / steps['ours']:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
