"""The costs of self-attention, grouped-query or latent."""

from launcher.checks.plan.micro_batch import MicroBatch, Part
from launcher.checks.plan.mixers.base import Mixer
from trainer.models.architecture import Attention

LATENT_CHUNK_TOKENS = 64 * 1024  # the most cached tokens that vLLM's latent attention expands at a time


class AttentionMixer(Mixer):
    """Counts for `trainer/backends/megatron/attention.py`, and for the same layer in transformers and vLLM."""

    def __init__(self, shape: Attention) -> None:
        self._shape = shape
        self._value_size = shape.latent.value_size if shape.latent else shape.head_size
        self._gates = shape.output_gate * shape.heads * self._value_size
        self.operators = 6 + 2 * shape.output_gate
        self.traffic = 5 * self._gates  # a sigmoid and a product
        self.key_value = shape.kv_heads * (shape.head_size + self._value_size)

    def parameters(self, hidden: int) -> int:
        shape, value = self._shape, self._value_size
        heads, size, latent = shape.heads, shape.head_size, shape.latent
        if latent:
            rank, rope = latent.query_rank, shape.rope.size
            query = rank * (hidden + heads * size) if rank else hidden * heads * size
            keys = hidden * (latent.key_rank + rope) + latent.key_rank * heads * (size - rope + value)
        else:
            query, keys = hidden * heads * size, 2 * hidden * shape.kv_heads * size
        return query + keys + hidden * (heads * value + self._gates)

    def flops(self, context: float) -> float:
        return 2 * self._shape.heads * (self._shape.head_size + self._value_size) * self._keys(context)

    def decode_flops(self, context: float) -> float:
        """In decoding, latent attention works on the latent vectors."""
        shape = self._shape
        if not shape.latent:
            return self.flops(context)
        return 2 * shape.heads * (2 * shape.latent.key_rank + shape.rope.size) * self._keys(context)

    def cache_bytes(self, context: float, tp: int, itemsize: int) -> float:
        shape = self._shape
        if shape.latent:
            return (shape.latent.key_rank + shape.rope.size) * itemsize * self._keys(context)
        return 2 * max(shape.kv_heads // tp, 1) * shape.head_size * itemsize * self._keys(context)

    def decode_bytes(self, context: float, tp: int, itemsize: int) -> float:
        return self.cache_bytes(context, tp, itemsize)

    def engine_workspace(self, tp: int, tokens: int, longest: int) -> int:
        """Latent attention expands a chunk of its cache to keys and values."""
        shape = self._shape
        if not shape.latent:
            return 0
        head = 2 * shape.head_size - shape.rope.size + self._value_size
        token = shape.latent.key_rank + shape.rope.size + shape.heads // tp * head
        return min(8 * longest, LATENT_CHUNK_TOKENS) * token

    def activations(self, batch: MicroBatch) -> Part:
        shape, cp, tokens, itemsize = self._shape, batch.layout.cp, batch.tokens, batch.itemsize
        # Bytes for one token.
        query, key = (n * shape.head_size * itemsize / batch.layout.tp for n in (shape.heads, shape.kv_heads))
        value = key * self._value_size / shape.head_size
        kept = batch.norms + tokens * (2 * query + cp * (key + value))
        if shape.qk_norm:
            widened = batch.model.zero_centred_norms and not batch.fused("rope")
            inputs = (query + key) * 4 / itemsize if widened else query + 2 * key
            kept += tokens * (inputs + batch.unfused * (query + key))
        if shape.latent:
            narrow = shape.latent.query_rank + shape.latent.key_rank
            kept += batch.own_tokens * 2 * narrow * itemsize
            kept += tokens * value * (value < key)  # the output without its padding
        # Each sequence gets a copy of its keys and values, for the forward pass and again for the backward pass.
        copies = batch.keys * 2 * key if batch.keys > tokens else tokens * key * (value < key)
        # Flash attention sums the queries' gradient in float32, and writes the keys' and values' for each query head.
        gradients = tokens * query * (2 + 4 / itemsize) + batch.keys * 2 * (key + query * (query > key))
        forward = tokens * (2 * query + 2 * cp * (key + value)) + copies
        if shape.output_gate:  # the gates hold on to the projection, and then come their sigmoid and the product
            kept += tokens * 2 * query
            forward += tokens * 2 * query + max(tokens * 2 * query - copies, 0)
        return Part(kept, copies + gradients, forward)

    def _keys(self, context: float) -> float:
        """Return how many of the tokens before it a query attends to."""
        return min(context, self._shape.window or context)
