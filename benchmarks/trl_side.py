"""TRL's side of `benchmarks.speed`, run in the peers' environment: `trl_side.py JOB.json`. It writes a row a step."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

JOB = json.loads(Path(sys.argv[1]).read_text())
ROW: dict[str, float] = {}


class Timed(GRPOTrainer):
    def _generate_and_score_completions(self, *arguments: Any) -> Any:
        started = time.monotonic()
        batch = super()._generate_and_score_completions(*arguments)
        ROW["time/generate"] = time.monotonic() - started
        ROW["train/response_tokens"] = int(batch["completion_mask"].sum())
        ROW["train/prompt_tokens"] = int(batch["prompt_mask"].sum())
        return batch


class Clock(TrainerCallback):
    def on_step_begin(self, *arguments: Any, **options: Any) -> None:
        self.started = time.monotonic()

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        seconds = time.monotonic() - self.started
        with Path(JOB["metrics"]).open("a") as stream:
            stream.write(json.dumps(ROW | {"time/step": seconds, "time/train": seconds - ROW["time/generate"]}) + "\n")


def main() -> None:
    torch.set_num_threads(JOB["threads"])
    score = runpy.run_path(JOB["reward"])["compute_score"]

    def reward(completions: list[Any], **unused: Any) -> list[float]:
        return [score(solution_str=completion[0]["content"]) for completion in completions]

    options = GRPOConfig(
        output_dir=JOB["folder"],
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32", "attn_implementation": "sdpa"},
        max_steps=JOB["steps"],
        learning_rate=JOB["lr"],
        lr_scheduler_type="constant",
        num_generations=JOB["samples"],
        max_completion_length=JOB["new_tokens"],
        gradient_accumulation_steps=JOB["prompts"] * JOB["samples"] // JOB["options"]["per_device_train_batch_size"],
        beta=0.0,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **JOB["options"],
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(JOB["data"]).read_text().splitlines()])
    Timed(JOB["model"], reward, options, rows, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main()
