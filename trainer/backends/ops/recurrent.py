"""The convolution and the gated delta rule of a Gated DeltaNet layer."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainer.batch.recurrence import Sequences


def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return SiLU of the causal convolution of each channel of [tokens, channels]. `weight` is [channels, width].

    Like a fused kernel, it computes in float32 and saves only its inputs.
    """

    def run(inputs: Tensor, weight: Tensor) -> Tensor:
        channels, width = weight.shape
        output = F.conv1d(inputs.T[None].float(), weight[:, None].float(), padding=width - 1, groups=channels)
        return F.silu(output[0, :, : len(inputs)]).T.to(inputs.dtype, memory_format=torch.contiguous_format)

    return checkpoint(run, inputs, weight, use_reentrant=False, preserve_rng_state=False)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, sequences: Sequences, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each token's output, in the shape of `value`, and the state at the end of each sequence.

    `query`, `key` and `value` are [tokens, heads, size], and the first two are scaled to unit length here. `decay`, a
    logarithm in float32, and `rate` are [tokens, value heads]. States are [sequences, value heads, key size, value
    size] in float32. Each sequence starts from its entry of `states`, or from zero.
    """
    # It is plain torch because flash-linear-attention is hidden from transformers.
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as plain

    def run(state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return plain(*inputs, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)

    inputs = (tensor[None].split(list(sequences.lengths), 1) for tensor in (query, key, value, decay, rate))
    starts = [None] * len(sequences.lengths) if states is None else states.split(1)
    # The float32 intermediates are ten times as large as the inputs, so the backward pass computes them again.
    results = [
        checkpoint(run, *each, use_reentrant=False, preserve_rng_state=False)
        for each in zip(starts, *inputs, strict=True)
    ]
    return torch.cat([output[0] for output, _ in results]), torch.cat([state for _, state in results])
