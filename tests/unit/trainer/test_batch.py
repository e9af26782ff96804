"""Samples under a loss mask, and the records in which a checkpoint stores samples and state."""

import json
from dataclasses import fields

import numpy as np
import pytest

from trainer.batch.packed import collate
from trainer.batch.samples import COLUMNS, Image, Sample
from trainer.batch.state import BATCH_KEYS, STATE_KEYS, RolloutBatch, TrainState

# As version 1 of the checkpoint format has them.
SAMPLE_RECORD = {
    "id": 9,
    "prompt": [1, 2],
    "response": [3, 4, 5],
    "rollout_logprobs": [-1.0, -2.0, -3.0],
    "truncated": True,
    "old_logprobs": [-1.5, -2.5, -3.5],
    "reference_logprobs": None,
    "advantage": 0.5,
    "row": 7,
    "spoken": [0, 2],
    "teacher": None,
    "images": [{"start": 1, "height": 1, "width": 1, "digest": "ab", "pixels": None}],
}
UNDERWAY = {"rounds": 3, "fruitless_rounds": 1, "unscored": True, "prompts": 2, "full": False, "ahead": False}
STATE_RECORD = {
    "step": 4,
    "position": 30,
    "optimizer_updates": 7,
    "mismatched_steps": 1,
    "gpu_seconds": 9.5,
    "evaluation": {"eval/reward": 0.5},
    "underway": UNDERWAY | {"updates": 0, "sums": {"scored": 8.0}},
    "seconds": {"generate": 2.0},
}


def test_every_column_obeys_the_loss_mask():
    masked = Sample(0, [1, 2], [3, 4, 5, 6, 7], loss_mask=[True, True, False, False, True])
    plain = Sample(1, [1, 2], [8, 9])
    for sample in (masked, plain):
        for name in COLUMNS:
            setattr(sample, name, np.array(sample.response) * 10)
    batch = collate([masked, plain], lambda _: 1.0)
    assert batch.targets.tolist() == [3, 4, 7, 8, 9] and batch.tokens[batch.target_rows].tolist() == [2, 3, 6, 2, 8]
    assert {name: column.tolist() for name, column in batch.columns.items()} == {
        name: [30, 40, 70, 80, 90] for name in COLUMNS
    }
    assert masked.aligned(np.array([1, 2, 3])).tolist() == [1, 2, 0, 0, 3]


def test_a_column_that_is_not_aligned_with_the_response_is_refused():
    with pytest.raises(AssertionError, match="aligned with the response"):
        collate([Sample(0, [1], [2, 3], [-1.0], loss_mask=[True, False])], lambda _: 1.0)


def test_a_released_sample_record_is_read_and_a_new_one_keeps_every_field():
    sample = Sample.from_record(SAMPLE_RECORD, group_size=4)
    assert sample == Sample(
        id=9,
        group=2,
        index=1,
        row=7,
        prompt=[1, 2],
        response=[3, 4, 5],
        loss_mask=[True, False, True],
        truncated=True,
        advantage=0.5,
        rollout_logprobs=[-1, -2, -3],
        old_logprobs=[-1.5, -2.5, -3.5],
        images=(Image(1, 1, 1, "ab"),),
    )
    assert Sample.from_record(json.loads(json.dumps(sample.to_record())), group_size=99) == sample


def test_the_state_keeps_its_released_keys_and_a_missing_key_counts_as_its_default():
    state = TrainState.from_record(STATE_RECORD)
    assert (state.data_position, state.batch.groups, state.stage) == (30, 2, 7)
    assert state.to_record() == STATE_RECORD | {"round_tokens": 0}
    assert TrainState.from_record({"step": 4, "underway": {}}) == TrainState(step=4)
    assert {*STATE_KEYS, "batch", "carried"} == {field.name for field in fields(TrainState)}
    assert {*BATCH_KEYS, "samples"} == {field.name for field in fields(RolloutBatch)}
