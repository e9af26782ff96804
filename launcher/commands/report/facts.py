"""What a report says about one run, read from its directory."""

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
from trainer.core import files, schema
from trainer.core.errors import UserError
from trainer.records import metrics

MEMORY = re.compile(r"(\w+) [\d.]+ s (\d+\.\d+) GiB")
ANSWERS = 4  # from each file of samples that is shown
LONGEST_TEXT = 6000

Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float  # the mean over the steps
    share: float
    gib: float | None
    beside: bool  # it runs on GPUs of its own, at the same time as the rest


@dataclass(frozen=True)
class Facts:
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
        flat = schema.flatten(self.settings.model_dump(mode="json"))
        return {key: _text(value) for key, value in flat.items()}

    @cached_property
    def rows(self) -> dict[int, dict[str, Any]]:
        rows = gates.read_metrics(self.run)
        if isinstance(self.settings, Training):
            algorithm = self.settings.algorithm
            for row in (row for row in rows.values() if gates.is_number(row.get("train/response_tokens"))):
                prompts = row.get("train/prompts") or algorithm.prompts_per_step
                answers = prompts * (algorithm.samples_per_prompt if self.settings.generates else 1)
                row["train/response_length"] = row["train/response_tokens"] / answers
        return rows

    def points(self, metric: str) -> Points:
        return [(step, row[metric]) for step, row in self.rows.items() if gates.is_number(row.get(metric))]

    def recent(self, metric: str, count: int = 10) -> float | None:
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
        """Each phase's most GiB on any rank, from the logs' `phases:` lines."""
        peaks: dict[str, float] = {}
        for attempt in (attempt for attempt in self.run.attempts() if attempt.log.exists()):
            with attempt.log.open(errors="replace") as log:
                for line in (line for line in log if " phases: " in line):
                    for phase, gib in MEMORY.findall(line):
                        peaks[phase] = max(peaks.get(phase, 0), float(gib))
        return peaks

    @cached_property
    def phases(self) -> list[Phase]:
        """The first step is left out if there are others, as it compiles and warms up."""
        steps = [step for step, _ in self.points("time/step")]
        steps = steps[1:] or steps

        def mean(name: str) -> float:
            seconds = dict(self.points(f"time/{name}"))
            return statistics.fmean(seconds.get(step, 0) for step in steps)

        if not steps or not (whole := mean("step")):
            return []
        apart = isinstance(self.settings, Training) and self.settings.generators > 0
        return [
            Phase(name, seconds, seconds / whole, self.memory.get(name), apart and name in ("generate", "score"))
            for name in metrics.PHASES
            if (seconds := mean(name)) or name in self.memory
        ]

    @cached_property
    def answers(self) -> dict[str, list[dict[str, str]]]:
        """Of the first and the last step and evaluation: answers from the best to the worst."""
        shown = {}
        for kind, title in (("train", "Training"), ("eval", "Evaluation")):
            paths = sorted((self.run.folder / "samples").glob(f"{kind}-[0-9]*.jsonl"))
            for path in dict.fromkeys(paths[-1:] + paths[:1]):
                rows = [row for row in files.read_rows(path) if isinstance(row, dict)]
                rows.sort(key=lambda row: -row["reward"] if gates.is_number(row.get("reward")) else float("inf"))
                places = dict.fromkeys((len(rows) - 1) * index // (ANSWERS - 1) for index in range(ANSWERS))
                if rows:
                    step = path.stem.partition("-")[2].lstrip("0") or "0"
                    shown[f"{title}, step {step}"] = [_answer(rows[place]) for place in places]
        return shown


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _short(text: str) -> str:
    """The end stays, since that is where the final answer is."""
    half, cut = LONGEST_TEXT // 2, len(text) - LONGEST_TEXT
    return f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}" if cut > 0 else text


def _answer(row: dict[str, Any]) -> dict[str, str]:
    prompt, reward = row.get("prompt", ""), row.get("reward")
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        prompt = "\n".join(f"{message.get('role')}: {_text(message.get('content'))}" for message in prompt)
    return {
        "prompt": _short(_text(prompt)),
        "response": _short(_text(row.get("response", ""))),
        "truth": _short(_text(row.get("ground_truth"))),
        "reward": f"{reward:.3g}" if gates.is_number(reward) else "none",
        "note": "cut at the length limit" if row.get("truncated") else "",
    }
