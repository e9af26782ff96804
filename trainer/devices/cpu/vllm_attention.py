"""Plain-torch implementations of the paged attention operators in `vllm._cpu_ops`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.devices.cpu.attention import FLASH

MAX_GATHERED = 1 << 19  # elements gathered at a time, so that they stay in the processor's cache

# Takes the queries, the key and value caches and a scale. Returns the output and each softmax's log-sum-exp.
Attend = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]


def cpu_attn_get_scheduler_metadata(**unused: Any) -> dict[int, Any]:
    """Return an empty dict for this step, in which the layers cache their plan by sliding window."""
    return {}


def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, isa: str, **scales: Any
) -> None:
    """Write new keys and values into the caches, which are [blocks, heads, block size, head size]."""
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[blocks, :, offsets] = key[rows]
    values[blocks, :, offsets] = value[rows]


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
    """Write to `output` the causal attention of `query` over the paged caches."""
    assert unused["causal"] and not unused["softcap"] and unused["alibi_slopes"] is None
    if sliding_window not in scheduler_metadata:
        plan = _plan(query_start_loc, seq_lens, block_table, sliding_window, key_cache, query.shape[1])
        scheduler_metadata[sliding_window] = list(plan)
    for rows, attend in scheduler_metadata[sliding_window]:
        result, total = attend(query.index_select(0, rows).float(), key_cache, value_cache, scale)
        if s_aux is not None:  # an attention sink takes probability mass but adds no value
            result = result * torch.sigmoid(total - s_aux.float())[..., None]
        output.index_copy_(0, rows, result.to(output.dtype))


def _plan(
    starts: Tensor, lengths: Tensor, table: Tensor, window: int, cache: Tensor, query_heads: int
) -> Iterator[tuple[Tensor, Attend]]:
    """Yield query rows with the function that attends for them.

    Requests with the same number of queries, such as all that are decoding, share one call.
    """
    counts, (_, heads, block_size, size) = starts.diff(), cache.shape
    for count in counts[counts > 0].unique().tolist():
        members = (counts == count).nonzero()[:, 0]
        blocks = -(-int(lengths[members].max()) // block_size)
        in_place = count == 1 and cache.dtype == torch.float32
        width = query_heads if in_place else max(count, heads * size)
        for part in members.split(max(1, MAX_GATHERED // (blocks * block_size * width))):
            pages = table[part, None, :blocks] * heads + torch.arange(heads)[:, None]
            behind = (lengths[part, None] - count + torch.arange(count))[..., None] - torch.arange(blocks * block_size)
            hidden = (behind < 0) | (behind >= window) if window > 0 else behind < 0
            rows, mask = (starts[part, None] + torch.arange(count)).flatten(), torch.where(hidden, -torch.inf, 0.0)
            if in_place:
                slots = (pages[..., None] * _page_rows(cache) + torch.arange(block_size)).flatten(2)
                slots = slots.repeat_interleave(query_heads // heads, 1).flatten(0, 1)
                ends, added = torch.arange(len(slots) + 1) * slots.shape[1], mask.expand(-1, query_heads, -1)
                shape = len(slots), len(_rows(cache))
                seen = torch.sparse_csr_tensor(ends, slots.flatten(), added.flatten(), shape, check_invariants=False)
                yield rows, functools.partial(_in_place, seen)
            else:
                yield rows, functools.partial(_gathered, pages.flatten(), mask[:, None])


def _gathered(pages: Tensor, mask: Tensor, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Any:
    _, heads, block_size, size = keys.shape
    keys, values = (
        cache.view(-1, block_size, size).index_select(0, pages).view(len(mask), heads, -1, size).float()
        for cache in (keys, values)
    )
    results = FLASH(query.unflatten(0, (len(mask), -1)).transpose(1, 2), keys, values, attn_mask=mask, scale=scale)
    return tuple(each.transpose(1, 2).flatten(0, 1) for each in results)


def _page_rows(cache: Tensor) -> int:
    return cache.flatten(0, 1).stride(0) // cache.shape[3]


def _rows(cache: Tensor) -> Tensor:
    """View the cache as one row per head and token. The other cache's pages lie between its pages."""
    blocks, heads, block_size, size = cache.shape
    return cache.as_strided(((blocks * heads - 1) * _page_rows(cache) + block_size, size), (size, 1))


def _in_place(seen: Tensor, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Any:
    """Attend with one query per request, without copying keys. `seen` is the sparse mask over the cache's rows."""
    scores = torch.sparse.sampled_addmm(seen, query.flatten(0, 1), _rows(keys).T, alpha=scale).values()
    scores = scores.view(len(seen), -1)
    shares = scores.softmax(-1)
    result = F.embedding_bag(seen.col_indices().view_as(shares), _rows(values), mode="sum", per_sample_weights=shares)
    return result.view_as(query), (scores.amax(-1) - shares.amax(-1).log()).view(query.shape[:2])


def mla_decode_kvcache_cpu(
    output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """Decode with latent attention: all heads share one key per token, whose first part is the value.

    The cache is [blocks, block size, key size].
    """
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
