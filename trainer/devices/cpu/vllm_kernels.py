"""Plain-torch implementations of the model runner's operators in `vllm._cpu_ops`.

Each must match the Triton kernel of the same purpose in `vllm.v1.worker.gpu`. `requests` maps a row of the running
batch to its slot in the runner's state, and `starts` holds the offset of each row's tokens. Speculative decoding is
never on, so each request samples at most one token per step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.core import seeds

KERNELS: dict[str, Callable[..., Any]] = {}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Register a function in `KERNELS` under its name."""
    KERNELS[function.__name__] = function
    return function


def _tokens(requests: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each scheduled token, its request's slot and its index among that request's scheduled tokens."""
    starts = starts[: len(requests) + 1].long()
    rows = torch.repeat_interleave(starts.diff())
    return requests.long()[rows], torch.arange(len(rows)) - starts[rows]


@kernel
def gather_block_table_cpu(table: Tensor, output: Tensor, requests: Tensor, blocks: Tensor, padded: int) -> None:
    output[: len(requests)] = table[requests] * (torch.arange(table.shape[1]) < blocks[requests, None])


@kernel
def compute_slot_mapping_cpu(
    table: Tensor, slots: Tensor, requests: Tensor, starts: Tensor, positions: Tensor, size: int, on: bool, pad: int
) -> None:
    slots.fill_(pad)
    if on:
        owners, _ = _tokens(requests, starts)
        positions = positions[: len(owners)]
        slots[: len(owners)] = table[owners, positions // size].long() * size + positions % size


@kernel
def prepare_prefill_inputs_cpu(
    inputs: Tensor, upcoming: Tensor, requests: Tensor, starts: Tensor, tokens: Tensor, prefill: Tensor, done: Tensor
) -> None:
    # `upcoming` is only for a draft model, so it is not filled.
    owners, offsets = _tokens(requests, starts)
    prefilling = done[owners] < prefill[owners]
    owners, offsets = owners[prefilling], offsets[prefilling]
    inputs[: len(prefilling)][prefilling] = tokens[owners, done[owners] + offsets].to(inputs.dtype)


@kernel
def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    owners, offsets = _tokens(requests, starts)
    positions[: len(owners)] = done[owners] + offsets
    lengths.zero_()[: len(requests)] = done[requests] + starts[: len(requests) + 1].diff()


@kernel
def prepare_mrope_positions_cpu(
    positions: Tensor, prompts: Tensor, shifts: Tensor, requests: Tensor, starts: Tensor, prefill: Tensor, done: Tensor
) -> None:
    """Write the M-RoPE positions.

    `prompts` has a row for each request and axis. After a request's prompt, all its axes advance together.
    """
    owners, offsets = _tokens(requests, starts)
    indices = done[owners].long() + offsets
    listed = prompts.unflatten(0, (-1, len(positions)))[owners, :, indices].T
    positions[:, : len(owners)] = listed.where(done[owners] < prefill[owners], indices + shifts[owners])


@kernel
def combine_sampled_and_draft_tokens_cpu(
    inputs: Tensor, requests: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prefill: Tensor, *drafts: Any
) -> Tensor:
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill[requests]
    inputs[ends[decoding]] = last.view(-1)[requests[decoding]].to(inputs.dtype)
    return ends


@kernel
def post_update_cpu(
    requests: Tensor,
    done: Tensor,
    last: Tensor,
    counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    live = requests >= 0
    grew = live & (num_sampled[: len(requests)] > 0)
    slots, new = requests[grew].long(), sampled[: len(requests), 0][grew]
    last.view(-1)[slots] = new.to(last.dtype)
    tokens[slots, lengths[slots]] = new.to(tokens.dtype)
    lengths[slots] += 1
    if counts is not None:
        counts[slots, new] += 1
    if starts is not None:
        done[requests[live]] += starts[: len(requests) + 1].diff()[live]


@kernel
def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    request_seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *unused: bool,
) -> Tensor:
    """Sample by inverting the cumulative distribution at a number that depends only on the seed and the position."""
    temperature = temperatures[requests]
    scaled = logits.float() / temperature.where(temperature > 0, 1)[:, None] if apply_temperature else logits.float()
    cumulative = scaled.softmax(-1).cumsum(-1, dtype=torch.float64)
    draws = zip(request_seeds[requests].tolist(), positions.tolist(), strict=True)
    uniform = torch.tensor([[seeds.derive(seed, position) / 2**63] for seed, position in draws], dtype=torch.float64)
    sampled = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)[:, 0]
    return sampled.clamp(max=logits.shape[1] - 1).where(temperature > 0, logits.argmax(-1))
