"""Distributes an update's samples over replicas and micro-batches. Every rank computes the same plan."""

import heapq
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from trainer.config.budgets import KEYS_PER_TOKEN

PROMPT_SHARE = 32  # once a bundle is this many times its prompt, a larger one saves little and is harder to place


class Size(NamedTuple):
    id: int
    key: int  # equal for samples with the same prompt
    prompt: int
    tokens: int  # with the prompt


@dataclass
class Bundle:
    """Samples that go through the model together and share one copy of their prompt."""

    ids: list[int]
    tokens: int


def bundle(sizes: Iterable[Size], replicas: int, budget: int) -> list[Bundle]:
    """Bundle the samples of each prompt. A group is split if it exceeds the budget or would leave replicas idle."""
    groups = [list(group) for _, group in groupby(sorted(sizes), lambda size: size.key)]
    fair = -(-sum(_shared(group) for group in groups) // replicas)
    bundles = []
    for group in groups:
        prompt, total = group[0].prompt, _shared(group)
        limit = max(min(budget, fair + prompt, PROMPT_SHARE * prompt) - prompt, 1)
        own = {size.id: _added(size) for size in group}
        for ids in balance(own, 1, limit)[0] if total > prompt + limit else [list(own)]:
            bundles.append(Bundle(ids, prompt + sum(own[id] for id in ids)))
    return bundles


def _shared(group: list[Size]) -> int:
    return group[0].prompt + sum(map(_added, group))


def _added(size: Size) -> int:
    return max(size.tokens - size.prompt, -(-size.tokens // KEYS_PER_TOKEN))


def balance(
    lengths: Mapping[int, int], replicas: int, budget: int, agree: Callable[[int], int] = lambda rounds: rounds
) -> list[list[list[int]]]:
    """Return the ids for each replica and micro-batch, given the tokens of each id. One above the budget goes alone.

    Every replica gets the same number of micro-batches, some of them perhaps empty, so that none waits in a collective
    for ever. `agree` may raise that number. Micro-batches that run at the same time have similar sizes, because expert
    parallelism makes them wait for each other.
    """
    ids = sorted(lengths, key=lambda id: (-lengths[id], id))
    fewest = max(1, -(-sum(min(length, budget) for length in lengths.values()) // (budget * replicas)))
    enough = max(1, -(-len(ids) // replicas))
    while fewest < enough:
        rounds = (fewest + enough) // 2
        if all(load <= budget or len(members) == 1 for load, members in _fill(ids, lengths, rounds * replicas)):
            enough = rounds
        else:
            fewest = rounds + 1
    bins = sorted(_fill(ids, lengths, agree(enough) * replicas), reverse=True)
    plan: list[list[list[int]]] = [[] for _ in range(replicas)]
    totals = [0] * replicas
    for start in range(0, len(bins), replicas):
        idlest = sorted(range(replicas), key=totals.__getitem__)
        for replica, (load, members) in zip(idlest, bins[start : start + replicas], strict=True):
            plan[replica].append(sorted(members))
            totals[replica] += load
    return plan


def _fill(longest_first: list[int], lengths: Mapping[int, int], count: int) -> list[tuple[int, list[int]]]:
    """Put each id into the emptiest of `count` bins, and return the load and the members of each bin."""
    bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for id in longest_first:
        load, members = bins[0]
        members.append(id)
        heapq.heapreplace(bins, (load + lengths[id], members))
    return bins
