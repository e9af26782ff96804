"""What a family says about one model."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.models.weights import ParamMapping, Weight

TOWER = "visual."  # before the name of each of a vision tower's tensors
# A multimodal wrapper's files have the whole text model under the first, or all but its head under the second.
PREFIX, NESTED = "language_model.", "model.language_model."


@dataclass(frozen=True)
class Rope:
    kind: str  # default, linear, llama3 or yarn
    theta: float
    size: int  # of the rotated part of a head
    interleaved: bool = False  # neighbours form a pair, instead of the two halves
    magnitude: float = 1.0
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # as in transformers' `rope_parameters`
    sections: tuple[int, ...] = ()  # where positions have several axes: how many pairs turn with each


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


@dataclass(frozen=True)
class Tower:
    """A vision tower. An image is cut into patches, and each square of `merge` by `merge` of them becomes a token."""

    layers: int
    hidden: int
    width: int
    heads: int
    patch: int  # a side, in pixels
    frames: int  # a still image is repeated so many times
    merge: int
    window: int  # a side, in tokens
    unwindowed: tuple[int, ...]  # the layers that see a whole image
    opening_token: int
    image_token: int
    closing_token: int

    @property
    def cutting(self) -> tuple[int, int, int]:
        """Towers that agree in this take the same pixels."""
        return self.patch, self.frames, self.merge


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
    links: tuple[ParamMapping, ...]
    experts: Experts | None = None
    tower: Tower | None = None
    activation: Literal["silu", "gelu"] = "silu"
    zero_centred_norms: bool = False  # the gain is 1 + weight
    post_norms: bool = False  # on the outputs of attention and MLP
    embedding_scale: float = 1.0
    quantization: dict[str, Any] | None = None  # config.json's `quantization_config`
    prefix: str = ""  # of the text model's tensors in the files
    carried: tuple[str, ...] = ()  # prefixes of stored tensors that are not trained, but exported as they are
    has_family: bool = True  # if not, only transformers knows its tensors, and only FSDP2 can train it

    @property
    def layers(self) -> int:
        return len(self.attention)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for link in self.links for weight in link.parts)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor of the model that is run."""
        return {weight.name: weight.shape for weight in self.weights}

    def published(self, name: str) -> str:
        """What the files call a tensor of the model that is run."""
        return re.sub(r"^model\.", NESTED, name) if self.prefix == NESTED else self.prefix + name

    def cached_numbers(self, tp: int) -> int:
        """In vLLM's cache, for one token on one rank, at most: a window saves nothing while the prompt is read."""
        attention = self.attention[0]
        if attention.latent:
            return self.layers * (attention.latent.key_rank + attention.rope.size)
        # vLLM groups layers of a kind, as many as the rarer kind has, and fills the last group up.
        windowed = sum(each.window is not None for each in self.attention)
        layers = self.layers + min(windowed, self.layers - windowed)
        return layers * 2 * max(attention.kv_heads // tp, 1) * attention.head_size

    def routes(self, layer: int) -> bool:
        return self.experts is not None and layer >= self.experts.dense_layers
