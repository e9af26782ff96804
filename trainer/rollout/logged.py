"""Chooses the episodes that are logged, and describes each as a record for `samples/`."""

from collections.abc import Sequence

from trainer.config import Config
from trainer.records import samples
from trainer.records.samples import Record
from trainer.rollout.episode import Episode, Label
from trainer.rollout.player import Player

SHOWN_OF_ALL = 16  # with `log.samples=all`, the number that the loggers get


def count(config: Config) -> int:
    """Return how many records of a step or an evaluation go to the loggers."""
    return SHOWN_OF_ALL if config.log.samples == "all" else config.log.samples


def some(episodes: Sequence[Episode], player: Player, most: int) -> list[Record]:
    """Return the records of up to `most` episodes, spread over as many prompts as possible."""
    ordered = sorted(episodes, key=lambda episode: (episode.sample.index, episode.sample.id))
    failed = [episode for episode in ordered if episode.verdict and not episode.score]
    chosen = choose([record(episode, player) for episode in ordered[:most] + failed], most)
    return sorted(chosen, key=lambda record: record["id"])


def choose(records: Sequence[Record], most: int) -> list[Record]:
    """Return the first `most` records, but make room for one fault of each data source."""
    faults = {(each.get("source"), each["data_source"]): each for each in reversed(records) if "error" in each}
    return list({record["id"]: record for record in (*faults.values(), *records)}.values())[:most]


def write_all(config: Config, label: Label, episodes: Sequence[Episode], player: Player, rank: int) -> None:
    """With `log.samples=all`, write a rank's episodes of one round or evaluation to a file of their own."""
    if config.log.samples == "all" and episodes:
        kind, step, *later_round = label
        file = samples.path(config.run_dir, kind, step, (sum(later_round), rank))
        samples.write(file, (record(episode, player) for episode in episodes))


def record(episode: Episode, player: Player) -> Record:
    sample, row, score, transcript = episode.sample, episode.prompt.row, episode.score, episode.transcript
    prompt = (transcript and transcript.opening) or row.messages
    values = {"id": sample.id, "row": sample.row, "data_source": row.data_source, "prompt": prompt}
    values |= {"source": episode.prompt.source_name} if episode.prompt.source else {}
    values |= {"images": list(map(str, row.images))} if row.images else {}
    values |= {"response": player.response_text(episode), "truncated": sample.truncated}
    values |= {"ground_truth": row.ground_truth, "reward": score and score.reward, "details": score and score.details}
    values |= {"length": episode.length, "end": episode.end}
    values |= {"advantage": sample.advantage} if episode.verdict and episode.split == "train" else {}
    values |= {"lag": sample.lags[0]} if sample.lags else {}
    values |= {"turns": len(transcript.turns), "conversation": transcript.conversation} if transcript else {}
    values |= {"branches": 1 + len(sample.branches)} if sample.branches else {}
    error = episode.verdict.error if episode.verdict else transcript and transcript.fault
    return values | ({"error": str(error)} if error else {})
