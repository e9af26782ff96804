"""Prints rows as the model sees them. It reads its request from stdin."""

import itertools
import json
import math
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer import data, models
from trainer.config import Config
from trainer.core import schema
from trainer.core.errors import FatalError
from trainer.preview import services
from trainer.preview.episodes import ScriptedPlayer
from trainer.preview.scoring import Scorer
from trainer.prompts import splits
from trainer.prompts.chat import TooLongError
from trainer.prompts.stream import Prompt, PromptStream
from trainer.prompts.tokenizer import load as load_tokenizer
from trainer.records.inputs import NONE
from trainer.rollout.pools import Pools

MEASURED_ROWS = 2000
MEASURED_ROWS_WITH_IMAGES = 200


def show(config: Config, folder: Path, rows: int, answers: Sequence[str], pools: Pools, scores: bool = True) -> None:
    """Print each source's lengths, and its first `rows` rows as the model sees them, each with a reward.

    `folder` holds the model's config and tokenizer. The reward scores `answers`, or by default a correct response. With
    tools, an environment or an agent, they are the turns of an episode.
    """
    tokenizer = load_tokenizer(folder, f"model.path={config.model.path}")
    model = models.describe(
        folder / "config.json", config.model.path, "model.path", config.train.backend, config.model.sees
    )
    pools.wait_until_ready()
    opened = {split: data.open_sources(config, split) for split in config.splits}
    prepared = splits.prepare(config, opened, folder, model, tokenizer, _notice, pools.tools)
    players, notices = {}, list(prepared.notices)
    for source in prepared.sources:
        origin = source.view.origin
        if origin.key in pools.environments and origin.key not in players:
            with origin.explaining():
                player = ScriptedPlayer(source, pools.environments[origin.key], tokenizer, model.max_positions, answers)
            players[origin.key], notices = player, notices + list(map(origin.explain, player.notices))
    for notice in notices:
        _notice(notice)
    for source in prepared.sources:
        view, key = source.view, source.view.origin.key
        scored = scores and key in pools.rewards and (source.split == "eval" or config.algorithm.rewarded)
        scorer = Scorer(view, pools.rewards[key], tokenizer) if scored else None
        with view.origin.explaining():
            _show_source(source, model.max_positions, tokenizer, rows, answers, scorer, players.get(key))


def _show_source(
    source: splits.SourcePrompts,
    positions: int,
    tokenizer: Any,
    rows: int,
    answers: Sequence[str],
    scorer: Scorer | None,
    player: ScriptedPlayer | None,
) -> None:
    config, split, prompts = source.view, source.split, source.stream
    limit = config.max_prompt_length(positions, split)
    print(f"{config.origin.key or f'data.{split}'}: {_lengths(prompts, config, limit)}")
    for index in range(min(rows, len(prompts.dataset))):
        prompt = prompts.usable(index)
        if not prompt.tokens:
            print(f"\n--- row {index + 1} ({prompts.dataset.where(index)}): too long or unusable, so not shown")
        elif player and prompts.fits(prompt):
            episode = player.play(split, prompt)
            for notice in episode.transcript.notices.values() if episode.transcript else ():
                _notice(notice)
            for sample in episode.sample.sequences():
                mask = [False] * len(sample.prompt) + (sample.loss_mask or [])
                played = Prompt(index, prompt.row, sample.prompt + sample.response, mask, sample.images)
                _show_row(config, tokenizer, played, too_long=False)
            player.show_rewards(episode, scorer)
        else:
            _show_row(config, tokenizer, prompt, too_long=len(prompt.tokens) > limit)
            if scorer and not player:
                scorer.show(prompt, answers)
    print()


def _show_row(config: Config, tokenizer: Any, prompt: Prompt, too_long: bool) -> None:
    row, tokens, loss_mask = prompt.row, prompt.tokens, prompt.loss_mask or []
    size = f"{len(tokens)} tokens" + f", {sum(loss_mask)} trained on (between ⟦ and ⟧)" * bool(loss_mask)
    print(f"\n--- row {prompt.index + 1} ({row.data_source}): {size}{', too long' * too_long}")
    shown = list(itertools.zip_longest(tokens, loss_mask))
    for image in reversed(prompt.images):
        del shown[image.start + 1 : image.start + image.tokens]
    for file, image in zip(row.images, prompt.images, strict=True):
        print(f"--- image {file}: {image.height} x {image.width} tokens, shown as one")
    for trained, run in itertools.groupby(shown, lambda pair: pair[1]):
        text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
        print(f"⟦{text}⟧" if trained else text, end="")
    has_truth = config.generates and (row.answered or not config.runs_task)
    print(f"\n--- ground truth: {row.ground_truth!r}" if has_truth else "")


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
        config = schema.validate(Config, request["config"])
        with services.running(config) as all_there:
            pools = Pools(config.views, NONE, workers=1)
            try:
                show(config, Path(request["folder"]), request["rows"], request["answers"], pools, all_there)
            finally:
                pools.close(wait=True)
    except FatalError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
