"""The data that a report shows about one run, read from its directory."""

import re
import statistics
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.commands.report.responses import Response, choose
from launcher.config.settings import Settings, Training
from launcher.runs import Run, gates, lines
from launcher.runs.diagnosis import Diagnosis, diagnose, fork_step
from launcher.runs.history import History
from launcher.runs.samples import as_text
from launcher.runs.status import Status
from trainer.core import schema, secrets
from trainer.records import derived, metrics

MEMORY = re.compile(r"\b(\w+) [\d.]+ s (\d+\.\d+) GiB")
RESPONSE_LENGTH = "train/response_length"
MAX_PHASES_LINE_BYTES = 4096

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
        return {key: as_text(value) for key, value in flat.items()}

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
        """Return a metric's finite values with their steps. Older runs' response lengths are derived."""
        if metric != RESPONSE_LENGTH or not isinstance(self.settings, Training):
            return self.history.points(metric)
        lengths, prompts = dict(self.history.points(metric)), dict(self.points("train/prompts"))
        for step, tokens in self.points("train/response_tokens"):
            responses = derived.responses(self.settings, {"train/prompts": prompts.get(step, 0)})
            lengths.setdefault(step, tokens / responses)
        return sorted(lengths.items())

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

    @property
    def knows_correct(self) -> bool:
        """Whether `eval/accuracy` means more than a reward above 0. A command's own metrics are taken as they are."""
        return not isinstance(self.settings, Training) or derived.knows_correct(self.settings, self.history.names)

    @cached_property
    def diagnosis(self) -> Diagnosis | None:
        return diagnose(self.run, self.settings) if self.trains and isinstance(self.settings, Training) else None

    @property
    def parent(self) -> Run | None:
        """The run from whose checkpoint this one started. It may no longer exist."""
        fork = self.settings.fork if isinstance(self.settings, Training) else None
        return Run(Path(fork.rpartition("@")[0])) if fork else None

    @property
    def fork_step(self) -> int:
        return fork_step(self.settings) if isinstance(self.settings, Training) else 0

    def is_fork_of(self, other: "Facts") -> bool:
        """Return whether `other` is the parent, and not a later run that has taken its name."""
        if not self.parent or self.parent.folder.resolve() != other.run.folder.resolve():
            return False
        ours, theirs = (dict(each.points("time/unix")).get(self.fork_step) for each in (self, other))
        return ours == theirs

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
    def responses(self) -> dict[str, list[Response]]:
        return choose(self.run)
