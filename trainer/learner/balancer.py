"""Lends each rank's samples to the replicas that have room for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainer.batch import packing
from trainer.batch.samples import Sample
from trainer.models.parallel import TrainLayout
from trainer.runtime.distributed import ControlGroup

TEAM_REPLICAS = 8  # samples move only within a team, so a rank's work does not grow with the cluster


@dataclass(frozen=True)
class MicroBatches:
    """The micro-batches of this rank's replica."""

    batches: list[list[Sample]]
    keepers: dict[int, int]  # by sample id: the member of the team that lent it


class LoadBalancer:
    """All ranks call it together."""

    def __init__(self, world: ControlGroup, layout: TrainLayout) -> None:
        self._world = world
        self._team = world.divided(lambda rank: layout.replica(rank) // TEAM_REPLICAS)
        self._places = [layout.replica(rank) % TEAM_REPLICAS for rank in self._team.members]

    def deal(self, samples: Sequence[Sample], budget: int) -> MicroBatches:
        team, own, replicas = self._team, {sample.id: sample for sample in samples}, max(self._places) + 1
        kept = team.all_gather([packing.Size(s.id, hash(s.prompt_key), len(s.prompt), len(s)) for s in samples])
        bundles = packing.bundle([size for sizes in kept for size in sizes], replicas, budget)
        lengths = {number: bundle.tokens for number, bundle in enumerate(bundles)}
        plan = [
            [[id for number in batch for id in bundles[number].ids] for batch in batches]
            for batches in packing.balance(lengths, replicas, budget, lambda rounds: int(self._world.max([rounds])[0]))
        ]
        parcels = [[own[id] for batch in batches for id in batch if id in own] for batches in plan]
        lent = {sample.id: sample for sample in team.exchange([parcels[place] for place in self._places])}
        batches = [[lent[id] for id in batch] for batch in plan[self._places[team.rank]]]
        return MicroBatches(batches, {size.id: member for member, sizes in enumerate(kept) for size in sizes})

    def give_back[T](self, hand: MicroBatches, results: Mapping[int, T]) -> dict[int, T]:
        """By sample id, the results for the samples that this rank has lent."""
        parcels: list[list[tuple[int, T]]] = [[] for _ in range(self._team.size)]
        for id, result in results.items():
            parcels[hand.keepers[id]].append((id, result))
        return dict(self._team.exchange(parcels))
