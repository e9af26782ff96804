"""Decides what text of a response a reward is given."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer import rewards
from trainer.config import Config
from trainer.core import files
from trainer.rewards.reasoning import TAGS

CLOSING_TAG = re.compile(r"</(?!s>)[^<>]+>|\[/[^\[\]]+\]")  # `</s>` ends a sequence, and is no tag
# gpt-oss marks its reasoning and its answer with these.
CHANNEL_MARKERS = {"<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"}
# What opens a reasoning block, and what leads from there to the answer. A channel's name is only part of its header.
REASONING = dict(
    (f"{tag}<|message|>", f"<|end|><|start|>assistant{end}<|message|>") if "<|channel|>" in tag else (tag, end)
    for tag, end in TAGS.items()
)


def removed_tokens(config: Config, special: Collection[str]) -> set[str]:
    """Return those of a tokenizer's `special` tokens that the reward does not see.

    verl removes them all. Tags such as `<think>` and `</think>` are kept here, because most tokenizers do not call them
    special, and so rewards expect them. The built-in rewards also get every token that marks the reasoning.
    """
    if config.reward_special_tokens:
        return set()
    closing = set(filter(CLOSING_TAG.fullmatch, special))
    markers = set()
    if config.reward in rewards.BUILT_IN:
        markers = {token for token in special for tag in (*TAGS, *TAGS.values()) if tag.startswith(token)}
        markers |= CHANNEL_MARKERS if "<|channel|>" in special else set()
    return set(special) - closing - {tag.replace("/", "", 1) for tag in closing} - markers


def notice(config: Config, special: Collection[str], snapshot: Path | None = None) -> str | None:
    """Return a notice if the reward's file names special tokens that it will never be given."""
    source = rewards.source_of(config.reward, snapshot)
    code = files.read_text(source).replace("\\", "") if source else ""  # a regular expression escapes `|`
    if named := sorted(token for token in removed_tokens(config, special) if token in code):
        return (
            f"reward={config.reward}: names {', '.join(named[:5])}, but such special tokens are removed from "
            "solution_str; to keep them, set reward_special_tokens=true"
        )
    return None


class RewardText:
    """Turns token ids into what the run's reward reads."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._tokenizer, self._built_in = tokenizer, config.reward in rewards.BUILT_IN
        self.special = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._removed = removed_tokens(config, self.special)
        self._removed_ids = {self.special[token] for token in self._removed}
        self._kept_ids = set(self.special.values()) - self._removed_ids

    def decode(self, tokens: list[int]) -> str:
        """Return the text of a response, whose stop token has been taken off."""
        if self._kept_ids.isdisjoint(tokens):
            return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
        return str(self._tokenizer.decode([token for token in tokens if token not in self._removed_ids]))

    def as_decoded(self, text: str) -> str:
        """Return what `decode` would give if the model had written `text`."""
        for token in self._removed:
            text = text.replace(token, "")
        return text

    def opening(self, prompt: list[int], messages: Sequence[Mapping[str, Any]]) -> str:
        """Return the tag of the reasoning block in which the prompt ends, if it does and the reward is built in.

        Those rewards grade from the text alone, so the tag is put in front of the response.
        """
        text = str(self._tokenizer.decode(prompt)) if self._built_in else ""
        for tag, closing in REASONING.items():
            _, found, rest = text.rpartition(tag)
            if found and closing not in rest and not any(token in rest for token in self.special):
                # Instructions may mention the tag too. It opens a block only in the assistant's own turn.
                mentions = sum(str(each["content"]).count(tag) for each in messages if each["role"] != "assistant")
                if not rest.strip() or text.count(tag) > mentions:
                    return tag
        return ""
