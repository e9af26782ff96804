"""The order in which a recurrent layer reads a micro-batch, so that no sample sees another.

A shared prompt is read once. Its responses then each continue from its last tokens and from the state that it leaves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainer.batch.packed import Segment, offsets


class Sequences(NamedTuple):
    """Sequences that lie end to end."""

    lengths: tuple[int, ...]
    offsets: Tensor  # [sequences + 1], on the device


class _Run(NamedTuple):
    rows: range
    prompt: int | None = None  # the index of the opening that it continues


@dataclass(frozen=True)
class Recurrence:
    """The tokens in reading order: first all openings, which start from nothing, and then all continuations.

    An opening is a shared prompt, or a whole sample that shares nothing.
    """

    openings: Sequences
    continuations: Sequences
    prompts: Tensor  # [continuations]: the opening that each continues
    # The convolution's input: each sequence after the tokens that precede it. 0 stands for none, and `n + 1` for row n.
    window_rows: Tensor
    own_rows: Tensor  # [tokens]: where each token of the reading order is in that input
    reading_rows: Tensor  # [tokens]: where each token of the reading order is in the micro-batch
    packed_rows: Tensor  # [tokens]: where each token of the micro-batch is in the reading order

    @classmethod
    def of(cls, segments: Sequence[Segment], convolution: int, upload: Callable[[Tensor], Tensor]) -> Self:
        """Return the order for a convolution over this many tokens. `upload` moves a tensor to the device."""
        openings, continuations = _runs(segments)
        runs, context = openings + continuations, convolution - 1
        windows = []
        for rows, prompt in runs:
            before = [-1] * context + list(openings[prompt].rows[-convolution:] if prompt is not None else ())
            windows += [np.array(before[len(before) - context :], np.int64), np.arange(rows.start, rows.stop)]
        order = np.concatenate(windows[1::2])
        contexts_so_far = np.repeat(np.arange(1, len(runs) + 1), [len(run.rows) for run in runs])

        def sequences(some: list[_Run]) -> Sequences:
            lengths = tuple(len(run.rows) for run in some)
            return Sequences(lengths, upload(offsets(lengths)))

        indices = (
            np.array([run.prompt for run in continuations], np.int64),
            np.concatenate(windows) + 1,
            np.arange(len(order)) + context * contexts_so_far,
            order,
            order.argsort(),
        )
        return cls(sequences(openings), sequences(continuations), *(upload(torch.from_numpy(each)) for each in indices))


def _runs(segments: Sequence[Segment]) -> tuple[list[_Run], list[_Run]]:
    """Return the openings and the continuations."""
    openings: list[_Run] = []
    continuations: list[_Run] = []
    start = 0
    for tokens, shared in segments:
        rows, start = range(start, start + tokens), start + tokens
        if not shared:
            openings.append(_Run(rows))
            continue
        prompt, held = len(openings) - 1, openings[-1].rows
        if len(held) > shared:  # the sample that holds the prompt continues it like the others
            openings[-1] = _Run(held[:shared])
            continuations.append(_Run(held[shared:], prompt))
        continuations.append(_Run(rows, prompt))
    return openings, continuations
