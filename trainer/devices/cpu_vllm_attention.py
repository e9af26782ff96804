"""Plain-torch bodies for the attention in `vllm._cpu_ops`, which reads and writes a paged cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.devices.cpu_attention import FLASH

MOST_GATHERED = 1 << 19  # numbers at a time, which then stay in the processor's cache


def cpu_attn_get_scheduler_metadata(**unused: Any) -> dict[int, Any]:
    """One for each step, in which its layers keep their plan by window."""
    return {}


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, isa: str, **scales: Any
) -> None:
    """The caches are [blocks, heads, block size, head size]."""
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, places = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[blocks, :, places] = key[rows]
    values[blocks, :, places] = value[rows]


def cpu_attention_with_kv_cache(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    sliding_window: int,
    block_table: Tensor,
    s_aux: Tensor | None,
    scheduler_metadata: dict[int, Any],
    **unused: Any,
) -> None:
    assert unused["causal"] and not unused["softcap"] and unused["alibi_slopes"] is None
    if sliding_window not in scheduler_metadata:
        plan = _plan(query_start_loc, seq_lens, block_table, sliding_window, key_cache.shape)
        scheduler_metadata[sliding_window] = list(plan)
    _, heads, block_size, size = key_cache.shape
    for rows, pages, mask in scheduler_metadata[sliding_window]:
        keys, values = (
            cache.view(-1, block_size, size).index_select(0, pages).view(len(mask), heads, -1, size).float()
            for cache in (key_cache, value_cache)
        )
        queries = query.index_select(0, rows).unflatten(0, (len(mask), -1)).transpose(1, 2).float()
        if folded := queries.shape[2] == 1:  # the heads that share a key are then rows of one product
            queries = queries.reshape(len(mask), heads, -1, size)
        result, total = FLASH(queries, keys, values, attn_mask=mask, scale=scale)
        if s_aux is not None:  # an attention sink takes probability and gives no value
            sinks = s_aux.float().view(heads, -1) if folded else s_aux.float()[:, None]
            result = result * torch.sigmoid(total - sinks)[..., None]
        result = result if folded else result.transpose(1, 2)
        output.index_copy_(0, rows, result.reshape(len(rows), -1, size).to(output.dtype))


def _plan(
    starts: Tensor, lengths: Tensor, table: Tensor, window: int, shape: torch.Size
) -> Iterator[tuple[Tensor, ...]]:
    """Requests with equally many queries (all that are decoding, for one) go through one call."""
    counts, (_, heads, block_size, size) = starts.diff(), shape
    for count in counts[counts > 0].unique().tolist():
        members = (counts == count).nonzero()[:, 0]
        blocks = -(-int(lengths[members].max()) // block_size)
        for part in members.split(max(1, MOST_GATHERED // (blocks * block_size * max(count, heads * size)))):
            pages = table[part, None, :blocks] * heads + torch.arange(heads)[:, None]
            behind = (lengths[part, None] - count + torch.arange(count))[..., None] - torch.arange(blocks * block_size)
            hidden = (behind < 0) | (behind >= window) if window > 0 else behind < 0
            rows = starts[part, None] + torch.arange(count)
            yield rows.flatten(), pages.flatten(), torch.where(hidden, -torch.inf, 0.0)[:, None]


def mla_decode_kvcache_cpu(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """All heads share one key a token, and its first part is the value. The cache is [blocks, block size, key]."""
    longest = int(lengths.max())
    for part in torch.arange(len(query)).split(max(1, (1 << 24) // (longest * cache.shape[2]))):
        keys = cache[block_table[part, : -(-longest // cache.shape[1])]].flatten(1, 2)[:, :longest].float()
        scores = query[part].float() @ keys.mT * scale
        scores.masked_fill_(torch.arange(longest) >= lengths[part, None, None], -torch.inf)
        output[part] = (scores.softmax(-1) @ keys[..., : output.shape[2]]).to(output.dtype)


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        cpu_attn_get_scheduler_metadata,
        cpu_attn_reshape_and_cache,
        cpu_attention_with_kv_cache,
        mla_decode_kvcache_cpu,
    )
}
