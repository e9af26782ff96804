"""A sample: one prompt with one response, and the values that belong to each token of the response."""

import base64
import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from trainer.batch.kept import KeptSets


@dataclass(frozen=True)
class Image:
    """An image in a sample, where it takes `height` rows of `width` tokens."""

    start: int  # the position of its first token
    height: int
    width: int
    digest: str  # of its file
    pixels: Any = field(default=None, compare=False, repr=False)  # a float32 array with a row for each patch

    @property
    def tokens(self) -> int:
        return self.height * self.width

    @property
    def cells(self) -> np.ndarray:
        """Return the row and column of each token, as [tokens, 2]."""
        return np.indices((self.height, self.width)).reshape(2, -1).T


class Column(NamedTuple):
    """How a per-token field of `Sample` is batched and stored."""

    dtype: str = "float32"  # in a micro-batch
    stored_as: str | None = None  # its key in a checkpoint. Without one, the column is lost on a resume


def column(**options: Any) -> dict[str, Column]:
    """Mark a field of `Sample` as having an entry, or a row of entries, for each token of the response.

    That is all a new column needs. `collate` then applies the loss mask to it and hands it to the loss.
    """
    return {"column": Column(**options)}


@dataclass
class Sample:
    """A prompt and a response, as the token ids that were sampled. Their text is never encoded again."""

    id: int  # its position in the step's batch, which decides the update that trains on it and the rank that owns it
    prompt: list[int]
    response: list[int]  # in an episode, all turns and the observations between them
    rollout_logprobs: list[float] | None = field(default=None, metadata=column(stored_as="rollout_logprobs"))
    truncated: bool = False
    # The inference engine gives the rollout log-probs. The trainer gives the old ones, before the step's first update.
    old_logprobs: list[float] | None = field(default=None, metadata=column(stored_as="old_logprobs"))
    reference_logprobs: list[float] | None = field(default=None, metadata=column(stored_as="reference_logprobs"))
    advantage: float = 0.0
    row: int = 0  # the prompt's index in its data set
    group: int = 0  # responses to the same drawn prompt share it, and are compared with each other
    index: int = 0  # within its group
    loss_mask: list[bool] | None = None  # which tokens of the response are trained on; None means all
    # The teacher's k most likely tokens at each position, and their logits: [response, k].
    teacher_tokens: np.ndarray | None = field(default=None, metadata=column(dtype="int64"))
    teacher_logits: np.ndarray | None = field(default=None, metadata=column())
    images: tuple[Image, ...] = ()  # in a whole conversation, some may lie in `response`
    kept: KeptSets | None = None  # with top-p or top-k sampling, a set for each token of the response
    # With routing replay, the experts of every token that the model reads, the prompt's too: [tokens, layers, top_k].
    routes: np.ndarray | None = None
    # With partial rollouts, the version of the weights that sampled each token: how many steps older than the step's.
    lags: list[int] | None = field(default=None, metadata=column(dtype="int64", stored_as="lags"))
    # An agent's episode may be several sequences. This is its first, and no sampled token is trained on in two.
    branches: list["Sample"] = field(default_factory=list)
    episode_targets: int = 0  # if it is one of several sequences, the trained tokens of them all

    def __len__(self) -> int:
        """Return the number of tokens that the model reads. The last token is only predicted."""
        return len(self.prompt) + len(self.response) - 1

    @property
    def target_positions(self) -> list[int] | range:
        """Return the positions in the response of the tokens that are trained on."""
        if self.loss_mask is None:
            return range(len(self.response))
        return [position for position, trained in enumerate(self.loss_mask) if trained]

    @property
    def trained_tokens(self) -> int:
        """Return the number of tokens that are trained on, in all branches."""
        return sum(len(each.target_positions) for each in (self, *self.branches))

    @property
    def longest_response(self) -> int:
        return max(len(each.response) for each in (self, *self.branches))

    def branch(self, number: int) -> "Sample":
        """Return one of the episode's sequences. Number 0 is this sample itself."""
        return self.branches[number - 1] if number else self

    def sequences(self) -> list["Sample"]:
        """Return this sample and its branches, which each get an id of their own and the episode's advantage."""
        targets = self.trained_tokens if self.branches else 0
        for number, each in enumerate(every := [self, *self.branches]):
            each.id, each.advantage, each.truncated = number << 32 | self.id, self.advantage, self.truncated
            each.episode_targets = targets
        return every

    def as_generated(self) -> Self:
        """Return a copy without what scoring and training have added."""
        branches = [each.as_generated() for each in self.branches]
        return replace(self, advantage=0.0, old_logprobs=None, reference_logprobs=None, branches=branches)

    @property
    def prompt_key(self) -> tuple[Any, ...]:
        """Return a key that is equal for samples that can share a prompt. Every process gives it the same hash."""
        key = (tuple(self.prompt), *((image.start, int(image.digest, 16)) for image in self.images))
        if self.routes is None:
            return key
        return *key, int.from_bytes(hashlib.sha256(self.routes[: len(self.prompt)].tobytes()).digest())

    def aligned(self, target_values: np.ndarray) -> np.ndarray:
        """Return a column that has these values at the target positions, and zeros at masked tokens."""
        values = np.zeros((len(self.response), *target_values.shape[1:]), target_values.dtype)
        values[self.target_positions] = target_values
        return values

    def take_pixels(self, originals: Sequence[Image]) -> None:
        """Give the images of a stored sample their pixels, from those of its row."""
        pixels = {image.digest: image.pixels for image in originals}
        self.images = tuple(replace(image, pixels=pixels[image.digest]) for image in self.images)

    def to_record(self) -> dict[str, Any]:
        """Return the sample as a checkpoint stores it. The keys are a released format, and must not be renamed.

        Pixels are large, so they are left out and read again from the data. `array_as_text` writes the arrays as JSON.
        """
        arrays = {"routes": self.routes}
        if self.kept:
            arrays |= {"kept_sizes": self.kept.sizes, "kept_tokens": self.kept.tokens}
        return (
            {key: array for key, array in arrays.items() if array is not None}
            | {
                "id": self.id,
                "group": self.group,
                "index": self.index,
                "row": self.row,
                "prompt": self.prompt,
                "response": self.response,
                "spoken": None if self.loss_mask is None else self.target_positions,
                "truncated": self.truncated,
                "advantage": self.advantage,
                "images": [
                    {"start": image.start, "height": image.height, "width": image.width, "digest": image.digest}
                    for image in self.images
                ],
            }
            | {each.stored_as: getattr(self, name) for name, each in COLUMNS.items() if each.stored_as}
            | ({"branches": [each.to_record() for each in self.branches]} if self.branches else {})
        )

    @classmethod
    def from_record(cls, record: dict[str, Any], group_size: int) -> Self:
        """Read a stored sample. In a record that has no group, the id gives it."""
        group, index = divmod(record["id"], group_size)
        targets = None if record["spoken"] is None else set(record["spoken"])
        columns: dict[str, Any] = {name: record.get(each.stored_as) for name, each in COLUMNS.items() if each.stored_as}
        return cls(
            id=record["id"],
            group=record.get("group", group),
            index=record.get("index", index),
            row=record["row"],
            prompt=record["prompt"],
            response=record["response"],
            loss_mask=None if targets is None else [position in targets for position in range(len(record["response"]))],
            truncated=record["truncated"],
            advantage=record["advantage"],
            images=tuple(
                Image(image["start"], image["height"], image["width"], image["digest"]) for image in record["images"]
            ),
            kept=KeptSets(_array(record["kept_sizes"]), _array(record["kept_tokens"]))
            if "kept_sizes" in record
            else None,
            routes=_array(record["routes"]) if "routes" in record else None,
            branches=[cls.from_record(each, group_size) for each in record.get("branches", ())],
            **columns,
        )


def array_as_text(array: np.ndarray) -> str:
    """Return an array in NumPy's file format, in base64. As a list it would take many times the space."""
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return base64.b64encode(stream.getvalue()).decode()


def _array(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


COLUMNS: dict[str, Column] = {each.name: each.metadata["column"] for each in fields(Sample) if each.metadata}
