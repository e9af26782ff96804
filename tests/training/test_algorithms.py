"""Advantages, the learning-rate clock, and how samples and parameters are cut up."""

import itertools
import math

import numpy as np
import pytest

from trainer.algorithms.advantages import group_advantages
from trainer.algorithms.schedule import learning_rate
from trainer.batch import pack
from trainer.config import Train
from trainer.models.pieces import Box, Link
from trainer.samples import Sample, shares


def test_advantages_are_standardised_within_each_group():
    half = 0.5 / (math.sqrt(0.5) + 1e-6)
    assert group_advantages([0, 1, 11, 10], 2) == pytest.approx([-half, half, half, -half])


@pytest.mark.parametrize("rewards", [[0] * 8 + [1] * 8, [0.35] * 8, [None] * 7 + [1.0], [None] * 8])
def test_a_group_without_a_difference_has_exactly_no_advantage(rewards):
    assert group_advantages(rewards, 8) == [0.0] * len(rewards)


@pytest.mark.parametrize("odd", [0.0, 0.35 + 1e-12, 1e30])
def test_advantages_stay_bounded(odd):
    assert 0 < max(map(abs, group_advantages([0.35] * 7 + [odd], 8))) <= 7 / math.sqrt(8) + 1e-9


def test_a_fault_is_left_out_of_its_group():
    assert group_advantages([1, None, 0], 3)[::2] == group_advantages([1, 0], 2)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 2, 2, 2, 2]), ("linear", [1, 2, 2, 4 / 3, 2 / 3]), ("cosine", [1, 2, 2, 1.5, 0.5])],
)
def test_the_rate_warms_up_and_decays_by_steps(schedule, rates):
    train = Train(steps=5, warmup_steps=2, lr=2, schedule=schedule)
    assert [learning_rate(train, step) for step in range(1, 6)] == pytest.approx(rates)


def test_a_warm_up_may_outlast_the_run():
    assert learning_rate(Train(steps=2, warmup_steps=4, lr=1, schedule="cosine"), 2) == 0.5


@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
def test_an_updates_samples_do_not_depend_on_the_number_of_ranks(ranks):
    by_rank = [shares(10, 3, rank, ranks) for rank in range(ranks)]
    updates = [[id for share in update for id in share] for update in zip(*by_rank, strict=True)]
    assert updates == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]


def test_packing_keeps_to_the_budget_and_a_longer_sample_goes_alone():
    samples = [Sample(id, [0], [0] * n, [], False) for id, n in enumerate([3, 30, 7, 5, 5])]
    assert [[sample.id for sample in group] for group in pack(samples[::-1], 10)] == [[1], [0, 2], [3, 4]]


def test_any_flat_range_of_a_fused_parameter_is_tiled_by_boxes_of_its_parts():
    parts = {"q": np.arange(12).reshape(4, 3), "k": 100 + np.arange(6).reshape(2, 3)}
    fused = np.concatenate([parts["q"][:2], parts["k"][:1], parts["q"][2:], parts["k"][1:]]).flatten()
    link = Link("qk", {name: part.shape for name, part in parts.items()}, groups=2)
    for low, high in itertools.combinations(range(len(fused) + 1), 2):
        pieces = [piece for whole in link.pieces() for piece in whole.clip(low, high)]
        assert [piece.start for piece in pieces] == [0, *itertools.accumulate(piece.size for piece in pieces[:-1])]
        assert [value for piece in pieces for value in parts[piece.name][piece.index()].flat] == list(fused[low:high])


def test_boxes_overlap_only_where_they_share_elements():
    box = Box("w", (2, 0), (3, 4))
    common = box.overlap(Box("w", (4, 1), (5, 2)))
    assert common == Box("w", (4, 1), (1, 2))
    assert common.index(box) == (slice(2, 3), slice(1, 3))
    assert box.overlap(Box("w", (5, 0), (1, 4))) is None
