"""Makes the prompt stream of each split, after checking its rows with the model's tokenizer."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config import Config
from trainer.data import Dataset, Split, row_check
from trainer.models import Architecture, vision
from trainer.prompts import image_processing
from trainer.prompts.chat import Chat, TooLongError
from trainer.prompts.stream import PromptStream


class Splits(NamedTuple):
    """The rows of a run, ready to be drawn."""

    streams: dict[Split, PromptStream]
    chat: Chat
    notices: list[str]  # from the row check


def prepare(
    config: Config,
    datasets: dict[Split, Dataset],
    folder: Path,
    model: Architecture,
    tokenizer: Any,
    report: Callable[[str], None],
    tools: list[dict[str, Any]] | None = None,
) -> Splits:
    """Check the rows, and return their streams.

    `report` is told of each row that a stream has to skip later. `tools` are the schemas of the run's tools.
    """
    limits = {split: config.max_prompt_length(model.max_positions, split) for split in datasets}
    chat = Chat(tokenizer, config.data, model.vocabulary, max(limits.values()), config.multi_turn)
    conversations = not config.generates
    for dataset in datasets.values():
        if dataset.first_with_images:
            vision.check_rows(config, dataset.first_with_images, model)
    images = image_processing.of(config, folder, model, tokenizer)
    # Held-out rows come in a fixed order that mixes the sources, so that no rank gets all the long responses.
    seeds = {"train": config.seed if config.data.shuffle else None, "eval": 0}
    streams, notices = {}, []
    for split, dataset in datasets.items():
        streams[split] = PromptStream(dataset, chat, limits[split], seeds[split], conversations, images, report, tools)
        encode = functools.partial(_encode, streams[split])
        notices += row_check.check(dataset, split, chat.renderer, conversations, encode)
    return Splits(streams, chat, notices)


def _encode(stream: PromptStream, index: int) -> None:
    with contextlib.suppress(TooLongError):
        stream.text_tokens(stream.row(index))
