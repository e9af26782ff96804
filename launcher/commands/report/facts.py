"""The data that a report shows about one run, read from its directory."""

import json
import os
import re
import statistics
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.config.settings import Settings, Training
from launcher.runs import Run, gates, history, lines
from launcher.runs.history import History
from launcher.runs.status import Status
from trainer.core import schema, secrets
from trainer.records import metrics

MEMORY = re.compile(r"\b(\w+) [\d.]+ s (\d+\.\d+) GiB")
RESPONSE_LENGTH = "train/response_length"
RESPONSES = 4  # shown from each file of samples
MAX_TEXT_LENGTH = 6000
MAX_PHASES_LINE_BYTES = 4096
MAX_SAMPLE_BYTES = 128 << 20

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
    """One run's settings, and its metrics, phases and sample responses, which are read on first use."""

    run: Run
    status: Status
    label: str
    settings: Settings

    @cached_property
    def flat_settings(self) -> dict[str, str]:
        flat = schema.flatten(secrets.masked(self.settings.model_dump(mode="json")))
        return {key: _text(value) for key, value in flat.items()}

    @cached_property
    def history(self) -> History:
        return History(self.run.folder / "metrics.jsonl")

    @property
    def damage(self) -> str | None:
        """A message about the lines of metrics.jsonl that cannot be read, if there are any."""
        if not self.history.damaged:
            return None
        return (
            f"{self.run.folder}/metrics.jsonl:{self.history.first_damaged}: is not a JSON object with a `step`; "
            f"{self.history.damaged:,} such line(s) are left out"
        )

    def points(self, metric: str) -> Points:
        """Return a metric's finite values with their steps. The mean response length is derived from the tokens."""
        if metric != RESPONSE_LENGTH or not isinstance(self.settings, Training):
            return self.history.points(metric)
        algorithm, prompts = self.settings.algorithm, dict(self.points("train/prompts"))
        per_prompt = algorithm.samples_per_prompt if self.settings.generates else 1
        return [
            (step, tokens / per_prompt / (prompts.get(step) or algorithm.prompts_per_step))
            for step, tokens in self.points("train/response_tokens")
        ]

    def recent(self, metric: str, count: int = 10) -> float | None:
        """Return the mean of a metric's last `count` values, or None if it has none."""
        values = [value for _, value in self.points(metric)[-count:]]
        return statistics.fmean(values) if values else None

    @property
    def speed(self) -> float | None:
        return gates.speed(self.history)

    @property
    def trains(self) -> bool:
        return isinstance(self.settings, Training) and not self.settings.eval.only

    @cached_property
    def memory(self) -> dict[str, float]:
        """The peak GiB of each phase over all ranks, from the `phases:` lines of the logs."""
        peaks: dict[str, float] = {}
        for attempt in (attempt for attempt in self.run.attempts() if attempt.log.exists()):
            with attempt.log.open("rb") as log:
                for line in (line for line in lines.read(log, MAX_PHASES_LINE_BYTES) if b" phases: " in line.text):
                    for phase, gib in MEMORY.findall(line.text.decode(errors="replace")):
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
        shown, folder = {}, self.run.folder / "samples"
        names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 - a path for each would be slow
        for kind, title in (("train", "Training"), ("eval", "Evaluation")):
            steps = {int(match[1]): name for name in names if (match := re.fullmatch(rf"{kind}-(\d+)\.jsonl", name))}
            for step in dict.fromkeys((max(steps), min(steps)) if steps else ()):
                if responses := _best_to_worst(folder / steps[step]):
                    shown[f"{title}, step {step}"] = responses
        return shown


def _best_to_worst(path: Path) -> list[dict[str, str]]:
    """Return `RESPONSES` of a file's responses, evenly spaced by reward. The file is never held in memory."""
    with path.open("rb") as stream:
        ranked, start = [], 0
        for line in lines.read(stream, MAX_SAMPLE_BYTES):
            if row := history.parse(line):
                ranked.append((-row["reward"] if gates.is_number(row.get("reward")) else float("inf"), start))
            start = stream.tell()
        ranked.sort()
        responses = []
        for index in dict.fromkeys((len(ranked) - 1) * part // (RESPONSES - 1) for part in range(RESPONSES) if ranked):
            stream.seek(ranked[index][1])
            responses.append(_response(history.parse(next(lines.read(stream, MAX_SAMPLE_BYTES)))))
        return responses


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
