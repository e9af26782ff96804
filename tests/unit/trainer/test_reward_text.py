"""Which special tokens reach a reward, and reasoning that the prompt has opened."""

import re

import pytest

from tests.support import tiny
from trainer.config import Config
from trainer.core import schema
from trainer.rewards import reasoning
from trainer.rewards.maths import math_reward
from trainer.rewards.text import REASONING, RewardText

TAGS = ["<think>", "</think>", "[THINK]", "[/THINK]", "<s>", "</s>", "<|channel|>", "<|message|>", "<|end|>", "<|7|>"]
RESPONSE = "<think>a</think>[THINK]b[/THINK]<s></s><|channel|>final<|message|>c<|7|>"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(TAGS, special_tokens=True)
    return tokenizer


def text_for(tokenizer, **settings):
    config = schema.validate(Config, {"model": {"path": "org/model"}, "data": {"train": "rows"}} | settings)
    return RewardText(config, tokenizer)


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ({"reward": "own.py"}, "<think>a</think>[THINK]b[/THINK]finalc"),
        ({"reward": "math"}, "<think>a</think>[THINK]b[/THINK]<|channel|>final<|message|>c"),
        ({"reward": "own.py", "reward_special_tokens": True}, RESPONSE),
    ],
)
def test_tags_reach_every_reward_and_other_special_tokens_on_request(tokenizer, settings, seen):
    text = text_for(tokenizer, **settings)
    assert text.decode(tokenizer.encode(RESPONSE, add_special_tokens=False)) == text.as_decoded(RESPONSE) == seen


@pytest.mark.parametrize(
    ("asked", "following", "opening"),
    [
        ("1+1?", "<end>=<think>\n", "<think>"),
        ("1+1?", "<end>=<think>let me see", "<think>"),
        ("use <think>.", "<end>=<think>let me see", "<think>"),
        ("use <think> </think>. assistant: <think>", "", "<think>"),
        ("1+1?", "<end><|channel|>analysis<|message|>", "<|channel|>analysis<|message|>"),
        ("1+1?", "<end>[THINK]", "[THINK]"),
        ("1+1?", "<end>=", ""),
        ("reason in [THINK] tags.", "", ""),
        ("1+1?", "<end>=<think>\n\n</think>\n\n", ""),
        ("use <think> first", "\n=", ""),
        ("begin with <think>", "<end>=", ""),
        ("1+1?", "<end><|channel|>analysis<|message|>so<|end|><|channel|>final<|message|>", ""),
    ],
)
def test_only_a_block_that_is_open_in_the_assistants_turn_is_put_before_the_response(
    tokenizer, asked, following, opening
):
    prompt = (tokenizer.encode(asked + following), [{"role": "user", "content": asked}])
    assert text_for(tokenizer, reward="math_format").opening(*prompt) == opening
    assert text_for(tokenizer, reward="own.py").opening(*prompt) == ""


@pytest.mark.parametrize(("tag", "opening"), list(zip(reasoning.TAGS, REASONING, strict=True)))
def test_reasoning_is_never_graded_when_its_tags_are_special_tokens(tag, opening):
    tokenizer, closing = tiny.make_tokenizer(), REASONING[opening]
    tokenizer.add_tokens(re.findall(r"<.*?>|\[.*?\]|◁.*?▷", opening + closing), special_tokens=True)
    text = text_for(tokenizer, reward="math")

    def reward(prompt, response, truth):
        start = text.opening(tokenizer.encode(f"1+1?<end>{prompt}"), [{"role": "user", "content": "1+1?"}])
        return math_reward("", start + text.decode(tokenizer.encode(response, add_special_tokens=False)), truth)

    assert opening.startswith(tag)
    assert reward("", f"{opening} 3", "3") == reward(opening, " 3", "3") == 0
    assert reward("", f"{opening} 3{closing}", "3") == 0
    assert reward("", f"{opening} 3{closing}2", "2") == reward(opening, f" 3{closing}2", "2") == 1
