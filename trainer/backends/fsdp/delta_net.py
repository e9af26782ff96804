"""The forward pass of Qwen3.5's Gated DeltaNet, with the convolution and the delta rule of the Megatron back end.

transformers' own would choose kernels by the packages that it finds, which no check and no setting of ours covers.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends.ops.interface import Ops
from trainer.batch.recurrence import Sequences

CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def install(model: Any) -> None:
    """Make the model's Gated DeltaNets use this forward pass."""
    for module in model.modules():
        if type(module).__name__ in CLASSES and module.activation == "silu":
            module.forward = functools.partial(_forward, module)


def _forward(mixer: Any, hidden_states: Tensor, **unused: Any) -> Tensor:
    """Return the output for one sample. It and `hidden_states` are [1, tokens, hidden size]."""
    ops: Ops = mixer.slurm_rl_ops
    hidden, tokens = hidden_states.squeeze(0), hidden_states.shape[1]
    mixed = ops.convolve(mixer.in_proj_qkv(hidden), mixer.conv1d.weight.squeeze(1))
    parts = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], 1)
    query, key = (part.unflatten(1, (-1, mixer.head_k_dim)) for part in parts[:2])
    value = parts[2].unflatten(1, (-1, mixer.head_v_dim))
    decay = -mixer.A_log.float().exp() * F.softplus(mixer.in_proj_a(hidden).float() + mixer.dt_bias)
    sample = Sequences((tokens,), torch.arange(0, tokens + 1, tokens, dtype=torch.int32, device=hidden.device))
    output, _ = ops.delta_rule(query, key, value, decay, mixer.in_proj_b(hidden).sigmoid(), sample, None)
    gated = mixer.norm(output, mixer.in_proj_z(hidden).view_as(output))
    return mixer.out_proj(gated.flatten(1)[None])
