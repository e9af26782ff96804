"""The interface of an inference engine. This module does not import vLLM."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from trainer.batch.samples import Image

if TYPE_CHECKING:  # `preview` plays episodes where there is no torch
    from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float
    max_new_tokens: int
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()  # the token that completes one of these strings is the last


@dataclass(frozen=True)
class Request:
    id: int  # unique among the unfinished requests of a replica
    prompt: list[int]
    seed: int
    sampling: Sampling
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Completion:
    id: int  # of its request
    tokens: list[int]  # ends with a stop token or a stop string, unless it is truncated
    logprobs: list[float]
    truncated: bool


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
        """Forget the cached keys and values of earlier prompts, and the cached features of their images."""

    def load_weights(self, tensors: Iterable[tuple[str, "Tensor"]]) -> None:
        """Replace the weights by tensors of full shape, which may come in any order.

        Only this rank's shard of each is read, and before the next tensor is asked for.
        """

    def sleep(self) -> None:
        """Free the memory of the weights and the KV cache. Their content is lost."""

    def wake(self, part: Literal["weights", "kv_cache"]) -> None:
        """Allocate one part again."""


def generate(
    engine: InferenceEngine, requests: Sequence[Request], keep_going: Callable[[], bool]
) -> Iterator[Completion]:
    """Yield the completions of some requests as they finish. All ranks of the replica must read to the end.

    Shortly after `keep_going()` is false on any of them, the remaining requests are aborted.
    """
    # The cache may come from older weights, and reusing it would make a round's numbers depend on the round before.
    engine.reset_cache()
    engine.add(requests)
    for _ in engine.ticks(keep_going):
        yield from engine.step()
    engine.abort()
