"""The gated delta rule on flash-linear-attention's Triton kernels, each with one fixed configuration.

The library would time many configurations and take the fastest. They sum in different orders, so results would then
differ between ranks and between attempts.
"""

import importlib
import os
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
import triton
from torch import Tensor

from trainer import devices
from trainer.batch.recurrence import Sequences

VERSION = "0.6.2"
CHUNK = 64  # the tokens that the kernels take at a time


def _tiles(warps: int, stages: int = 3, **sizes: int) -> triton.Config:
    return triton.Config(sizes, num_warps=warps, num_stages=stages)


_RULE = "chunk_gated_delta_rule"
# By module and kernel. Each is among the library's candidates on both Hopper and Blackwell. The loops over the state
# get two warps: with more, Triton before 3.8 compiles a race into the forward one on Blackwell.
CONFIGURATIONS = {
    "modules.norm.l2norm": {"l2norm_fwd_kernel": _tiles(4, BT=16), "l2norm_bwd_kernel": _tiles(4, BT=16)},
    "ops.utils.cumsum": {"chunk_local_cumsum_scalar_kernel": _tiles(1)},
    "ops.gated_delta_rule.chunk_fwd_intra": {
        f"{_RULE}_fwd_kernel_intra_sub_chunk": _tiles(1, 2, BK=64),
        f"{_RULE}_fwd_kernel_inter_solve": _tiles(2, 2, BK=64, BV=64),
    },
    "ops.common.chunk_delta_h": {
        f"{_RULE}_fwd_kernel_h_blockdim64": _tiles(2, 2, BV=32),
        f"{_RULE}_bwd_kernel_dhu_blockdim64": _tiles(2, 2, BV=32),
    },
    "ops.common.chunk_o": {"chunk_fwd_kernel_o": _tiles(4, BK=64, BV=64), "chunk_bwd_kernel_dv_local": _tiles(4, 2)},
    "ops.gated_delta_rule.chunk_fwd_wy": {f"{_RULE}_fwd_kernel_wy": _tiles(4, 2)},
    "ops.gated_delta_rule.chunk_bwd_wy": {f"{_RULE}_bwd_kernel_wy_dqkg": _tiles(4, 1, BK=64, BV=128)},
}


def _library() -> ModuleType:
    """Import the delta rule, with no back end but Triton. The others need a compiler or a further package."""
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    with devices.revealed("fla"):
        if (found := importlib.import_module("fla").__version__) != VERSION:
            raise ImportError(f"fla-core {found} is installed, and the trainer needs {VERSION}")
        return importlib.import_module("fla.ops.gated_delta_rule")


def _fix_configurations() -> None:
    """Leave each kernel a single candidate, with which Triton neither measures nor reads a cached choice."""
    for module, kernels in CONFIGURATIONS.items():
        for name, configuration in kernels.items():
            tuner = getattr(importlib.import_module(f"fla.{module}"), name)
            while not isinstance(tuner, triton.runtime.Autotuner):
                tuner = tuner.fn
            tuner.configs = [configuration]


_chunked = _library().chunk_gated_delta_rule
_fix_configurations()


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, sequences: Sequences, states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return what `ops.recurrent.delta_rule` does."""
    # A view of these two may begin at an odd address, for which Triton would compile the kernels again.
    inputs = (query, key, value, decay.clone(), rate.clone())
    output, last_states = _chunked(
        *(tensor[None] for tensor in inputs),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=sequences.offsets,
        chunk_indices=_chunks(sequences.lengths).to(value.device, non_blocking=True),
        chunk_size=CHUNK,
    )
    return output.squeeze(0), last_states


def _chunks(lengths: Sequence[int]) -> Tensor:
    """Return each chunk's sequence and its number in it. The library would wait for the device to work these out."""
    pairs = [(sequence, chunk) for sequence, length in enumerate(lengths) for chunk in range(-(-length // CHUNK))]
    return torch.from_numpy(np.array(pairs, np.int32))
