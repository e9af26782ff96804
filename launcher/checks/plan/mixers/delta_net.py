"""The costs of a Gated DeltaNet. None of them grows with the context."""

from launcher.checks.plan.micro_batch import MicroBatch, Part
from launcher.checks.plan.mixers.base import Mixer
from trainer.models.architecture import STATE_COPIES, DeltaNet

CHUNK = 64  # the delta rule takes this many tokens at a time, and writes a state for each such chunk


class DeltaNetMixer(Mixer):
    """Counts for `delta_net.py` of both back ends, and for the same layer in vLLM."""

    operators = 20
    key_value = 0  # it allows no context parallelism

    def __init__(self, shape: DeltaNet) -> None:
        self._shape = shape
        # Numbers for one token.
        self._mixed, self._values = sum(shape.channels), shape.channels[2]
        self._keys = shape.value_heads * shape.key_size  # as the delta rule has them, with a copy for each value head
        self._state = self._keys * shape.value_size
        self._pairs = shape.value_heads * CHUNK  # with the other tokens of its chunk
        # The delta rule writes corrected keys and values, new values, outputs and states, and reads each of them again.
        self._intermediates = self._keys + 3 * self._values + self._pairs + self._state // CHUNK
        self.traffic = 8 * self._mixed + 2 * self._intermediates + 9 * self._values

    def parameters(self, hidden: int) -> int:
        shape = self._shape
        return hidden * (self._mixed + 2 * self._values + 2 * shape.value_heads) + self._mixed * shape.convolution

    def flops(self, context: float) -> float:
        """A token reads the state twice, and adds to it once."""
        return 3 * 2 * self._state

    def cache_bytes(self, context: float, tp: int, itemsize: int) -> float:
        return STATE_COPIES * self._shape.state_bytes(tp, itemsize)

    def decode_bytes(self, context: float, tp: int, itemsize: int) -> float:
        return 2 * self._shape.state_bytes(tp, itemsize)

    def engine_workspace(self, tp: int, tokens: int, longest: int) -> int:
        """It has the projection, the convolution's output and the delta rule's intermediates."""
        return tokens * (2 * self._mixed + self._values + self._intermediates) // tp

    def activations(self, batch: MicroBatch) -> Part:
        scale = batch.tokens * batch.itemsize / batch.layout.tp
        mixed, values, keys, pairs = (scale * n for n in (self._mixed, self._values, self._keys, self._pairs))
        states, wide = scale * self._state / CHUNK, 4 / batch.itemsize
        kept = 2 * mixed  # the inputs of the convolution and of the delta rule
        # The gated norm keeps its input, the gate, the normalised values and their product. transformers also keeps
        # three tensors in float32.
        gating = (3 + 3 * wide if batch.fsdp else 4 + batch.unfused) * values
        if batch.fused("delta_rule"):
            kept += pairs
            forward = mixed + keys + 3 * values + pairs + states
            backward = 3 * keys + 4 * values + 2 * states + (mixed - values)
        else:  # it works in float32, on one sequence at a time, and runs again for the backward pass
            longest = min(batch.config.longest(batch.model.max_positions) / batch.tokens, 1)
            forward = longest * wide * (6 * keys + 4 * values + 3 * pairs)
            backward = longest * wide * (10 * keys + 6 * values + 6 * pairs + states)
        if not batch.fused("convolution"):  # it works in float32 too, on all tokens at once
            forward, backward = max(forward, 3 * wide * mixed), max(backward, 4 * wide * mixed)
        # The gradients of the gate and of the delta rule's output wait for that of its input.
        return Part(batch.norms + kept + gating, backward + 3 * values - gating, 2 * mixed + values + forward)
