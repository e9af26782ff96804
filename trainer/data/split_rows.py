"""The rows of all sources of a split."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence

from trainer.config import Config
from trainer.data.dataset import Dataset


class SplitRows:
    """Numbers the rows of some sources one after another. Each source has its view of the settings."""

    def __init__(self, views: Sequence[Config], datasets: Sequence[Dataset]) -> None:
        self.datasets, self.sources = datasets, list(zip(views, datasets, strict=True))
        self.starts = [0, *itertools.accumulate(map(len, datasets))]
        self.is_mixture = bool(views[0].origin.name)

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        """Return the number of a row's source, and the row's index in it."""
        number = bisect.bisect_right(self.starts, index) - 1
        return number, index - self.starts[number]

    @property
    def fingerprint(self) -> str:
        """A hash of the content. A mixture's also covers the names and the order of its sources, but no weights."""
        if not self.is_mixture:
            return self.datasets[0].fingerprint
        content = [(view.origin.name, dataset.fingerprint) for view, dataset in self.sources]
        return hashlib.sha256(repr(content).encode()).hexdigest()

    @property
    def first_with_images(self) -> str | None:
        return next(filter(None, (dataset.first_with_images for dataset in self.datasets)), None)
