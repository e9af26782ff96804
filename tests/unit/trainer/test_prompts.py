"""The order in which rows are drawn."""

import types

import pytest

from trainer.core.errors import UserError
from trainer.prompts.stream import Prompt, PromptStream

CHAT = types.SimpleNamespace(prompt=lambda length: [0] * length)


def alone(own, count):
    return sorted(own)


def test_each_epoch_has_every_prompt_once_and_the_position_is_the_only_state():
    def draw(seed, position, count):
        prompts, _ = PromptStream([1] * 8, CHAT, 99, seed).draw(position, count, range(count), alone)
        return [prompt.index for prompt in prompts.values()]

    stream = draw(0, 0, 24)
    assert [sorted(stream[start : start + 8]) for start in (0, 8, 16)] == [list(range(8))] * 3
    assert stream[:8] != stream[8:16]
    assert stream != draw(1, 0, 24)
    assert (draw(0, 8, 4), draw(0, 13, 6)) == (stream[8:12], stream[13:19])
    assert draw(None, 6, 4) == [6, 7, 0, 1]


def test_a_long_prompts_slot_goes_to_the_next_that_fits():
    prompts, position = PromptStream([1, 50, 2, 60, 3], CHAT, 10, None).draw(0, 3, range(3), alone)
    assert ([prompt.index for prompt in prompts.values()], position) == ([0, 4, 2], 5)
    with pytest.raises(UserError, match="no prompt fits in 2 tokens"):
        PromptStream([3, 4], CHAT, 2, 0).draw(0, 1, [0], alone)


def test_a_conversation_becomes_a_sample_from_the_assistants_first_token_to_its_last():
    sample = Prompt(0, None, [10, 11, 12, 13, 14, 15], [False, False, True, False, True, False]).as_sample(7)
    assert (sample.id, sample.prompt, sample.response, sample.loss_mask) == (
        7,
        [10, 11],
        [12, 13, 14],
        [True, False, True],
    )
