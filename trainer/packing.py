"""Deals an update's samples out into micro-batches, alike on every rank."""

import heapq
from collections.abc import Mapping


def balance(lengths: Mapping[int, int], replicas: int, budget: int) -> list[list[list[int]]]:
    """Sample ids by replica and micro-batch, from each sample's tokens. A sample above the budget goes alone.

    Every replica has the same number of micro-batches, some perhaps empty, so that none waits in a collective for
    ever. Those that run at the same moment are of like size, since experts make them wait for each other.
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
    bins = sorted(_fill(ids, lengths, enough * replicas), reverse=True)
    dealt: list[list[list[int]]] = [[] for _ in range(replicas)]
    totals = [0] * replicas
    for start in range(0, len(bins), replicas):
        idlest = sorted(range(replicas), key=totals.__getitem__)
        for replica, (load, members) in zip(idlest, bins[start : start + replicas], strict=True):
            dealt[replica].append(sorted(members))
            totals[replica] += load
    return dealt


def _fill(longest_first: list[int], lengths: Mapping[int, int], count: int) -> list[tuple[int, list[int]]]:
    """Each sample goes into the emptiest of `count` bins."""
    bins: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for id in longest_first:
        load, members = bins[0]
        members.append(id)
        heapq.heapreplace(bins, (load + lengths[id], members))
    return bins
