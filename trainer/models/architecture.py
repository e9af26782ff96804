"""What a family says about one model."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.models.weights import Link, Weight


@dataclass(frozen=True)
class Rope:
    kind: str  # default, linear, llama3 or yarn
    theta: float
    size: int  # of the rotated part of a head
    interleaved: bool = False  # neighbours form a pair, instead of the two halves
    magnitude: float = 1.0
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # as in transformers' `rope_parameters`


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention."""

    query_rank: int
    key_rank: int
    value_size: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int | None = None  # the keys that a query sees, its own included
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    latent: Latent | None = None


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int
    dense_layers: int = 0  # at the start of the model
    shared_width: int = 0
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # sigmoid scores are chosen with a fixed bias, and by group
    normalised: bool = True
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    # gpt-oss: biases, matrices stored input first, gates and values alternating, and both clamped to this.
    clamp: float | None = None


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str  # the text model's class in transformers and vLLM
    hidden: int
    width: int  # of a dense MLP
    vocabulary: int
    max_positions: int
    tied: bool
    norm_epsilon: float
    attention: tuple[Attention, ...]  # by layer
    links: tuple[Link, ...]
    experts: Experts | None = None
    activation: Literal["silu", "gelu"] = "silu"
    zero_centred_norms: bool = False  # the gain is 1 + weight
    post_norms: bool = False  # on the outputs of attention and MLP
    embedding_scale: float = 1.0
    quantization: dict[str, Any] | None = None  # config.json's `quantization_config`
    prefix: str = ""  # before each tensor's name in the files
    carried: tuple[str, ...] = ()  # prefixes of stored tensors that are not trained, but exported as they are

    @property
    def layers(self) -> int:
        return len(self.attention)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for link in self.links for weight in link.parts)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor of the text model."""
        return {weight.name: weight.shape for weight in self.weights}

    def routes(self, layer: int) -> bool:
        return self.experts is not None and layer >= self.experts.dense_layers
