"""What is asked of the engine. Imports no engine."""

from dataclasses import dataclass

from trainer.batch.samples import Image


@dataclass(frozen=True)
class Request:
    id: int
    prompt: list[int]
    seed: int
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Sampling:
    temperature: float
    max_new_tokens: int
    top_p: float = 1.0
    top_k: int | None = None
