"""Moves samples between data-parallel replicas, so that each replica gets about as many tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trainer.batch import packing
from trainer.batch.samples import Sample
from trainer.models.parallel import TrainLayout
from trainer.runtime.distributed import ControlGroup

# Samples move only within a balance group of this many replicas, so a rank's work does not grow with the cluster.
GROUP_REPLICAS = 8


@dataclass(frozen=True)
class MicroBatches:
    """The micro-batches of this rank's replica."""

    batches: list[list[Sample]]
    owners: dict[int, int]  # by sample id, the rank in the balance group that owns it


class LoadBalancer:
    """Plans micro-batches within this rank's balance group. Its constructor and its methods are collective."""

    def __init__(self, world: ControlGroup, layout: TrainLayout) -> None:
        self._world = world
        self._group = world.divided(lambda rank: layout.replica(rank) // GROUP_REPLICAS)
        self._replica_of = [layout.replica(rank) % GROUP_REPLICAS for rank in self._group.members]

    def balance(self, samples: Sequence[Sample], budget: int) -> MicroBatches:
        """Offer this rank's samples, and return its replica's micro-batches of at most `budget` tokens."""
        group, replicas = self._group, max(self._replica_of) + 1
        own = {s.id: replace(s, branches=[]) if s.branches else s for s in samples}  # each branch travels by itself
        owned = group.all_gather([packing.Size(s.id, hash(s.prompt_key), len(s.prompt), len(s)) for s in samples])
        bundles = packing.bundle([size for sizes in owned for size in sizes], replicas, budget)
        lengths = {number: bundle.tokens for number, bundle in enumerate(bundles)}
        plan = [
            [[id for number in batch for id in bundles[number].ids] for batch in batches]
            for batches in packing.balance(lengths, replicas, budget, lambda count: int(self._world.max([count])[0]))
        ]
        by_replica = [[own[id] for batch in batches for id in batch if id in own] for batches in plan]
        received = {sample.id: sample for sample in group.exchange([by_replica[each] for each in self._replica_of])}
        batches = [[received[id] for id in batch] for batch in plan[self._replica_of[group.rank]]]
        return MicroBatches(batches, {size.id: rank for rank, sizes in enumerate(owned) for size in sizes})

    def return_to_owners[T](self, micro_batches: MicroBatches, results: Mapping[int, T]) -> dict[int, T]:
        """Send each sample's result to its owner, and return those of this rank's own samples, by id."""
        send_lists: list[list[tuple[int, T]]] = [[] for _ in range(self._group.size)]
        for id, result in results.items():
            send_lists[micro_batches.owners[id]].append((id, result))
        return dict(self._group.exchange(send_lists))
