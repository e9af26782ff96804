"""A transformers model without weights, and which of the checkpoint's tensors make up each of its own."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from trainer.errors import UserError
from trainer.models import Architecture, hub
from trainer.models.weights import Group, Link, Weight

Parts = list[tuple[str, tuple[int, ...]]]  # names and shapes, in the order in which they lie


def build(folder: Path, setting: str, dtype: torch.dtype) -> Any:
    """The text model, with parameters on the meta device. Buffers are real: most are computed, and never stored."""

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.data.to("meta"), parameter.requires_grad)

    hook = nn.modules.module.register_module_parameter_registration_hook(on_meta)  # type: ignore[arg-type]
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
        vars(config).pop("quantization_config", None)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    except (OSError, ValueError) as error:
        raise UserError(f"{setting}: transformers cannot build it ({error!s:.200}); upgrade transformers") from None
    finally:
        hook.remove()


class _Uncopied(TorchDispatchMode):
    """What would be a copy stays a view, and so still shows where it lies."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            torch.ops.aten.alias(args[0])
            if operator is torch.ops.aten.clone.default
            else operator(*args, **kwargs or {})
        )


def parts(model: Any, setting: str) -> dict[str, Parts]:
    """By parameter or stored buffer. transformers renames some tensors as it loads them, and stacks experts."""
    names = dict(model.named_parameters()).keys() | (dict(model.named_buffers()).keys() & model.state_dict().keys())
    own = {name: torch.empty(t.shape, device="meta") for name, t in model.state_dict().items() if name in names}
    owners = {tensor.untyped_storage()._cdata: name for name, tensor in own.items()}
    with _Uncopied():
        stored: dict[str, Tensor] = revert_weight_conversion(model, own)
    found: dict[str, Parts] = defaultdict(list)
    for name, view in sorted(stored.items(), key=lambda item: item[1].storage_offset()):
        if view.untyped_storage()._cdata not in owners or not view.is_contiguous():
            raise UserError(f"{setting}: transformers rearranges its {name} as it loads, which cannot be done by shard")
        found[owners[view.untyped_storage()._cdata]].append((name, tuple(view.shape)))
    return {name: found[name] for name in own}


def linked(model: Any, architecture: Architecture, setting: str) -> dict[str, list[Weight]]:
    """The same in the architecture's terms."""
    weights, prefix = {weight.name: weight for weight in architecture.weights}, f"{model.base_model_prefix}."
    found = {
        name: [weights.get(part) or weights.get(part.removeprefix(prefix)) for part, _ in its]
        for name, its in parts(model, setting).items()
    }
    return {name: [weight for weight in its if weight] for name, its in found.items() if any(its)}


def completed(architecture: Architecture, folder: Path, setting: str) -> Architecture:
    """Gives an architecture that has no family its tensors. Those that transformers would not load are carried."""
    model, stored = build(folder, setting, torch.bfloat16), set()
    for file in hub.weight_files(folder, setting.partition("=")[2]):
        with safe_open(file, "pt") as opened:
            stored |= set(opened.keys())
    links = tuple(_links(model, stored, setting))
    used = {weight.name for link in links for weight in link.parts}
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    carried = tuple(sorted(name for name in stored - used if name.removesuffix("_scale_inv") not in used))
    return replace(architecture, links=links, tied=tied, carried=carried)


def _links(model: Any, stored: set[str], setting: str) -> Iterator[Link]:
    buffers, prefix = dict(model.named_buffers()), f"{model.base_model_prefix}."
    tables = [each.weight for each in (model.get_input_embeddings(), model.get_output_embeddings())]
    for name, its in parts(model, setting).items():
        module = model.get_submodule(name.rpartition(".")[0])
        table = any(getattr(module, name.rpartition(".")[2]) is each for each in tables)
        float32 = name in buffers and buffers[name].dtype == torch.float32
        # Early checkpoints hold the base model alone, without its prefix.
        its = [
            (part.removeprefix(prefix) if part.removeprefix(prefix) in stored else part, shape) for part, shape in its
        ]
        weights = tuple(Weight(part, shape, 0, vocabulary=table, float32=float32) for part, shape in its)
        group: Group = "attention" if "att" in name else "mlp"
        adaptable = type(module) is nn.Linear and name.endswith(".weight") and not table and weights[0].name == name
        if name not in buffers or weights[0].name in stored:
            yield Link(name, weights, group if adaptable else None)
