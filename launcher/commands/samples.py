"""`samples`: prints the responses and episodes that a run has logged."""

import heapq
import itertools
import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from launcher import console
from launcher.config import settings
from launcher.config.settings import Training
from launcher.runs import Run
from launcher.runs.samples import Place, Sample, Samples, as_text
from trainer.core.errors import UserError

DEFAULT_COUNT = 3
SORTED_PER_PASS = 200_000  # to sort more samples than this, the files are read again, so that memory stays bounded


@dataclass(frozen=True)
class Query:
    """The options of the command."""

    step: int | None
    evaluation: bool
    worst: bool
    best: bool
    failed: bool
    end: str | None
    source: str | None
    count: int | None
    everything: bool
    as_json: bool

    def __post_init__(self) -> None:
        order = "--worst" if self.worst else "--best"
        failed = "--failed" if self.failed else "--end failed"
        if self.worst and self.best:
            raise UserError("--worst: cannot be used with --best; remove one of them")
        if self.everything and self.count is not None:
            raise UserError(f"--all: cannot be used with -n {self.count}; remove one of them")
        if self.by_reward and self.seeks_failures:
            raise UserError(f"{order}: cannot be used with {failed}, as a failed sample has no reward; remove one")

    @property
    def by_reward(self) -> bool:
        return self.worst or self.best

    @property
    def seeks_failures(self) -> bool:
        return self.failed or self.end == "failed"

    @property
    def limit(self) -> int:
        default = sys.maxsize if self.everything or self.as_json else DEFAULT_COUNT
        return min(self.count or default, sys.maxsize)

    @property
    def conditions(self) -> str:
        """What a sample needs in order to match, in words."""
        words = ["a failure"] * self.failed + ["a reward"] * self.by_reward
        words += [f"the end {self.end}"] * bool(self.end) + [f"the source {self.source}"] * (self.source is not None)
        return " and ".join(words)

    def matches(self, sample: Sample) -> bool:
        return (
            (not self.failed or sample.failed)
            and (not self.by_reward or sample.reward is not None)
            and self.end in (None, sample.end)
            and self.source in (None, sample.record.get("data_source"), sample.record.get("source"))
        )


class Search:
    """Finds the samples that a query selects, and counts those that it has read and those that matched."""

    def __init__(self, samples: Samples, steps: Sequence[int], query: Query, per_pass: int = SORTED_PER_PASS) -> None:
        self._samples, self._steps, self._query, self._per_pass = samples, steps, query, per_pass
        self.read = self.matched = 0
        self.sources: set[str] = set()

    def results(self) -> Iterator[Sample]:
        query = self._query
        if query.by_reward:
            yield from self._samples.at(self._by_reward())
            return
        matching = self._matching()
        yield from itertools.islice(matching, query.limit)
        if not query.as_json or query.seeks_failures:  # the closing messages need the counts
            for _ in matching:
                pass

    def _matching(self) -> Iterator[Sample]:
        self.read = self.matched = 0
        for sample in self._samples.read(self._steps):
            self.read += 1
            if len(self.sources) < 10 and isinstance(source := sample.record.get("data_source"), str):
                self.sources.add(source)
            if self._query.matches(sample):
                self.matched += 1
                yield sample

    def _by_reward(self) -> Iterator[Place]:
        sign, left = 1 if self._query.worst else -1, self._query.limit
        last = (float("-inf"), Place(0, "", 0))
        while left:
            keys = ((sign * (sample.reward or 0.0), sample.place) for sample in self._matching())
            chosen = heapq.nsmallest(min(left, self._per_pass), filter(last.__lt__, keys))
            yield from (place for _, place in chosen)
            if len(chosen) < self._per_pass:
                return
            last, left = chosen[-1], left - len(chosen)


def print_samples(run: Run, query: Query) -> None:
    """Print the samples that `query` selects: for a person, or as one JSON object per line."""
    config = settings.load(run.config)
    if not isinstance(config, Training):
        raise UserError(f"{run.name}: runs a command of its own, so it has no samples; `logs` prints its output")
    evaluation = query.evaluation or config.eval.only
    samples, kind = Samples(run, "eval" if evaluation else "train"), "evaluation" if evaluation else "training"
    if query.step is not None and query.step not in samples.steps:
        hint = f"it has them for {_steps(samples.steps)}" if samples.steps else _why_none(run, config, evaluation)
        raise UserError(f"--step {query.step}: {run.name} has no {kind} samples of that step; {hint}")
    steps = _choose_steps(samples.steps, query)
    search, shown = Search(samples, steps, query), 0
    for sample in search.results():
        _write(_as_json(sample) if query.as_json else _for_a_person(sample, evaluation))
        shown += 1
    sys.stdout.flush()
    if samples.damaged:
        console.notice(f"{samples.first_damaged}: is not a JSON object; {samples.damaged:,} such line(s) are left out")
    if not search.read:
        where = f" of {_steps(steps)}" if steps else ""
        console.say(f"{run.name} has no {kind} samples{where}; {_why_none(run, config, evaluation)}")
        return
    if (query.worst or query.seeks_failures) and not all(map(samples.has_every_rank, steps)):
        algorithm = config.algorithm
        if evaluation or algorithm.dynamic_sampling or search.read < algorithm.samples_per_step * len(steps):
            console.notice("only the logged part of the responses was searched; log.samples=all keeps all of them")
    population = f"{search.read:,} {kind} sample(s) of {_steps(steps)}"
    if not search.matched:
        unknown = query.source is not None and query.source not in search.sources and search.sources
        sources = f"; their sources include {', '.join(sorted(search.sources))}" if unknown else ""
        console.say(f"none of the {population} has {query.conditions}{sources}")
    elif not query.as_json:
        among = f"{search.matched:,} with {query.conditions}, among the " if search.matched < search.read else ""
        more = ["-n COUNT or --all shows more"] * (shown < search.matched)
        more += [f"--step chooses among {_steps(samples.steps)}"] * (len(samples.steps) > 1)
        _write("; ".join([f"Showing {shown:,} of the {among}{population}", *more]) + ".")
        sys.stdout.flush()  # a closed pipe must fail here, where click handles it, and not at exit


def _choose_steps(logged: list[int], query: Query) -> list[int]:
    if query.step is not None:
        return [query.step]
    if query.as_json:
        return logged
    return logged[::-1] if query.seeks_failures else logged[-1:]


def _steps(steps: Sequence[int]) -> str:
    """Name some steps: `step 3`, `steps 0, 5, 10`, `steps 1 to 9` or `40 steps from 0 to 195`."""
    first, last = min(steps), max(steps)
    if len(steps) > 2 and len(steps) == last - first + 1:
        return f"steps {first} to {last}"
    if len(steps) > 8:
        return f"{len(steps):,} steps from {first} to {last}"
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, sorted(steps)))}"


def _why_none(run: Run, config: Training, evaluation: bool) -> str:
    if not config.generates:
        return f"algorithm.name={config.algorithm.name} generates no responses"
    if config.log.samples == 0:
        return "it has log.samples=0, so raise that"
    if evaluation and not config.data.eval:
        return "it has no data.eval"
    if not evaluation and Samples(run, "eval").steps:
        return "--eval shows those of its evaluations"
    return f"`status {shlex.quote(run.name)}` shows how far it has come"


def _as_json(sample: Sample) -> str:
    """Return a sample's line of JSON, which is ASCII and has no control characters."""
    text = "\n\n".join(message.text for message in sample.prompt)
    own = {"step": sample.place.step, "prompt": text, "reward": sample.reward, "end": sample.end}
    return json.dumps(own | {"messages": sample.record.get("prompt")} | sample.record | own)


def _for_a_person(sample: Sample, evaluation: bool) -> str:
    """Return a header and the messages. Their text is indented, so that it cannot pass for a header or a role."""
    header = [f"{'evaluation at ' * evaluation}step {sample.place.step}", *sample.describe("row", "source")]
    header += sample.describe("reward") or ["no reward"]
    header += sample.describe("advantage", "length", "turns", "branches", "end", "error")
    sections = [(message.label, message.text) for message in (*sample.prompt, *sample.conversation)]
    for key in ("images", "ground_truth"):
        if sample.record.get(key) not in (None, ""):
            sections.append((key.replace("_", " "), as_text(sample.record[key])))
    body = "".join(f"{label}:\n    " + text.replace("\n", "\n    ") + "\n" for label, text in sections)
    return f"=== {', '.join(header)}\n{body}"


def _write(text: str) -> None:
    """Print text whatever it holds: a model can write characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding
    print(console.plain(text).encode(encoding, "backslashreplace").decode(encoding))
