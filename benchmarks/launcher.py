"""`submit` beside a bare submitit script, and `status` over 500 runs beside one, on whichever Slurm answers.

python -m benchmarks.launcher [KEY=VALUE ...]

The settings go to `submit`, for a site that needs an account. Every job is held, and cancelled before it could start.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.commands import submit
from launcher.runs import Run
from trainer.core import files

RUNS, STEPS, REPEATS = 500, 300, 15
BARE = """
import submitit
executor = submitit.AutoExecutor("bare", cluster="slurm")
executor.update_parameters(timeout_min=5, slurm_additional_parameters={"hold": True})
print(executor.submit(print).job_id)
"""
# The least that any command could cost with the launcher's libraries.
LIBRARIES = "import click, jinja2, pydantic, yaml\nclass Settings(pydantic.BaseModel): steps: pydantic.PositiveInt"
MODEL = {"architectures": ["LlamaForCausalLM"], "num_attention_heads": 16, "num_hidden_layers": 2}
MODEL |= dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings"), 2048)


def timed(commands: dict[str, list[str]]) -> tuple[list[float], list[str]]:
    """The median seconds of commands that take turns, and all that they printed."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    printed = []
    for _ in range(REPEATS):
        for name, command in commands.items():
            started = time.monotonic()
            done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
            seconds[name].append(time.monotonic() - started)
            if done.returncode:
                sys.exit(done.stderr)
            printed.append(done.stdout)
    return [statistics.median(each) for each in seconds.values()], printed


def with_a_past(run: Run, job: str) -> None:
    """Two attempts, and a row for each step."""
    now = int(time.time())
    for number in (1, 2):
        (folder := run.folder / f"attempts/{number:04}").mkdir(parents=True)
        note = {"job": job, "nodes": "n1", "ranks": 8, "start": now, "end": now + 60, "cause": "preempted"}
        notes: dict[str, dict] = {"attempt": note, "progress": {"first_step": 0}, "saved": {"step": STEPS - 5}}
        for name, fields in notes.items():
            (folder / name).write_text("".join(f"{key}={value}\n" for key, value in fields.items()))
    figures = {f"train/{n}": 1 / 3 for n in ("reward", *range(30))} | {
        "time/unix": now + 1,
        "time/total_gpu_seconds": 9,
    }
    (run.folder / "metrics.jsonl").write_text("".join(json.dumps({"step": n} | figures) + "\n" for n in range(STEPS)))


def measure(settings: list[str], jobs: list[str]) -> None:
    Path("model").mkdir()
    files.write_json(Path("model/config.json"), MODEL)
    Path("model/model.safetensors").touch()
    Path("data.jsonl").write_text("".join(json.dumps({"prompt": f"{n}?", "answer": n}) + "\n" for n in range(500)))
    Path("r.yaml").write_text("model: {path: model}\ndata: {train: data.jsonl}")
    settings = ["recipe=r.yaml", "cluster=h100", "gpus=1", "cluster.sbatch.hold=true", *settings]

    ours = ["-m", "launcher", "submit", "--json", *settings]
    (bare, least, seconds), printed = timed({"bare": ["-c", BARE], "least": ["-c", LIBRARIES + BARE], "ours": ours})
    jobs += [json.loads(text)["job_id"] if "{" in text else text.strip() for text in printed]
    print(f"submit {seconds:.3f} s, bare submitit {bare:.3f} s: {seconds / bare:.2f} times")
    print(f"bare submitit after importing our libraries {least:.3f} s: {least / bare:.2f} times")

    for _ in range(RUNS - REPEATS):
        with contextlib.redirect_stderr(io.StringIO()):
            started = submit.submit(settings, (), dry=False, here=False)
        jobs += [started.job_id] if started else []
    runs = [Run(folder) for folder in Path("runs").glob("r-*")]
    for run in runs:
        with_a_past(run, run.submissions()[0].job_id)
    subprocess.run(["scancel", *jobs[:-50]], check=True)
    for flags in ([], ["--json"]):
        status = ["-m", "launcher", "status", *flags]
        (one, every), _ = timed({"one": [*status, runs[0].name], "all": status})
        print(f"{' '.join(status[2:])} of {len(runs)} runs {every:.3f} s, of one {one:.3f} s: {every / one:.2f} times")


def main() -> None:
    jobs: list[str] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_STATE_HOME"] = folder
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed launcher is not compiled for each command
        try:
            measure(sys.argv[1:], jobs)
        finally:
            subprocess.run(["scancel", "--quiet", *jobs], capture_output=True)


if __name__ == "__main__":
    main()
