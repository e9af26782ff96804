"""Saves the episodes of an attempt that is stopped, so that the next attempt need not play them again.

They are stored beside the checkpoint and not in it, because they also exist where no checkpoint is written: before the
first step, in an evaluation, and on ranks that only generate. Everything else about a round follows from the
checkpoint, so the next attempt simply starts the round again, and finds its episodes here.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.batch.partition import Partition
from trainer.batch.samples import Sample, array_as_text
from trainer.core import files
from trainer.rollout.episode import Episode, Label, Transcript
from trainer.rollout.fault_notices import speaker
from trainer.runtime.distributed import ControlGroup
from trainer.runtime.monitor import Monitor

FOLDER = "episodes"
FORMAT = 1


@dataclass
class SavedEpisodes:
    """The episodes that the current weights have played. Its methods are collective."""

    folder: Path
    fingerprint: str  # of the settings, data and code. Episodes that were saved with another are not used
    kept_versions: int  # of the weights. A one-step-off run may go back to the version before the current one
    world: ControlGroup
    monitor: Monitor
    _played: dict[int, list[Episode]] = field(default_factory=dict, init=False)  # by version, the current one last
    _unclaimed: list[dict[str, Any]] = field(default_factory=list, init=False)  # read, but their round has not begun

    def use_weights(self, version: int) -> None:
        """Learn which weights generate from now on. The first call reads the episodes that were saved for them."""
        if version in self._played:
            return
        records = self._unclaimed if self._played else self._read(version)
        self._unclaimed = [record for record in records if record["version"] >= version]
        # Were the files left, a run that has gone back to an older checkpoint could later take them for its own.
        if not self.world.any(bool(self._unclaimed))[0]:
            self._remove()
        self._played = dict([*self._played.items(), (version, [])][-self.kept_versions :])

    def track(self, label: Label, episodes: Sequence[Episode], partition: Partition) -> None:
        """Give a round's new episodes whatever was saved of them, and save them if the attempt is stopped."""
        version = next(reversed(self._played))
        self._played[version] += episodes
        if not self.world.any(bool(self._unclaimed))[0]:
            return
        by_owner: list[list[dict[str, Any]]] = [[] for _ in range(self.world.size)]
        for record in self._unclaimed:
            if (tuple(record["label"]), record["version"]) == (label, version):
                by_owner[partition.owner_rank(record["sample"]["id"])].append(record)
        self._unclaimed = [record for record in self._unclaimed if tuple(record["label"]) != label]
        own = {record["sample"]["id"]: record for record in self.world.exchange(by_owner)}
        found = [episode for episode in episodes if episode.sample.id in own]
        for episode in found:
            _restore(episode, own[episode.sample.id], partition.group_size)
        finished, total = self.world.sum([sum(bool(episode.end) for episode in found), len(found)])
        if total:
            text = f"continuing with {finished:.0f} finished and {total - finished:.0f} unfinished episodes"
            speaker(self.world, self.monitor).say(text)

    def close(self, completed: bool) -> None:
        """Save the episodes, unless the run is complete."""
        if not (self._played or completed):
            return  # those of the previous attempt have not been read, and stay as they are
        self._remove()
        self.world.barrier()
        records = self._unclaimed + [
            _record(episode, episode.transcript, version)
            for version, episodes in self._played.items()
            for episode in episodes
            if episode.transcript and episode.transcript.turns and not completed
        ]
        header = {"format": FORMAT, "fingerprint": self.fingerprint, "versions": list(self._played)}
        content = json.dumps(header | {"episodes": records}, default=array_as_text)
        try:
            if records and not completed:
                self.folder.mkdir(exist_ok=True)
                # An observation may hold a secret, which cannot be masked without changing the episode.
                files.write_atomic(self.folder / f"rank-{self.world.rank:05}.json", content, private=True)
        except OSError as error:
            self.monitor.attempt.say(f"episodes could not be saved, and will be played again ({error})", True)

    def _read(self, version: int) -> list[dict[str, Any]]:
        """Return the episodes in this rank's share of the files, if they were saved with these weights at hand.

        A one-step-off run repeats its last updates on the same batch, so it can use those of the next version too.
        """
        records: list[dict[str, Any]] = []
        for path in self.world.broadcast(sorted(self.folder.glob("rank-*.json")))[self.world.rank :: self.world.size]:
            try:
                content = json.loads(path.read_bytes())
                fits = (content["format"], content["fingerprint"]) == (FORMAT, self.fingerprint)
                records += content["episodes"] if fits and version in content["versions"] else []
            except (OSError, ValueError, LookupError, TypeError) as error:
                self.monitor.attempt.say(f"{path} cannot be read, so its episodes are played again ({error!r})", True)
        return records

    def _remove(self) -> None:
        if self.world.rank == 0:
            shutil.rmtree(self.folder, ignore_errors=True)


def _record(episode: Episode, transcript: Transcript, version: int) -> dict[str, Any]:
    return {
        "version": version,
        "label": episode.label,
        "sample": episode.sample.as_generated().to_record(),
        "transcript": transcript.to_record(),
    }


def _restore(episode: Episode, record: dict[str, Any], group_size: int) -> None:
    episode.sample = Sample.from_record(record["sample"], group_size)
    episode.sample.take_pixels(episode.prompt.images)
    episode.transcript = Transcript.from_record(record["transcript"])
