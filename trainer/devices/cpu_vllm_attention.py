"""Plain-torch bodies for the attention in `vllm._cpu_ops`, which reads and writes a paged cache."""

from typing import Any

import torch
from torch import Tensor


def cpu_attn_get_scheduler_metadata(**unused: Any) -> None:
    return None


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
    **unused: Any,
) -> None:
    """Requests with equally many queries (all that are decoding, for one) go through one batched product."""
    assert unused["causal"] and not unused["softcap"] and unused["alibi_slopes"] is None
    counts = query_start_loc.diff()
    heads, block_size = key_cache.shape[1:3]
    for count in counts[counts > 0].unique().tolist():
        members = (counts == count).nonzero()[:, 0]
        longest = int(seq_lens[members].max())
        for part in members.split(
            max(1, (1 << 24) // (longest * max(count * query.shape[1], key_cache[0, :, 0].numel())))
        ):
            rows = query_start_loc[part, None] + torch.arange(count)
            blocks = block_table[part, : -(-longest // block_size)]
            keys, values = (
                cache[blocks].transpose(1, 2).flatten(2, 3)[:, :, :longest] for cache in (key_cache, value_cache)
            )
            behind = (seq_lens[part, None] - count + torch.arange(count))[:, :, None] - torch.arange(longest)
            hidden = (behind < 0) | (behind >= sliding_window) if sliding_window > 0 else behind < 0
            scores = torch.einsum("bqgrd,bgkd->bgrqk", query[rows].unflatten(2, (heads, -1)).float(), keys.float())
            scores = (scores * scale).masked_fill_(hidden[:, None, None], -torch.inf)
            if s_aux is not None:  # an attention sink takes probability and gives no value
                sinks = s_aux.float().view(1, heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
                scores = torch.cat([scores, sinks], -1)
            weights = scores.softmax(-1)[..., :longest]
            output[rows] = torch.einsum("bgrqk,bgkd->bqgrd", weights, values.float()).flatten(2, 3).to(output.dtype)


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
