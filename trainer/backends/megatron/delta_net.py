"""Gated DeltaNet for Megatron's layers, under tensor and sequence parallelism.

Megatron's own module cannot continue several responses from one prompt, and lays its weights out differently.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from trainer.backends.megatron.attention import Packing
from trainer.backends.megatron.layers import TensorParallel, parameter
from trainer.backends.ops.interface import Ops
from trainer.batch.recurrence import Recurrence
from trainer.models.architecture import DeltaNet


class GatedDeltaNet(nn.Module):
    """A recurrent mixer. Each tensor-parallel rank has some of its heads."""

    def __init__(
        self, config: TransformerConfig, shape: DeltaNet, pg_collection: ProcessGroupCollection, **unused: Any
    ) -> None:
        super().__init__()
        tp, ranks = TensorParallel(config, pg_collection.tp), pg_collection.tp.size()
        self.shape, self.epsilon = shape, config.layernorm_epsilon
        self.ops: Ops = config.ops
        self.channels = [width // ranks for width in shape.channels]
        heads = shape.value_heads // ranks
        # One matrix gives the convolution's input, the output gates, and each head's rate and time step.
        self.widths = [sum(self.channels), self.channels[2], heads, heads]
        self.in_proj = tp.columns(config.hidden_size, ranks * sum(self.widths))
        self.convolution = parameter(config, sum(self.channels), 1, shape.convolution)
        self.log_decay = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.step_bias = parameter(config, heads)
        self.output_norm = parameter(config, shape.value_size, sum_gradients_across_tp_domain=True)
        self.out_proj = tp.rows(shape.channels[2], config.hidden_size)

    def forward(self, hidden: Tensor, *, packed_seq_params: Packing, **unused: Any) -> tuple[Tensor, None]:
        """Return the layer's output. It and `hidden` are [tokens, 1, hidden size]."""
        order = packed_seq_params.recurrence
        assert order is not None
        projected = self.in_proj(hidden)[0].squeeze(1)
        inputs, gate, rate, step = projected.split(self.widths, 1)
        decay = -self.log_decay.exp() * F.softplus(step.float() + self.step_bias)
        decay, rate = (self.ops.gather_rows(each, order.reading_rows) for each in (decay, rate.sigmoid()))
        output = self._recur([*self._convolved(inputs, order), decay, rate], order)
        output = self.ops.gather_rows(output, order.packed_rows)
        normed, _ = self.ops.norm_and_residual(output, self.output_norm, self.epsilon, False)
        return self.out_proj(self.ops.swiglu(torch.cat([gate, normed.flatten(1)], 1))[:, None])

    def _convolved(self, inputs: Tensor, order: Recurrence) -> list[Tensor]:
        """Return the queries, the keys and the values in reading order, as [tokens, heads, size]."""
        windows = self.ops.gather_rows(F.pad(inputs, (0, 0, 1, 0)), order.window_rows)
        mixed = self.ops.gather_rows(self.ops.convolve(windows, self.convolution.squeeze(1)), order.own_rows)
        sizes = (self.shape.key_size, self.shape.key_size, self.shape.value_size)
        return [part.unflatten(1, (-1, size)) for part, size in zip(mixed.split(self.channels, 1), sizes, strict=True)]

    def _recur(self, inputs: list[Tensor], order: Recurrence) -> Tensor:
        """Run the delta rule over the openings, and then over the responses that continue a shared prompt."""
        if not order.continuations.lengths:
            return self.ops.delta_rule(*inputs, order.openings, None)[0]
        tokens = [sum(sequences.lengths) for sequences in (order.openings, order.continuations)]
        earlier, later = zip(*(tensor.split(tokens) for tensor in inputs), strict=True)
        opened, states = self.ops.delta_rule(*earlier, order.openings, None)
        starts = self.ops.gather_rows(states, order.prompts)
        with _saving_only_the_source(starts, states, order.prompts):
            continued, _ = self.ops.delta_rule(*later, order.continuations, starts)
        return torch.cat([opened, continued])


def _saving_only_the_source(rows: Tensor, source: Tensor, index: Tensor) -> saved_tensors_hooks:
    """Return a context in which autograd does not save `rows`, which are `source[index]`, but gathers them again.

    Each response has a copy of its prompt's state, which is as large as the activations of about 30 tokens.
    """
    marked, source = id(rows), source.detach()  # the hooks live until the backward pass, and must not hold `rows`
    return saved_tensors_hooks(
        lambda tensor: None if id(tensor) == marked else tensor.detach(),
        lambda saved: source.index_select(0, index) if saved is None else saved,
    )
