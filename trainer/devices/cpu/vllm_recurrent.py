"""Plain-torch implementations of the Gated DeltaNet operators in `vllm._cpu_ops`.

vLLM's own layer still sorts the batch into decoding and prefill, and decides which state each request continues. The
states are [slots, value heads, key size, value size], and are updated in place.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64  # tokens of a prompt whose updates of the state are solved together
NORM_EPSILON = 1e-6


def causal_conv1d_update_cpu_vec(
    inputs: Tensor, earlier: Tensor, weight: Tensor, bias: None, activation: str, slots: Tensor, *unused: Any
) -> Tensor:
    """Convolve one more token of each request. `earlier` is [slots, channels, width - 1], and moves on by it."""
    assert bias is None and activation == "silu"
    window = torch.cat([earlier[slots], inputs[..., None].to(earlier.dtype)], -1)
    earlier[slots] = window[..., 1:]
    return F.silu((window.float() * weight).sum(-1)).to(inputs.dtype)


def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logarithm of each token's decay and its rate of learning, both as [tokens, value heads]."""
    return -A_log.float().exp() * F.softplus(a.float() + dt_bias), b.float().sigmoid()


def fused_sigmoid_gating_delta_rule_update_cpu(
    q: Tensor, k: Tensor, v: Tensor, initial_state_source: Tensor, initial_state_indices: Tensor, **given: Any
) -> Tensor:
    """Advance each request's state by one token, and return the outputs as [requests, 1, value heads, size]."""
    decay, rate = fused_gdn_gating_cpu(*(given[name] for name in ("A_log", "a", "b", "dt_bias")))
    query, key, value = (each[:, :, None] for each in _heads(q, k, v))
    state = initial_state_source[initial_state_indices].float().mul_(decay.exp()[..., None, None])
    state.addcmul_(key.mT, rate[..., None, None] * (value - key @ state))
    initial_state_source[initial_state_indices] = state.to(initial_state_source.dtype)
    return (query @ state).transpose(1, 2).to(v.dtype)


def chunk_gated_delta_rule_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    initial_state_indices: Tensor,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    """Advance each request's state by all its scheduled tokens. Return the outputs, like `value`, and the states."""
    inputs = [each.transpose(0, 1) for each in (*_heads(query, key, value), g[..., None], beta[..., None])]
    outputs = []
    for slot, (start, end) in zip(initial_state_indices.tolist(), pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot].float()
        for chunk in zip(*(each[:, start:end].split(CHUNK, 1) for each in inputs), strict=True):
            output, state = _advance(state, *chunk)
            outputs.append(output)
        initial_state[slot] = state
    return torch.cat(outputs, 1).transpose(0, 1)[None].to(value.dtype), initial_state


def _heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn tensors of [1, tokens, heads, size] into float32, with a scaled query and a unit key for each value head."""

    def unit(heads: Tensor) -> Tensor:
        heads = heads[0].float().repeat_interleave(value.shape[2] // key.shape[2], 1)
        return heads * (heads.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()

    return unit(query) * key.shape[3] ** -0.5, unit(key), value[0].float()


def _advance(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs of consecutive tokens, and the state after them. The inputs are [heads, tokens, size or 1].

    What a token writes depends on what the earlier ones wrote, which makes a triangular system of equations.
    """
    so_far = decay.cumsum(1)
    kept, between = so_far.exp(), (so_far - so_far.mT).tril().exp().tril()
    errors = rate * (value - kept * key @ state)
    written = torch.linalg.solve_triangular(rate * between * (key @ key.mT), errors, upper=False, unitriangular=True)
    output = kept * query @ state + between * (query @ key.mT) @ written
    return output, kept[:, -1:] * state + (between[:, -1:] * key.mT) @ written


def _core(mixed_qkv: Tensor, b: Tensor, a: Tensor, output: Tensor, layer_name: Any) -> None:
    """Call vLLM's code for a batch in any precision. Its own operator insists on bfloat16, as its kernels do."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    context = get_forward_context()
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    if context.attn_metadata is not None:  # there is none while vLLM measures its memory
        gdn_attention._cpu_gdn_attention_nonspec(layer, context.attn_metadata[layer.prefix], mixed_qkv, b, a, output)


def install() -> None:
    from vllm import _cpu_ops
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention

    vars(torch.cpu)["_is_avx512_bf16_supported"] = lambda: False  # vLLM would pack the convolution for a compiled one
    causal_conv1d.causal_conv1d_update_cpu_vec = causal_conv1d_update_cpu_vec
    for kernel in (fused_gdn_gating_cpu, fused_sigmoid_gating_delta_rule_update_cpu, chunk_gated_delta_rule_cpu):
        assert hasattr(_cpu_ops, kernel.__name__), kernel.__name__
        setattr(_cpu_ops, kernel.__name__, kernel)
    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    vars(torch.ops.vllm)["cpu_gdn_attention_core"] = _core
