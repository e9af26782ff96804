"""The data that a report shows about one run, read from its directory."""

import json
import re
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.config import settings
from launcher.config.settings import Settings, Training
from launcher.runs import Run, gates
from launcher.runs.status import Status
from trainer.core import files, schema, secrets
from trainer.core.errors import UserError
from trainer.records import metrics

MEMORY = re.compile(r"(\w+) [\d.]+ s (\d+\.\d+) GiB")
RESPONSES = 4  # shown from each file of samples
MAX_TEXT_LENGTH = 6000

Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Phase:
    """The time and peak memory of one phase of a step."""

    name: str
    seconds: float  # the mean over the steps
    share: float
    gib: float | None
    concurrent: bool  # it runs on its own GPUs, at the same time as training


@dataclass(frozen=True)
class Facts:
    """One run's settings, metrics, phases and sample responses, each read on first use."""

    run: Run
    status: Status
    label: str

    @cached_property
    def settings(self) -> Settings:
        try:
            return settings.load(self.run.config)
        except UserError as error:
            raise UserError(f"{self.run.config}: cannot be read as settings; restore it\n{error}") from None

    @cached_property
    def flat_settings(self) -> dict[str, str]:
        flat = schema.flatten(secrets.masked(self.settings.model_dump(mode="json")))
        return {key: _text(value) for key, value in flat.items()}

    @cached_property
    def rows(self) -> dict[int, dict[str, Any]]:
        """The metrics by step, with the mean response length added."""
        rows = gates.read_metrics(self.run)
        if isinstance(self.settings, Training):
            algorithm = self.settings.algorithm
            for row in (row for row in rows.values() if gates.is_number(row.get("train/response_tokens"))):
                prompts = row.get("train/prompts") or algorithm.prompts_per_step
                responses = prompts * (algorithm.samples_per_prompt if self.settings.generates else 1)
                row["train/response_length"] = row["train/response_tokens"] / responses
        return rows

    def points(self, metric: str) -> Points:
        """Return a metric's finite values with their steps."""
        return [(step, row[metric]) for step, row in self.rows.items() if gates.is_number(row.get(metric))]

    def recent(self, metric: str, count: int = 10) -> float | None:
        """Return the mean of a metric's last `count` values, or None if it has none."""
        values = [value for _, value in self.points(metric)[-count:]]
        return statistics.fmean(values) if values else None

    @property
    def speed(self) -> float | None:
        return gates.speed(self.rows)

    @property
    def trains(self) -> bool:
        return isinstance(self.settings, Training) and not self.settings.eval.only

    @cached_property
    def memory(self) -> dict[str, float]:
        """The peak GiB of each phase over all ranks, from the `phases:` lines of the logs."""
        peaks: dict[str, float] = {}
        for attempt in (attempt for attempt in self.run.attempts() if attempt.log.exists()):
            with attempt.log.open(errors="replace") as log:
                for line in (line for line in log if " phases: " in line):
                    for phase, gib in MEMORY.findall(line):
                        peaks[phase] = max(peaks.get(phase, 0), float(gib))
        return peaks

    @cached_property
    def phases(self) -> list[Phase]:
        """The phases of a mean step. The first step, which compiles and warms up, is left out if there are others."""
        steps = [step for step, _ in self.points("time/step")]
        steps = steps[1:] or steps

        def mean(name: str) -> float:
            seconds = dict(self.points(f"time/{name}"))
            return statistics.fmean(seconds.get(step, 0) for step in steps)

        if not steps or not (step_seconds := mean("step")):
            return []
        disaggregated = isinstance(self.settings, Training) and self.settings.generators > 0
        return [
            Phase(
                name,
                seconds,
                seconds / step_seconds,
                self.memory.get(name),
                disaggregated and name in ("generate", "score"),
            )
            for name in metrics.PHASES
            if (seconds := mean(name)) or name in self.memory
        ]

    @cached_property
    def responses(self) -> dict[str, list[dict[str, str]]]:
        """Sample responses, from best to worst, of the first and the last training step and evaluation."""
        shown = {}
        for kind, title in (("train", "Training"), ("eval", "Evaluation")):
            paths = sorted((self.run.folder / "samples").glob(f"{kind}-[0-9]*.jsonl"))
            for path in dict.fromkeys(paths[-1:] + paths[:1]):
                rows = [row for row in files.read_rows(path) if isinstance(row, dict)]
                rows.sort(key=lambda row: -row["reward"] if gates.is_number(row.get("reward")) else float("inf"))
                indices = dict.fromkeys((len(rows) - 1) * index // (RESPONSES - 1) for index in range(RESPONSES))
                if rows:
                    step = path.stem.partition("-")[2].lstrip("0") or "0"
                    shown[f"{title}, step {step}"] = [_response(rows[index]) for index in indices]
        return shown


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shorten(text: str) -> str:
    """Remove the middle of a long text. The end is kept, because it holds the final answer."""
    half, excess = MAX_TEXT_LENGTH // 2, len(text) - MAX_TEXT_LENGTH
    return f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}" if excess > 0 else text


def _response(row: dict[str, Any]) -> dict[str, str]:
    prompt, reward = row.get("prompt", ""), row.get("reward")
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        prompt = "\n".join(f"{message.get('role')}: {_text(message.get('content'))}" for message in prompt)
    return {
        "prompt": _shorten(_text(prompt)),
        "response": _shorten(_text(row.get("response", ""))),
        "truth": _shorten(_text(row.get("ground_truth"))),
        "reward": f"{reward:.3g}" if gates.is_number(reward) else "none",
        "note": "truncated at the length limit" if row.get("truncated") else "",
    }
