"""Makes the prompt stream of each split, after checking its rows with the model's tokenizer."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config import Config
from trainer.core import seeds
from trainer.data import Split, SplitRows, row_check
from trainer.models import Architecture, vision
from trainer.prompts import image_processing
from trainer.prompts.chat import Chat, TooLongError
from trainer.prompts.mixture import Mixture, Prompts
from trainer.prompts.stream import PromptStream


class SourcePrompts(NamedTuple):
    """The prompts of one source of a split."""

    view: Config
    split: Split
    stream: PromptStream
    chat: Chat


class Splits(NamedTuple):
    """The rows of a run, ready to be drawn."""

    streams: dict[Split, Prompts]
    sources: list[SourcePrompts]
    notices: list[str]  # from the row check


def prepare(
    config: Config,
    rows: Mapping[Split, SplitRows],
    folder: Path,
    model: Architecture,
    tokenizer: Any,
    report: Callable[[str], None],
    tools: Mapping[str, list[dict[str, Any]]] = {},
) -> Splits:
    """Check the rows, and return their streams.

    `report` is told of each row that a stream has to skip later. `tools` has the tools' schemas by the source's key.
    """
    positions, conversations = model.max_positions, not config.generates
    longest = max(view.max_prompt_length(positions, split) for split in rows for view in config.sources(split))
    chats = {}
    for view in config.views:
        with view.origin.explaining():
            chats[view.origin.key] = Chat(tokenizer, view.data, model.vocabulary, longest, view.multi_turn)
    for first in filter(None, (each.first_with_images for each in rows.values())):
        vision.check_rows(config, first, model)
    images = image_processing.of(config, folder, model, tokenizer)
    prepared = Splits({}, [], [])
    for split, split_rows in rows.items():
        streams = []
        for view, dataset in zip(config.sources(split), split_rows.datasets, strict=True):
            origin, limit, seed = view.origin, view.max_prompt_length(positions, split), _seed(view, split)
            chat, schemas = chats[origin.key], tools.get(origin.key)
            streams.append(stream := PromptStream(dataset, chat, limit, seed, conversations, images, report, schemas))
            with origin.explaining():
                found = row_check.check(
                    dataset, split, chat.renderer, conversations, functools.partial(_encode, stream)
                )
            prepared.notices.extend(map(origin.explain, found))
            prepared.sources.append(SourcePrompts(view, split, stream, chat))
        seed = config.seed if split == "train" else 0
        prepared.streams[split] = Mixture(split_rows, streams, seed) if split_rows.is_mixture else streams[0]
    return prepared


def _seed(view: Config, split: Split) -> int | None:
    # Held-out rows come in a fixed order that mixes the sources, so that no rank gets all the long responses.
    if split == "eval":
        return 0
    if not view.data.shuffle:
        return None
    return seeds.derive(view.seed, "source", view.origin.name) if view.origin.name else view.seed


def _encode(stream: PromptStream, index: int) -> None:
    with contextlib.suppress(TooLongError):
        stream.text_tokens(stream.row(index))
