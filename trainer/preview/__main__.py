"""Prints rows as the model sees them. It reads its request from stdin."""

import itertools
import json
import math
import random
import statistics
import sys
from pathlib import Path

from trainer import data, models
from trainer.config import Config
from trainer.core import schema
from trainer.core.errors import FatalError
from trainer.preview.scoring import Scorer
from trainer.prompts import splits
from trainer.prompts.chat import TooLongError
from trainer.prompts.stream import PromptStream
from trainer.prompts.tokenizer import load as load_tokenizer

MEASURED_ROWS = 2000
MEASURED_ROWS_WITH_IMAGES = 200


def show(config: Config, folder: Path, rows: int, answer: str | None) -> None:
    """Print each split's lengths, and its first `rows` rows as the model sees them, each with a reward.

    `folder` holds the model's config and tokenizer. The reward scores `answer`, or by default a correct response.
    """
    tokenizer = load_tokenizer(folder, f"model.path={config.model.path}")
    model = models.describe(folder / "config.json", config.model.path, backend=config.train.backend)
    scorer = Scorer(config, tokenizer, answer) if config.scores else None
    datasets = {split: data.open_split(config, split) for split in data.used_splits(config)}
    prepared = splits.prepare(config, datasets, folder, model, tokenizer, _notice)
    for notice in prepared.notices:
        _notice(notice)
    for split, prompts in prepared.streams.items():
        limit = config.max_prompt_length(model.max_positions, split)
        print(f"data.{split}: {_lengths(prompts, config, limit)}")
        for index in range(min(rows, len(prompts.dataset))):
            prompt = prompts.usable(index)
            if not prompt.tokens:
                print(f"\n--- row {index + 1} ({prompts.dataset.where(index)}): too long or unusable, so not shown")
                continue
            row, tokens, loss_mask = prompt.row, prompt.tokens, prompt.loss_mask or []
            size = f"{len(tokens)} tokens" + f", {sum(loss_mask)} trained on (between ⟦ and ⟧)" * bool(loss_mask)
            print(f"\n--- row {index + 1} ({row.data_source}): {size}{', too long' * (len(tokens) > limit)}")
            shown = list(itertools.zip_longest(tokens, loss_mask))
            for image in reversed(prompt.images):
                del shown[image.start + 1 : image.start + image.tokens]
            for file, image in zip(row.images, prompt.images, strict=True):
                print(f"--- image {file}: {image.height} x {image.width} tokens, shown as one")
            for trained, run in itertools.groupby(shown, lambda pair: pair[1]):
                text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
                print(f"⟦{text}⟧" if trained else text, end="")
            print(f"\n--- ground truth: {row.ground_truth!r}" if config.generates else "")
            if scorer and (split == "eval" or config.algorithm.rewarded):
                scorer.show(prompt)
        print()


def _lengths(prompts: PromptStream, config: Config, limit: int) -> str:
    dataset = prompts.dataset
    sample_size = MEASURED_ROWS_WITH_IMAGES if dataset.first_with_images else MEASURED_ROWS
    chosen = random.Random(0).sample(range(len(dataset)), min(len(dataset), sample_size))
    lengths = [length for index in chosen if (length := _length(prompts, index))] or [0]
    long = round(sum(length > limit for length in lengths) * len(dataset) / len(chosen))
    summary = (min(lengths), statistics.median_low(lengths), max(lengths))
    shown = [f"over {2 * limit}" if length == math.inf else length for length in summary]
    sampled = len(chosen) < len(dataset)
    return (
        f"{len(dataset):,} rows, {dataset.repeats:,} repeated{' and dropped' * config.data.drop_repeats}, "
        f"{'about ' * sampled}{long:,} too long (over {limit} tokens)\n"
        f"tokens{f' in a sample of {len(chosen):,}' * sampled}: "
        f"min {shown[0]}, median {shown[1]}, max {shown[2]}"
    )


def _length(prompts: PromptStream, index: int) -> float:
    """Return a row's number of tokens, infinity if there are too many to count, or 0 if the row is unusable."""
    try:
        return len(prompts[index].tokens)
    except TooLongError:
        return math.inf
    except FatalError:
        return len(prompts.usable(index).tokens)  # which reports the row, or raises the error if it would end the run


def _notice(text: str) -> None:
    print(f"notice: {text}", file=sys.stderr)


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        show(schema.validate(Config, request["config"]), Path(request["folder"]), request["rows"], request["answer"])
    except FatalError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
