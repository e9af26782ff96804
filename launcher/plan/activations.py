"""The bytes that a pass through the trainer keeps, counted from what `trainer/policy` saves for the backward pass."""

from trainer.budgets import CHUNK_LOGITS
from trainer.config import Config
from trainer.models import Architecture
from trainer.parallel import TrainLayout


def peak(config: Config, model: Architecture, layout: TrainLayout, stage: int, tokens: int, itemsize: int) -> int:
    """On one rank of a stage, for micro-batches of so many tokens."""
    tokens //= layout.cp
    fsdp = config.train.backend == "fsdp"
    shared = layout.tp if not fsdp and config.train.sequence_parallel is not False else 1
    layers = [_layer(model, layer, layout.tp, layout.cp, shared, itemsize, fsdp) for layer in layout.layers(stage)]
    kept = len(layers) * model.hidden * itemsize / shared if config.train.recompute else sum(layers)
    # A stage starts a micro-batch for each stage after it before the first comes back.
    held = tokens * kept * (layout.pp - stage)
    # A backward pass holds the gradients of one MLP's activations at a time.
    widest = max(_width(model, layer, layout.tp, shared) for layer in layout.layers(stage))
    backward = tokens * (4 * widest * itemsize + config.train.recompute * max(layers))
    if stage < layout.pp - 1:
        return int(held + backward)
    vocabulary = model.vocabulary // (1 if fsdp else layout.tp)
    logits = min(tokens * vocabulary, CHUNK_LOGITS) * 12 + vocabulary * model.hidden * itemsize
    return int(held + max(backward, logits + 3 * tokens * model.hidden * itemsize))


def _width(model: Architecture, layer: int, tp: int, shared: int) -> float:
    experts = model.experts
    return experts.chosen * experts.width / shared if experts and model.routes(layer) else model.width / tp


def _layer(model: Architecture, layer: int, tp: int, cp: int, shared: int, itemsize: int, fsdp: bool) -> float:
    """For each token. `shared` ranks share out the tokens between layers."""
    attention, experts, hidden = model.attention[layer], model.experts, model.hidden
    # Each norm keeps its input, and the next matrix its output. Unfused, as on a CPU and in transformers, it also keeps
    # a float32 tensor.
    unfused = 4 / itemsize * (fsdp or itemsize == 4)
    numbers = hidden * (6 + 4 * unfused if model.post_norms else 4 + 2 * unfused) / shared
    if model.zero_centred_norms:  # whose inputs are kept in float32
        numbers += 4 * hidden * (4 / itemsize - 1) / shared
    queries, keys = attention.heads * attention.head_size / tp, attention.kv_heads * attention.head_size / tp
    numbers += 2 * queries + keys * (cp + 1) + attention.qk_norm * (queries + 2 * keys + unfused * (queries + keys))
    if latent := attention.latent:
        numbers += 2 * (latent.query_rank + latent.key_rank) / shared + attention.heads * latent.value_size / tp
    # An MLP keeps gate, value and product. transformers' keeps one more, and Megatron's shared expert two.
    if not (experts and model.routes(layer)):
        return itemsize * (numbers + (3 + fsdp) * model.width / tp)
    # An expert's rows: in, gate and value, product and weighted product; the router's in float32.
    rows, inner = (2, 8) if experts.clamp else (1, 4 + fsdp)
    routed = experts.chosen * (rows * hidden + inner * experts.width)
    router = (hidden * (itemsize < 4) + 4 * experts.count) * 4
    return itemsize * (numbers + 5 * experts.shared_width / tp + routed / shared) + router / shared
