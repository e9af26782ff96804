"""The order in which a weight sync delivers its tensors."""

from itertools import groupby
from types import SimpleNamespace

import pytest

from trainer.models.weights import Weight
from trainer.weights.route import Route

# Two pipeline stages of two layers each send everything to a third rank.
WEIGHTS = [Weight(f"{layer}.{expert}", (8, 4), layer, expert=expert) for layer in range(4) for expert in range(16)]
STAGES = SimpleNamespace(sources=lambda w, rank: [(w.layer // 2, w.region)], location=lambda w: w.layer // 2)
RECEIVER = SimpleNamespace(shares=lambda w, rank: [w.region] * (rank == 2), location=lambda w: 0)


def slabs(limit):
    return [slab for bucket in Route(WEIGHTS, STAGES, RECEIVER, 2, 3, 4, limit).buckets for slab in bucket.slabs]


def test_a_buckets_weights_come_layer_by_layer():
    assert [layer for layer, _ in groupby(slab.weight.layer for slab in slabs(2**20))] == [0, 1, 2, 3]


@pytest.mark.parametrize("limit", [48, 100, 600])
def test_the_parts_of_a_weight_stay_together(limit):
    assert sorted(name for name, _ in groupby(slab.weight.name for slab in slabs(limit))) == sorted(
        weight.name for weight in WEIGHTS
    )
