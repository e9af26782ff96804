"""The interface of an inference engine. This module does not import vLLM."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from trainer.batch.kept import KeptSets
from trainer.batch.samples import Image, Sample

if TYPE_CHECKING:  # `preview` plays episodes where there is no torch
    from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float
    max_new_tokens: int
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()  # the token that completes one of these strings is the last
    for_training: bool = False  # if so, completions bring what the trainer replays. A batch does not mix both kinds


@dataclass(frozen=True)
class Request:
    id: int  # unique among the unfinished requests of a replica
    prompt: list[int]
    seed: int
    sampling: Sampling
    images: tuple[Image, ...] = ()
    routed_tokens: int = 0  # of the prompt, whose experts are known from earlier turns
    written_tokens: int = 0  # of the prompt's end, which are the start of this reply. A stop string may begin in them


@dataclass(frozen=True)
class Completion:
    id: int  # of its request
    tokens: list[int]  # ends with a stop token or a stop string, unless it is truncated
    logprobs: list[float]
    truncated: bool
    kept: KeptSets | None = None  # with top-p or top-k sampling
    routes: np.ndarray | None = None  # with routing replay, as in `Sample`, from the request's `routed_tokens` on

    def add_to(self, sample: Sample, inserted: Sequence[int] = ()) -> None:
        """Append the tokens to a sample's response, after some `inserted` ones that were not sampled."""
        sample.response = [*sample.response, *inserted, *self.tokens]
        sample.rollout_logprobs = [*(sample.rollout_logprobs or ()), *[0.0] * len(inserted), *self.logprobs]
        if self.kept:
            earlier = [sample.kept] if sample.kept else []
            sample.kept = KeptSets.joined([*earlier, KeptSets.of([()] * len(inserted)), self.kept])
        if self.routes is not None:
            sample.routes = self.routes if sample.routes is None else np.concatenate([sample.routes, self.routes])


class InferenceEngine(Protocol):
    """One rank of a replica that generates.

    All ranks of a replica run the same scheduler, so they call every method together. Each gets back only the results
    of the requests that it added itself.
    """

    def add(self, requests: Sequence[Request]) -> None:
        """Queue this rank's requests, which may be none."""

    def ticks(self, keep_going: Callable[[], bool]) -> Iterator[None]:
        """Yield whenever the replica should take a step, equally often on all its ranks.

        It ends when no request is unfinished, or shortly after `keep_going()` was false on any of the ranks.
        """

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on any rank of the replica."""

    def step(self) -> list[Completion]:
        """Run one forward pass, and return the requests that it finished."""

    def abort(self) -> list[Request]:
        """Discard all unfinished requests, and return them."""

    def reset_cache(self) -> None:
        """Forget the cached keys, values and recurrent states of earlier prompts, and the features of their images."""

    def load_weights(self, tensors: Iterable[tuple[str, "Tensor"]]) -> None:
        """Replace the weights by tensors of full shape, which may come in any order, and reset the cache.

        Only this rank's shard of each is read, and before the next tensor is asked for.
        """

    def sleep(self) -> None:
        """Free the memory of the weights and the KV cache. Their content is lost."""

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        """Allocate one part again."""


@dataclass
class Generation:
    """Iterates over the completions of some requests as they finish. All ranks of the replica must read to the end.

    Shortly after `keep_going()` is false on any of them, the remaining requests are aborted.
    """

    engine: InferenceEngine
    requests: Sequence[Request]
    keep_going: Callable[[], bool]
    # Reusing the cache would make a round's numbers depend on the round before.
    keep_cache: bool = False
    steps: int = field(default=0, init=False)  # that the engine has taken

    def __iter__(self) -> Iterator[Completion]:
        if not self.keep_cache:
            self.engine.reset_cache()
        self.engine.add(self.requests)
        for _ in self.engine.ticks(self.keep_going):
            self.steps += 1
            yield from self.engine.step()
        self.engine.abort()
