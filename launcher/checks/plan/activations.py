"""Estimates the trainer's activation memory, by counting the tensors that the code in `trainer/backends` makes.

The peak is what the layers save for the backward pass, plus the temporary tensors of the most demanding operation. It
assumes that experts are evenly loaded, and that prompts are shared in the way that needs the most memory. In half
precision it counts for the fused kernels that the settings leave on.
"""

import math
from collections import Counter
from dataclasses import dataclass

from trainer.config import Config
from trainer.config.budgets import CHUNK_LOGITS, KEYS_PER_TOKEN
from trainer.models import Architecture
from trainer.models.architecture import Attention, DenseMlp, Experts
from trainer.models.parallel import TrainLayout


def peak(config: Config, model: Architecture, layout: TrainLayout, stage: int, tokens: int, itemsize: int) -> int:
    """Return the peak bytes of a forward and backward pass on one rank of a stage, for micro-batches of `tokens`."""
    count = _Bytes(config, model, layout, tokens, itemsize)
    layers = Counter(model.layers[index] for index in layout.layers(stage))
    parts = {layer: (count.attention(layer.mixer), count.mlp(layer.mlp)) for layer in layers}
    recompute = config.train.recompute  # then only each layer's input is kept, and one layer at a time is run again
    kept = sum(n * (count.hidden if recompute else sum(part.kept for part in parts[k])) for k, n in layers.items())
    # By the time of attention's backward pass, that of the layer's MLP has freed what it kept.
    extras = [
        recompute * (attention.kept + mlp.kept) + max(mlp.training, attention.training - mlp.kept) + 3 * count.hidden
        for attention, mlp in parts.values()
    ]
    if stage == layout.pp - 1:
        extras.append(count.head(training=True))
    if stage == 0:  # the embedding's gradient comes last, when its micro-batch holds nothing else
        extras.append(count.table_gradient + 2 * count.hidden - kept)
    # A stage starts a micro-batch for each stage after it before the first comes back.
    return int((kept + count.hidden) * (layout.pp - stage) + max(extras) + count.gathered)


def forward_peak(
    config: Config, model: Architecture, layout: TrainLayout, stage: int, tokens: int, itemsize: int
) -> int:
    """Return the peak bytes of a pass without gradients, in which nothing is saved from one layer to the next."""
    count = _Bytes(config, model, layout, tokens, itemsize)
    layers = {model.layers[index] for index in layout.layers(stage)}
    parts = [part for layer in layers for part in (count.attention(layer.mixer), count.mlp(layer.mlp))]
    extras = [part.forward + 3 * count.hidden for part in parts]
    if stage == layout.pp - 1:
        extras.append(count.head(training=False))
    return int(count.hidden + max(extras) + count.gathered)


def keys_per_token(config: Config, model: Architecture, tokens: int) -> float:
    """Return the most keys per token that a micro-batch can have, given that each response copies its prompt's.

    Packing charges a response at least 1 / KEYS_PER_TOKEN of its keys. So the most keys fit when that is also the
    response's length, which for 8 keys per token is a seventh of its prompt's.
    """
    algorithm = config.algorithm
    responses = algorithm.samples_per_prompt
    if responses == 1:
        return 1
    longest = max(view.data.max_prompt_tokens for view in config.sources("train"))
    prompt = min(longest, config.model.max_positions or model.max_positions)
    copies = -(-algorithm.prompts_per_step // algorithm.updates_per_step) * (responses - 1) * prompt  # in a full update
    return min(KEYS_PER_TOKEN * responses / (KEYS_PER_TOKEN - 1 + responses), 1 + copies / tokens)


@dataclass(frozen=True)
class _Part:
    """The bytes of a layer's attention or MLP, with the norms around it, for one micro-batch."""

    kept: float  # for the backward pass
    training: float  # the most that is alive at once beside what is kept
    forward: float  # the most that is alive at once in a pass without gradients


class _Bytes:
    """Counts bytes for one rank's share of a micro-batch."""

    def __init__(self, config: Config, model: Architecture, layout: TrainLayout, tokens: int, itemsize: int) -> None:
        self.config, self.model, self.layout, self.itemsize = config, model, layout, itemsize
        self.fsdp = config.train.backend == "fsdp"
        self.tokens = tokens / layout.cp
        # With sequence parallel, the tensor-parallel ranks split the tokens between layers and for the experts.
        sharing = layout.tp if not self.fsdp and config.train.sequence_parallel is not False else 1
        self.own_tokens = self.tokens / sharing
        self.hidden = self.own_tokens * model.hidden * itemsize
        self.gathered = (sharing > 1) * sharing * self.hidden  # Megatron's buffer for all those ranks' tokens
        if config.train.keep_gathered:  # `memory.work` counts the embedding and the head
            layers = (weight for weight in model.weights if weight.name not in (model.embedding, model.head))
            self.gathered += sum(math.prod(weight.shape) for weight in layers) * itemsize / layout.tp
        # A context-parallel rank's early and late chunks of one long sequence see more keys than the sequence has.
        self.keys = self.tokens * max(keys_per_token(config, model, tokens), layout.cp + (layout.cp > 1) / 2)
        self.trained = not config.lora.rank
        self.vocabulary = model.vocabulary // (1 if self.fsdp else layout.tp)
        self.table_gradient = self.trained * self.vocabulary * model.hidden * itemsize
        # A norm keeps its input, and the next matrix its output. Unfused, as on a CPU and in transformers, it also
        # keeps a float32 tensor. Without our kernel, a zero-centred norm keeps its input in float32.
        self.unfused = 4 / itemsize * (self.fsdp or itemsize == 4)
        norm = (4 / itemsize if model.zero_centred_norms and not self.fused("norm") else 1) + self.unfused
        self.norms = self.hidden * (1 + norm * (2 if model.post_norms else 1))

    def fused(self, kernel: str) -> bool:
        """Return whether a kernel of `trainer/backends/kernels.py` is on. Under FSDP2 only the head counts."""
        return self.itemsize < 4 and self.config.train.allows_kernel(kernel) and (kernel == "head" or not self.fsdp)

    def attention(self, shape: Attention) -> _Part:
        cp = self.layout.cp
        # Bytes for one token.
        query, key = (n * shape.head_size * self.itemsize / self.layout.tp for n in (shape.heads, shape.kv_heads))
        value = key * shape.latent.value_size / shape.head_size if shape.latent else key
        kept = self.norms + self.tokens * (2 * query + cp * (key + value))
        if shape.qk_norm:
            widened = self.model.zero_centred_norms and not self.fused("rope")
            inputs = (query + key) * 4 / self.itemsize if widened else query + 2 * key
            kept += self.tokens * (inputs + self.unfused * (query + key))
        if shape.latent:
            narrow = shape.latent.query_rank + shape.latent.key_rank
            kept += self.own_tokens * 2 * narrow * self.itemsize + self.tokens * value
        # Each sequence gets a copy of its keys and values, for the forward pass and again for the backward pass.
        copies = self.keys * 2 * key if self.keys > self.tokens else self.tokens * key * (value < key)
        # Flash attention sums the queries' gradient in float32, and writes the keys' and values' for each query head.
        gradients = self.tokens * query * (2 + 4 / self.itemsize) + self.keys * 2 * (key + query * (query > key))
        forward = self.tokens * (2 * query + 2 * cp * (key + value)) + copies
        return _Part(kept, copies + gradients, forward)

    def mlp(self, mlp: DenseMlp | Experts) -> _Part:
        return self._experts(mlp) if isinstance(mlp, Experts) else self._dense(mlp)

    def _dense(self, mlp: DenseMlp) -> _Part:
        # It saves the gate, the value and their product. transformers' MLP also saves the activation.
        inner = self.tokens * mlp.ffn_hidden_size / self.layout.tp * self.itemsize
        weight_gradient = self.trained * 2 * mlp.ffn_hidden_size / self.layout.tp * self.model.hidden * self.itemsize
        # The backward pass makes the gradients of both factors. Our plain one first computes the activation and
        # the product again.
        fused = self.fused("swiglu") and self.model.activation == "silu"
        temporaries = (2 if self.fsdp or fused else 4) * inner
        return _Part(self.norms + (3 + self.fsdp) * inner, max(temporaries, weight_gradient), (4 - fused) * inner)

    def _experts(self, experts: Experts) -> _Part:
        model, itemsize, clamped = self.model, self.itemsize, experts.activation is not None
        # A row is one token's copy for one of its experts.
        rows, inner = (
            self.own_tokens * experts.top_k * size * itemsize for size in (model.hidden, experts.ffn_hidden_size)
        )
        # The router works in float32, and keeps its input only if it is trained.
        router_input = model.hidden * (itemsize < 4 and self.trained and not self.config.train.freeze_router)
        router = self.own_tokens * (router_input + 4 * experts.num_experts) * 4
        shared = 5 * self.tokens * experts.shared_ffn_hidden_size / self.layout.tp * itemsize
        # The experts save their rows, the gate, the value, the weighted product and, unless fused, the product. A
        # clamped activation has more steps. Experts with a bias, and all experts in transformers, weight their outputs
        # and so save them.
        weights_outputs = experts.expert_bias or self.fsdp
        kept = rows + (7 if clamped else 4 - self.fused("swiglu")) * inner + weights_outputs * rows
        # Beside what they keep, the experts' rows are alive in the forms in which they are sent and received.
        if self.fsdp or self.config.train.dispatcher == "allgather":
            sent = 0.0
            # Between ranks, the outputs are summed in float32, for the tokens of all ranks. The plain sum first
            # copies them.
            copied = rows * (not self.fused("permutation"))
            combined = rows + (self.layout.ep > 1) * (copied + self.layout.ep * self.hidden) * 4 / itemsize
        else:
            sent = rows * (2 if self.layout.ep > 1 else 1)
            combined = sent + 2 * rows  # the outputs, in the experts' order and in the senders'
        # The outputs are made beside the activation. Weighting them takes a float32 copy, and an adapter two more.
        outputs = rows * (1 + (4 / itemsize + 1) * weights_outputs + 2 * (not self.trained))
        matrices = (
            self.trained * experts.num_experts / self.layout.ep * 2 * experts.ffn_hidden_size * model.hidden * itemsize
        )
        training = max(sent + outputs, combined, matrices + rows - 2 * inner)
        forward = max(sent + rows + outputs + (4 if clamped else 3) * inner, combined + bool(sent) * rows)
        return _Part(self.norms + router + shared + kept, training, forward)

    def head(self, training: bool) -> float:
        """Return the head's peak. A chunk of logits exists in float32, three times unless it is fused."""
        chunk = min(self.tokens * self.vocabulary, self.config.train.chunk_logits or CHUNK_LOGITS)
        targets = self.tokens * self.model.hidden * self.itemsize
        if self.fused("head"):
            logits = chunk * (4 + self.config.rollout.cuts_distribution)
            # Megatron gets a placeholder for the head's gradient at the end, unless the stage also has its embedding.
            placeholder = self.table_gradient * (not self.model.tied or self.layout.pp > 1)
            backward = max(logits + chunk * self.itemsize + self.fsdp * self.table_gradient, placeholder)
            # The targets' gradient is summed in float32.
            return self.hidden + targets + (backward + targets * 4 / self.itemsize if training else logits)
        backward = self.table_gradient + chunk * self.itemsize + targets
        return self.hidden + targets + max(12 * chunk, training * backward)
