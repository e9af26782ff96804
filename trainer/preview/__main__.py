"""Prints rows as the model sees them. It reads its request from stdin."""

import itertools
import json
import random
import statistics
import sys
from pathlib import Path

from trainer import data, models
from trainer.config import Config
from trainer.core import schema
from trainer.core.errors import FatalError
from trainer.preview.scoring import Scorer
from trainer.prompts import image_processing
from trainer.prompts.chat import Chat
from trainer.prompts.stream import PromptStream
from trainer.prompts.tokenizer import load as load_tokenizer

MEASURED_ROWS = 2000
MEASURED_ROWS_WITH_IMAGES = 200


def show(config: Config, folder: Path, rows: int, answer: str | None) -> None:
    """Print each split's lengths, and its first `rows` rows as the model sees them, each with a reward.

    `folder` holds the model's config and tokenizer. The reward scores `answer`, or by default a correct response.
    """
    tokenizer = load_tokenizer(folder, f"model.path={config.model.path}")
    chat = Chat(tokenizer, config.data)
    model = models.describe(folder / "config.json", config.model.path, backend=config.train.backend)
    scorer = Scorer(config, tokenizer, answer) if config.scores else None
    image_processor = image_processing.of(config, folder, model, tokenizer)
    for split in data.used_splits(config):
        dataset, limit = data.open_split(config, split), config.max_prompt_length(model.max_positions, split)
        prompts = PromptStream(dataset, chat, limit, None, not config.generates, image_processor)
        print(f"data.{split}: {_lengths(prompts, config, limit)}")
        for index in range(min(rows, len(dataset))):
            prompt = prompts[index]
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
    lengths = [len(prompts[index].tokens) for index in chosen]
    long = round(sum(length > limit for length in lengths) * len(dataset) / len(chosen))
    sampled = len(chosen) < len(dataset)
    return (
        f"{len(dataset):,} rows, {dataset.repeats:,} repeated{' and dropped' * config.data.drop_repeats}, "
        f"{'about ' * sampled}{long:,} too long (over {limit} tokens)\n"
        f"tokens{f' in a sample of {len(chosen):,}' * sampled}: "
        f"min {min(lengths)}, median {statistics.median_low(lengths)}, max {max(lengths)}"
    )


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        show(schema.validate(Config, request["config"]), Path(request["folder"]), request["rows"], request["answer"])
    except FatalError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
