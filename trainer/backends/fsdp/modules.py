"""What this back end adds to a transformers model: packed attention, sharded and LoRA linear layers, and the head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from trainer.backends.fsdp import delta_net, experts, tensor_parallel
from trainer.backends.fsdp.images import ImageInputs
from trainer.backends.fsdp.shards import AXES
from trainer.backends.ops.head import HeadFn, full_logits
from trainer.backends.ops.interface import PLAIN, Ops
from trainer.batch.packed import PackedBatch

PACKED = "slurm_rl_packed"


class Linear:
    """The forward pass of an `nn.Linear` that is sharded over tensor-parallel ranks, has a LoRA adapter, or both."""

    def __init__(self, module: nn.Linear, style: str, group: Any) -> None:
        self.module, self.style, self.axis, self.group = module, style, AXES.get(style), group
        self.factors: tuple[Tensor, Tensor] | None = None  # down and up: replicated on every rank, in float32
        self.scale, self.enabled = 1.0, True

    def __call__(self, hidden: Tensor) -> Tensor:
        module, axis, group = self.module, self.axis, self.group
        if axis == 0:
            hidden = tensor_parallel.copy(hidden, group)
        elif self.style == "rowwise_split_input":
            hidden = tensor_parallel.scatter(hidden, group)
        output = F.linear(hidden, module.weight, None if axis == 1 else module.bias)
        if self.factors and self.enabled:
            down, up = (factor.to(hidden.dtype) for factor in self.factors)
            down = down.chunk(group.size(), 1)[group.rank()] if axis == 1 else down
            up = up.chunk(group.size())[group.rank()] if axis == 0 else up
            output = output + F.linear(F.linear(hidden, down) * self.scale, up)
        if axis == 1:
            output = tensor_parallel.reduce(output, group)
            return output if module.bias is None else output + module.bias
        if self.style == "colwise_gather_output":
            return tensor_parallel.gather(output, group)
        return output


def packs(model: Any, head_size: int) -> bool:
    """Return whether samples can be packed: that is, whether only flash attention moves information between tokens."""
    config = model.config
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    recurrent = any(isinstance(module, nn.Conv1d) for module in model.modules())  # recurrent layers all have one
    plain = kinds <= {"full_attention", "sliding_attention"} and not getattr(config, "attn_logit_softcapping", None)
    sizes = {head_size, *(getattr(module, "head_dim", head_size) for module in model.modules())}
    fits = model._supports_flash_attn and all(size % 8 == 0 and size <= 256 for size in sizes)
    return plain and model._supports_attention_backend and not recurrent and fits


class Model(nn.Module):
    """FSDP's root module. It maps a batch to one output row per target."""

    current: PackedBatch  # not every model passes its arguments down to attention

    def __init__(self, model: Any, packed: bool, ops: Ops = PLAIN) -> None:
        super().__init__()
        self.model = model
        for module in model.modules():  # transformers gives the functions for attention and experts only their module
            module.slurm_rl_ops = ops
        experts.install(model)
        delta_net.install(model)
        AttentionInterface.register(PACKED, _attention)
        capped = getattr(model.config, "attn_logit_softcapping", None)  # only the eager attention applies it
        model.set_attn_implementation(PACKED if packed else "sdpa" if model._supports_sdpa and not capped else "eager")
        self.images: ImageInputs | None = None
        self.plain_head: bool | None = None  # whether the logits are one matrix product, which can be done in chunks

    def forward(self, batch: PackedBatch, readout: HeadFn) -> Tensor:
        """Return `readout` of the targets. The first call only finds out `plain_head`, and returns logits."""
        Model.current, head, seen = batch, self.model.get_output_embeddings(), []

        def only_targets(hidden: Tensor) -> Tensor:
            hidden = self.model.slurm_rl_ops.gather_rows(hidden[0], batch.target_rows)
            seen.append((hidden if self.plain_head else full_logits(hidden, head.weight, head.bias))[None])
            return seen[0].clone() if self.plain_head is None else seen[0]

        head.forward = only_targets
        text = {"input_ids": batch.tokens[None], "position_ids": batch.positions[None]}
        output = self.model(**self.images(batch) if self.images else text, use_cache=False).logits
        if self.plain_head is None:
            self.plain_head = head.bias is None and torch.equal(output, seen[0].to(output.dtype))
            return output
        if self.plain_head:
            return readout(output[0].type_as(head.weight), head.weight, batch.asked, None, batch.kept)
        return readout(output[0], None, batch.asked, None, batch.kept)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float | None = None, **more: Any
) -> tuple[Tensor, None]:
    """Run packed attention for transformers. The inputs are [1, heads, tokens, size], the output [1, tokens, ...]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = scaling or query.shape[-1] ** -0.5
    window = more["sliding_window"] if "sliding_window" in more else _masked_window(module)
    return module.slurm_rl_ops.attend(query, key, value, Model.current, scale, window, more.get("s_aux"))[None], None


def _masked_window(attention: Any) -> int | None:
    """Return the sliding window of a model that puts it only into the mask, which packed batches do not have."""
    config = getattr(attention, "config", None)
    if config is None or not hasattr(type(config), "sliding_window"):  # a stray field of config.json has no effect
        return None
    kinds = getattr(config, "layer_types", None)
    return config.sliding_window if not kinds or kinds[attention.layer_idx] == "sliding_attention" else None
