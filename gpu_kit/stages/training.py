"""Stage 2: complete SFT runs of the real trainer. A run that is stopped and resumed must match an uninterrupted one."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from gpu_kit import policies, train
from gpu_kit.machine import Machine
from gpu_kit.stages import gradients
from tests.support import reference, tiny
from trainer.batch.samples import Sample
from trainer.core import files
from trainer.core.attempt import EXIT_STOPPED

STEPS, STOP_IN = 8, 3
ROWS = [{"prompt": f"{n} + {n}?", "response": f"the sum is {2 * n}"} for n in range(16)]
# Flash attention's backward pass adds in no fixed order, so on a GPU no two runs are the same bit for bit.
RESUME_TOLERANCE = 0.1  # of the norm of the total update
LEARNED = 0.9  # the exported model's loss must be below this share of the base model's


class Run:
    """A run of the trainer in a subprocess, with its own folder."""

    def __init__(self, machine: Machine, settings: dict[str, Any]) -> None:
        self._folder = machine.new_folder()
        self.dir, self._log = self._folder / "run", self._folder / "log"
        location = {
            "name": "run",
            "runs_dir": str(self._folder),
            "cluster": {"device": machine.device.torch_device.type},
        }
        (self._folder / "config.yaml").write_text(json.dumps(settings | location))

    def start(self, stop_in: int = 0) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", train.__name__, "config.yaml"]
        variables = os.environ | {train.STOP_IN: str(stop_in), "RL_CPUS": "1"}
        with self._log.open("a") as log:
            return subprocess.Popen(command, cwd=self._folder, env=variables, stdout=log, stderr=log)

    def finish(self, process: subprocess.Popen[bytes], expected: int) -> None:
        code = process.wait()
        print(self.log, flush=True)
        if code != expected:
            raise RuntimeError(f"the trainer exited with {code} instead of {expected}: {self.log[-2500:]}")

    @property
    def log(self) -> str:
        return files.read_text(self._log)

    def losses(self) -> list[float]:
        return [row["train/loss"] for row in files.read_rows(self.dir / "metrics.jsonl") if "train/loss" in row]


def weights_in(folder: Path) -> torch.Tensor:
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])


def loss_in_transformers(folder: Path) -> float:
    """Return a model's mean loss on the responses."""
    model, encode = reference.load(folder), functools.partial(tiny.make_tokenizer().encode, add_special_tokens=False)
    samples = [Sample(0, encode(f"<bos>{row['prompt']}\n="), encode(row["response"]), None, False) for row in ROWS]
    with torch.no_grad():
        return -torch.cat([reference.logprobs(model, sample, 1.0) for sample in samples]).mean().item()


def run(machine: Machine, family: str = "qwen3", lora_rank: int = 0, **options: Any) -> dict[str, Any]:
    """Train twice, once with a stop and a resume, and compare the exported weights."""
    model = gradients.make_model(machine.new_folder(), family)
    settings = {
        "model": {"path": str(model), "dtype": "bfloat16"},
        "data": {"train": str(tiny.make_data(machine.new_folder() / "rows.jsonl", ROWS))},
        "algorithm": {"name": "sft", "prompts_per_step": 8},
        "train": {"steps": STEPS, "lr": 3e-3} | options,
        "lora": {"rank": lora_rank},
    }
    unbroken, broken = Run(machine, settings), Run(machine, settings)
    with unbroken.start() as beside:
        broken.finish(broken.start(STOP_IN), EXIT_STOPPED)
        broken.finish(broken.start(), 0)
        unbroken.finish(beside, 0)

    base, straight, resumed = (weights_in(folder) for folder in (model, unbroken.dir / "hf", broken.dir / "hf"))
    difference = policies.relative_error(resumed - base, straight - base)
    before, after = loss_in_transformers(model), loss_in_transformers(broken.dir / "hf")
    return {
        "losses": broken.losses(),
        "unbroken_losses": unbroken.losses(),
        "identical": torch.equal(resumed, straight),
        "resume_error": difference,
        "base_loss": before,
        "exported_loss": after,
    } | policies.problems(
        {
            "the second attempt did not continue from a checkpoint": "continuing from" not in broken.log,
            "the run does not have one row for each step": len(broken.losses()) != STEPS,
            "the resumed run differs from the unbroken one": not difference < RESUME_TOLERANCE,
            "the exported model has not learned": not after < LEARNED * before,
        }
    )


CASES = {
    "megatron": functools.partial(run),
    "fsdp": functools.partial(run, backend="fsdp"),
    "megatron-lora": functools.partial(run, lora_rank=8),
    "megatron-moe-optimizer-on-host": functools.partial(run, family="qwen3_moe", optimizer_on_host=True),
    "fsdp-lora": functools.partial(run, backend="fsdp", lora_rank=8),
}
