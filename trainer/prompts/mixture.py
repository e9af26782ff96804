"""Draws prompts from several streams in proportion to their weights. The result depends only on the seed."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from trainer.batch.state import Cursor, Position
from trainer.core import seeds
from trainer.core.errors import UserError
from trainer.data import SplitRows
from trainer.prompts.stream import MAX_TRIED_ROWS, Pool, Prompt, PromptStream, permutation

START = Cursor(next=0, skipped=0, credit=0.0)


def apportion(
    count: int, weights: Sequence[float], credits: Sequence[float], seed: int
) -> tuple[list[int], list[float]]:
    """Return how many of `count` prompts each source gets, and the sources' credits afterwards.

    Each gets its exact share, rounded down or up. Its credit is what the rounding has cost it so far, and those that
    are owed the most are rounded up, so the errors do not add up over the steps.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [count * weight / sum(exact) for weight in exact]
    counts = [math.floor(share) for share in shares]
    owed = [credit + float(share % 1) for credit, share in zip(credits, shares, strict=True)]
    uneven = [source for source, share in enumerate(shares) if share % 1]
    uneven.sort(key=lambda source: (-owed[source], seeds.derive(seed, "tie", source)))
    for source in uneven[: count - sum(counts)]:
        counts[source] += 1
        owed[source] -= 1
    return counts, owed


def interleave(counts: Sequence[int], seed: int) -> list[int]:
    """Return the source of each slot. Sources are spread evenly, so that every minibatch and rank gets a mix."""
    phases = [seeds.derive(seed, "phase", source) / 2**63 for source in range(len(counts))]
    places = [((k + phases[source]) / count, source) for source, count in enumerate(counts) for k in range(count)]
    return [source for _, source in sorted(places)]


class Mixture:
    """The streams of a split's sources. It is read like one `PromptStream`, and each source has its own epochs."""

    def __init__(self, rows: SplitRows, streams: Sequence[PromptStream], seed: int) -> None:
        self.dataset, self._streams, self._seed = rows, streams, seed
        self._origins = [view.origin for view, _ in rows.sources]
        self._numbers = {origin.key: number for number, origin in enumerate(self._origins)}

    def __getitem__(self, index: int) -> Prompt:
        source, own_index = self.dataset.locate(index)
        return self._tagged(source, self._streams[source][own_index])

    def at(self, position: int) -> Prompt:
        """Return a prompt of one pass over all rows, in a fixed order that mixes the sources."""
        source, own_index = self.dataset.locate(int(self._one_pass[position]))
        return self._tagged(source, self._streams[source].usable(own_index))

    def fits(self, prompt: Prompt) -> bool:
        return self._streams[self._numbers[prompt.source]].fits(prompt)

    def draw(
        self, position: Position, count: int, own: Collection[int], pool: Pool
    ) -> tuple[dict[int, Prompt], Position]:
        """Like `PromptStream.draw`. The slot of a prompt that does not fit goes to the next of the same source."""
        before = self._cursors(position)
        ends = [cursor["next"] for cursor in before]
        seed = seeds.derive(self._seed, "mixture", sum(ends))
        weights = [origin.weight for origin in self._origins]
        counts, credits = apportion(count, weights, [cursor["credit"] for cursor in before], seed)
        sources, prompts = interleave(counts, seed), dict[int, Prompt]()
        empty = list(range(count))
        while empty:
            for slot in empty:
                if slot in own:
                    prompts[slot] = self._tagged(sources[slot], self._streams[sources[slot]].at(ends[sources[slot]]))
                ends[sources[slot]] += 1
            empty = pool([slot for slot, prompt in prompts.items() if not self.fits(prompt)], count)
            for source, unfit in Counter(sources[slot] for slot in empty).items():
                stream, tried = self._streams[source], ends[source] - before[source]["next"]
                if unfit == counts[source] and tried >= min(2 * len(stream.dataset), MAX_TRIED_ROWS):
                    raise self._nothing_fits(source, "train")
        after = {
            origin.name: Cursor(next=end, skipped=cursor["skipped"] + end - cursor["next"] - drawn, credit=credit)
            for origin, cursor, end, drawn, credit in zip(self._origins, before, ends, counts, credits, strict=True)
        }
        return prompts, after

    def skipped(self, before: Position, after: Position, count: int) -> dict[str, float]:
        """Return the sums for the metrics of the rows that a draw has skipped."""
        cursors = zip(self._origins, self._cursors(before), self._cursors(after), strict=True)
        own = {f"source/{origin.name}/skipped_prompts": new["skipped"] - old["skipped"] for origin, old, new in cursors}
        return {"skipped_prompts": sum(own.values()), **own}

    def check_some_fit(self, fitting: Mapping[str, float]) -> None:
        """Refuse to evaluate if a source has no prompt. `fitting` counts them by `Prompt.source`."""
        for key, source in self._numbers.items():
            if not fitting.get(key):
                raise self._nothing_fits(source, "eval")

    @functools.cached_property
    def _one_pass(self) -> Sequence[int]:
        return permutation(len(self.dataset), self._seed, 0).tolist()

    def _cursors(self, position: Position) -> list[Cursor]:
        return [position[origin.name] if isinstance(position, dict) else START for origin in self._origins]

    def _tagged(self, source: int, prompt: Prompt) -> Prompt:
        return replace(prompt, index=self.dataset.starts[source] + prompt.index, source=self._origins[source].key)

    def _nothing_fits(self, source: int, split: str) -> UserError:
        return UserError(self._origins[source].explain(str(self._streams[source].nothing_fits(split))))


Prompts = PromptStream | Mixture  # of a split
