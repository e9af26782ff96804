"""The description of one model: its layers, their traits, and its tensors. A family builds it from config.json."""

import functools
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trainer.models.weights import ParamMapping, Weight

TOWER = "visual."  # the prefix of a vision tower's tensor names
# A multimodal checkpoint stores either its full text model under PREFIX, or everything but the head under NESTED.
PREFIX, NESTED = "language_model.", "model.language_model."
STATE_COPIES = 3  # of a sequence's recurrent state in vLLM: the current one, the last, and one for the prefix cache
STATE_GRID = 64  # on a GPU, vLLM can cache a recurrent state only after a multiple of this many tokens


@dataclass(frozen=True)
class Rope:
    """The settings of a rotary position embedding."""

    kind: str  # default, linear, llama3 or yarn
    theta: float
    size: int  # the number of channels of a head that are rotated
    interleaved: bool = False  # adjacent channels form a pair, instead of one channel from each half
    magnitude: float = 1.0  # multiplies the cosines and sines
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # as in transformers' `rope_parameters`
    sections: tuple[int, ...] = ()  # if positions have several axes (M-RoPE), the number of pairs for each axis
    alternating: bool = False  # the pairs take the three axes in turn (interleaved M-RoPE), not a section at a time


@dataclass(frozen=True)
class Latent:
    """The sizes of multi-head latent attention (MLA)."""

    query_rank: int
    key_rank: int
    value_size: int
    norm_epsilon: float  # of the norms of the two low-rank vectors


@dataclass(frozen=True)
class Attention:
    """Causal self-attention: grouped-query, or latent if `latent` is set."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    window: int | None = None  # a sliding window: the number of keys that a query sees, including its own
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False  # each head has a learned logit that joins the softmax but has no value
    output_gate: bool = False  # each query comes with a gate, whose sigmoid multiplies the head's output
    latent: Latent | None = None


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet: a short causal convolution, and then a recurrent state of fixed size in place of a KV cache."""

    key_heads: int  # there are as many query heads
    value_heads: int
    key_size: int
    value_size: int
    convolution: int  # the number of tokens that it sees, including the current one

    @property
    def channels(self) -> tuple[int, int, int]:
        """Return the widths of the queries, the keys and the values, which all pass through the convolution."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.value_heads * self.value_size

    def state_bytes(self, tp: int, itemsize: int) -> int:
        """Return the bytes of a sequence's state on one rank: the convolution's inputs, and the matrices in float32."""
        inputs = (self.convolution - 1) * sum(self.channels)
        return (itemsize * inputs + 4 * self.value_heads * self.value_size * self.key_size) // tp


@dataclass(frozen=True)
class DenseMlp:
    """A gated MLP that every token passes through."""

    ffn_hidden_size: int


@dataclass(frozen=True)
class ClampedSwiglu:
    """The activation `gate * sigmoid(slope * gate) * (value + 1)`, with both inputs clamped first."""

    limit: float  # the gate is at most this, and the value is between -limit and limit
    slope: float
    interleaved: bool  # gate and value channels alternate, instead of filling one half each


@dataclass(frozen=True)
class Experts:
    """A mixture-of-experts MLP: a router, the routed experts and, optionally, shared experts."""

    num_experts: int
    top_k: int  # the number of experts that each token is sent to
    ffn_hidden_size: int  # of one routed expert
    shared_ffn_hidden_size: int = 0  # of all shared experts together
    shared_gate: bool = False  # the shared experts' output is multiplied by a learned sigmoid gate
    # With sigmoid scores, a fixed bias is added for the selection, which first picks `top_k_groups` of the `groups`.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True  # the weights of a token's selected experts are divided by their sum
    scale: float = 1.0  # multiplies those weights
    groups: int = 1
    top_k_groups: int = 1
    float32_router: bool = False  # the router's weights stay in float32, whatever the model's precision
    router_bias: bool = False  # the router's linear layer has a bias
    expert_bias: bool = False  # both linear layers of each expert have a bias
    transposed: bool = False  # an expert's matrices are stored as [inputs, outputs]
    limits_rollout_tp: bool = False  # vLLM takes no more tensor-parallel ranks than there are experts
    activation: ClampedSwiglu | None = None  # None means plain SwiGLU


@dataclass(frozen=True)
class Layer:
    """One decoder layer: a mixer, which moves information between tokens, followed by an MLP."""

    mixer: Attention | DeltaNet
    mlp: DenseMlp | Experts


@dataclass(frozen=True)
class Tower:
    """A vision tower. It splits an image into patches, and turns each square of `merge` x `merge` into a token."""

    layers: int
    hidden: int
    width: int  # of its MLPs
    heads: int
    patch: int  # the side of a patch, in pixels
    frames: int  # a still image is repeated this many times
    merge: int
    opening_token: int
    image_token: int
    closing_token: int
    window: int | None = None  # the side of an attention window, in tokens
    unwindowed: tuple[int, ...] = ()  # the layers that attend over the full image in spite of `window`
    gated: bool = False  # its MLPs are SwiGLU, instead of two matrices around a GELU
    layer_norm: bool = False  # its norms are LayerNorms with a bias, instead of RMSNorms
    patch_bias: bool = False  # the embedding of the patches has a bias
    position_grid: int = 0  # the side of a square of learned positions, which is interpolated to each image's size
    # The layers whose outputs get a merger of their own. The n-th of them is added to the n-th decoder layer's output.
    deepstack: tuple[int, ...] = ()
    merger_names: tuple[str, str, str] = ("norm", "linear_fc1", "linear_fc2")  # of its norm and its two linear layers

    @property
    def mlp_names(self) -> tuple[str, ...]:
        """Return the names of an MLP's linear layers. The last one gives its output."""
        return ("gate_proj", "up_proj", "down_proj") if self.gated else ("linear_fc1", "linear_fc2")

    @property
    def patch_sizes(self) -> tuple[int, int, int]:
        """Return the sizes that decide how an image is split. Towers with equal sizes accept the same input."""
        return self.patch, self.frames, self.merge


@dataclass(frozen=True, eq=False)
class Architecture:
    """A decoder-only model: its layers, the traits that they share, and how its tensors map to Megatron's."""

    name: str  # the class in transformers and vLLM: of the text model or, with a `tower`, of the whole
    hidden: int
    vocabulary: int
    max_positions: int
    tied: bool  # the head uses the embedding's weights
    norm_epsilon: float
    layers: tuple[Layer, ...]
    mappings: tuple[ParamMapping, ...]  # for each parameter, the checkpoint tensors that it holds
    tower: Tower | None = None
    optional_tower: bool = False  # the checkpoint has a tower that only a run with images uses, and others carry
    text_type: str = ""  # with a `tower`, a `model_type` whose causal class FSDP2 can use for the text model
    activation: Literal["silu", "gelu"] = "silu"  # of the dense MLPs and the shared experts
    zero_centred_norms: bool = False  # a norm's gain is 1 + weight
    post_norms: bool = False  # the outputs of attention and of the MLP are normalised too
    embedding_scale: float = 1.0
    padding_token: int | None = None  # looking it up gives its row of the embedding no gradient
    quantization: dict[str, Any] | None = None  # config.json's `quantization_config`
    prefix: str = ""  # of the text model's tensor names in the checkpoint
    carried: tuple[str, ...] = ()  # prefixes of stored tensors that are not trained, and are exported unchanged
    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"  # a tied model has no such weight, but its checkpoint may store one
    # What `max_positions` determines, if anything: the number of learned position embeddings, or RoPE's angles.
    length_sets: Literal["embeddings", "angles"] | None = None
    vllm_fields: dict[str, Any] = field(default_factory=dict)  # that vLLM needs, and config.json may leave out
    has_family: bool = True  # if False, only transformers knows its tensors, and only FSDP2 can train it
    fsdp_tp: bool = True  # transformers' tensor-parallel plan for it is made of column and row shards, as FSDP2 needs

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @functools.cached_property
    def attention(self) -> tuple[Attention, ...]:
        """Return the attention of each layer that has one, in order."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention))

    @functools.cached_property
    def recurrent(self) -> DeltaNet | None:
        """Return the mixer of the recurrent layers, which must all have the same, or None if there are none."""
        found = {layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet)}
        assert len(found) <= 1, f"the recurrent layers of {self.name} differ from each other"
        return found.pop() if found else None

    @functools.cached_property
    def distinct_attention(self) -> tuple[Attention, ...]:
        """Return each kind of attention once, in the order of the layers in which they first appear."""
        return tuple(dict.fromkeys(self.attention))

    @functools.cached_property
    def distinct_mlps(self) -> tuple[DenseMlp | Experts, ...]:
        """Return each kind of MLP once, in the order of the layers in which they first appear."""
        return tuple(dict.fromkeys(layer.mlp for layer in self.layers))

    @functools.cached_property
    def experts(self) -> Experts | None:
        """Return the experts of the MoE layers, or None for a dense model.

        All MoE layers must have the same, because Megatron's config and the layouts have one setting for the model.
        """
        found = [mlp for mlp in self.distinct_mlps if isinstance(mlp, Experts)]
        assert len(found) <= 1, f"the MoE layers of {self.name} differ from each other"
        return found[0] if found else None

    @property
    def dense_ffn_hidden_size(self) -> int:
        """Return the size of the widest dense MLP, or 0 if every layer has experts."""
        return max((mlp.ffn_hidden_size for mlp in self.distinct_mlps if isinstance(mlp, DenseMlp)), default=0)

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Return every tensor of the model that is run, which leaves out the carried ones."""
        return tuple(weight for mapping in self.mappings for weight in mapping.parts)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each of `weights`, by name."""
        return {weight.name: weight.shape for weight in self.weights}

    def untied(self) -> "Architecture":
        """Return this model of a family with a head of its own."""
        head = replace(self.mappings[0].parts[0], name=self.head, layer=self.num_layers - 1)
        return replace(self, tied=False, mappings=(*self.mappings, ParamMapping("output_layer.weight", (head,))))

    def without_expert_adapters(self) -> "Architecture":
        """Return this model with no LoRA adapters for its routed experts."""
        mappings = (replace(each, group=None) if each.group == "experts" else each for each in self.mappings)
        return replace(self, mappings=tuple(mappings))

    def published(self, name: str) -> str:
        """Return the name under which the checkpoint stores one of `weights`."""
        if self.prefix != NESTED:
            return self.prefix + name
        return f"model.{name}" if name.startswith(TOWER) else re.sub(r"^model\.", NESTED, name)

    def cached_numbers(self, tp: int) -> int:
        """Return the most elements that one token takes in vLLM's KV cache on one tensor-parallel rank.

        Sliding-window layers count in full, because a window saves nothing during prefill.
        """

        def per_token(attention: Attention) -> int:
            if attention.latent:
                return attention.latent.key_rank + attention.rope.size
            return 2 * max(attention.kv_heads // tp, 1) * attention.head_size

        # vLLM puts layers of one kind into groups that are as large as the rarer kind, and pads the last group.
        windowed = sum(attention.window is not None for attention in self.attention)
        padding = min(windowed, len(self.attention) - windowed)
        return (len(self.attention) + padding) * max(map(per_token, self.distinct_attention))

    def cache_block(self, tp: int, itemsize: int) -> tuple[int, int]:
        """Return the tokens of one block of vLLM's cache, and its layers, for a model with recurrent layers.

        A block holds either keys and values or one recurrent state, so it has as many tokens as a state has room for.
        """
        assert self.recurrent
        attending = len(self.attention)
        token = itemsize * self.cached_numbers(tp) // attending
        fewer, more = sorted((attending, self.num_layers - attending))
        tokens = math.ceil(self.recurrent.state_bytes(tp, itemsize) / (token * STATE_GRID)) * STATE_GRID
        return tokens, more if more < 1.5 * fewer else fewer

    def cached_bytes(self, tp: int, itemsize: int, length: int, state_copies: int = STATE_COPIES) -> int:
        """Return the most bytes that a sequence takes in vLLM's cache on one rank, with its recurrent states."""
        token, attending = itemsize * self.cached_numbers(tp), len(self.attention)
        if not self.recurrent:
            return token * length
        tokens, layers = self.cache_block(tp, itemsize)
        blocks = math.ceil(attending / layers) * math.ceil(length / tokens)
        blocks += math.ceil((self.num_layers - attending) / layers) * state_copies
        return blocks * tokens * layers * token // attending
