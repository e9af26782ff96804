"""Builds a transformers model without weights, and finds which checkpoint tensors make up each of its parameters."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from trainer import devices
from trainer.core.errors import UserError
from trainer.models import Architecture, hub, remote_code
from trainer.models.architecture import NESTED, PREFIX
from trainer.models.weights import Group, ParamMapping, Weight

Parts = list[tuple[str, tuple[int, ...]]]  # names and shapes, in the order in which the parameter holds them


def build(folder: Path, setting: str, dtype: torch.dtype, tied: bool | None = None, text_type: str = "") -> Any:
    """Return the text model, with its parameters on the meta device.

    Its buffers are real, because most of them are computed and never stored. `tied` overrides config.json, and
    `text_type` is the `model_type` to build in place of one for which transformers has no causal class.
    """

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.data.to("meta"), parameter.requires_grad)

    devices.hide_packages()  # an export has chosen no device
    hook = nn.modules.module.register_module_parameter_registration_hook(on_meta)  # type: ignore[arg-type]
    try:
        with remote_code.replaced(folder, tokenizer=False) as readable:
            outer = AutoConfig.from_pretrained(readable, trust_remote_code=False)
        config = outer.get_text_config()
        if text_type not in ("", config.model_type):
            config = _as_type(config, text_type)
        vars(config).pop("quantization_config", None)
        if tied is not None:
            config.tie_word_embeddings = tied
        elif config is not outer:  # either of the two may hold only a default value
            config.tie_word_embeddings = all(getattr(c, "tie_word_embeddings", True) for c in (outer, config))
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    except (OSError, ValueError) as error:
        raise UserError(
            f"{setting}: transformers cannot build it as a causal text model ({error!s:.200}); use another model"
        ) from None
    finally:
        hook.remove()
    for name, tensor in model.state_dict(keep_vars=True).items():  # as `from_pretrained` would
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(dtype)):
            tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
    return model


def _as_type(config: Any, text_type: str) -> Any:
    """Return a multimodal model's text config as that of the text model on which it is based."""
    rope = {key: value for key, value in config.rope_parameters.items() if not key.startswith("mrope_")}
    fields = {key: value for key, value in config.to_dict().items() if key != "model_type"}
    # Qwen3-VL's router has no such field, because it always normalises.
    return AutoConfig.for_model(text_type, **fields | {"rope_parameters": rope, "norm_topk_prob": True})


class _Uncopied(TorchDispatchMode):
    """Turns each clone into a view, so that the result still shows its position in the original tensor."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            torch.ops.aten.alias(args[0])
            if operator is torch.ops.aten.clone.default
            else operator(*args, **kwargs or {})
        )


def parts(model: Any, setting: str) -> dict[str, Parts]:
    """Return the checkpoint tensors in each parameter or stored buffer, by its name.

    The two differ because transformers renames some tensors as it loads them, and stacks experts.
    """
    names = dict(model.named_parameters()).keys() | (dict(model.named_buffers()).keys() & model.state_dict().keys())
    own = {name: torch.empty(t.shape, device="meta") for name, t in model.state_dict().items() if name in names}
    owners = {tensor.untyped_storage()._cdata: name for name, tensor in own.items()}

    def rearranged(what: str) -> UserError:
        return UserError(
            f"{setting}: transformers rearranges its {what} while loading, so it cannot be loaded in shards; "
            "use another model"
        )

    try:
        with _Uncopied():
            stored: dict[str, Tensor] = revert_weight_conversion(model, own)
    except RuntimeError as error:  # a conversion needed the copy that it did not get
        raise rearranged("tensors") from error
    found: dict[str, Parts] = defaultdict(list)
    for name, view in sorted(stored.items(), key=lambda item: item[1].storage_offset()):
        if view.untyped_storage()._cdata not in owners or not view.is_contiguous():
            raise rearranged(name)
        found[owners[view.untyped_storage()._cdata]].append((name, tuple(view.shape)))
    return {name: found[name] for name in own}


def linked(model: Any, architecture: Architecture, setting: str) -> dict[str, list[Weight]]:
    """Return the same as `parts`, but with the architecture's `Weight` for each checkpoint tensor."""
    weights, prefix = {weight.name: weight for weight in architecture.weights}, f"{model.base_model_prefix}."
    found = {
        name: [weights.get(part) or weights.get(part.removeprefix(prefix)) for part, _ in its]
        for name, its in parts(model, setting).items()
    }
    return {name: [weight for weight in its if weight] for name, its in found.items() if any(its)}


def completed(architecture: Architecture, folder: Path, setting: str, tied: bool | None = None) -> Architecture:
    """Return an architecture without a family, with its tensors filled in from transformers.

    Stored tensors that transformers would not load are carried: they are exported unchanged. `tied` overrides
    config.json.
    """
    stored: dict[str, str] = {}  # the precision of each
    for file in hub.weight_files(folder, setting.partition("=")[2]):
        with safe_open(file, "pt") as opened:
            stored |= {name: opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118 - no mapping
    if wrapped := bool(architecture.prefix):
        prefix = next((each for each in (PREFIX, NESTED) if any(name.startswith(each) for name in stored)), "")
        architecture = replace(architecture, prefix=prefix)
    if wrapped and architecture.published(architecture.head) not in stored and tied is None:
        tied = True
    model = build(folder, setting, torch.bfloat16, tied)
    head = _stored_name(model, model.get_output_embeddings())
    mappings = tuple(_mappings(model, lambda name: stored.get(architecture.published(name)), setting))
    used = {architecture.published(weight.name) for mapping in mappings for weight in mapping.parts}
    if shared := model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        used.add(architecture.published(head))  # carrying a stored copy would untie the export
    return replace(
        architecture,
        name=type(model).__name__ if wrapped else architecture.name,
        mappings=mappings,
        tied=shared,
        embedding=next(weight.name for mapping in mappings for weight in mapping.parts if weight.vocabulary),
        head=head,
        carried=tuple(sorted(name for name in stored if name.removesuffix("_scale_inv") not in used)),
    )


def _stored_name(model: Any, module: nn.Module) -> str:
    """Return the name under which a checkpoint stores the weight of one of the model's modules."""
    name = next(f"{name}.weight" for name, each in model.named_modules() if each is module)
    return next(iter(revert_weight_conversion(model, {name: model.get_parameter(name)})))


def _mappings(model: Any, stored: Callable[[str], str | None], setting: str) -> Iterator[ParamMapping]:
    buffers, prefix, own = dict(model.named_buffers()), f"{model.base_model_prefix}.", model.state_dict(keep_vars=True)
    tables = [each.weight for each in (model.get_input_embeddings(), model.get_output_embeddings())]
    # Early checkpoints hold the base model alone, without its prefix.
    found = {
        name: [(part.removeprefix(prefix) if stored(part.removeprefix(prefix)) else part, shape) for part, shape in its]
        for name, its in parts(model, setting).items()
    }
    # A tensor stored in float32 must stay in float32 only if the rest of the checkpoint has a lower precision.
    narrow = any(stored(its[0][0]) not in ("F32", None) for name, its in found.items() if own[name] is tables[0])
    for name, its in found.items():
        table = any(own[name] is each for each in tables)
        float32 = not table and (own[name].dtype == torch.float32 or (narrow and stored(its[0][0]) == "F32"))
        weights = tuple(Weight(part, shape, 0, vocabulary=table, float32=float32) for part, shape in its)
        group: Group = "attention" if "att" in name else "mlp"
        linear = type(model.get_submodule(name.rpartition(".")[0])) is nn.Linear and name.endswith(".weight")
        adaptable = linear and not (table or float32) and weights[0].name == name
        if name not in buffers or stored(weights[0].name):
            yield ParamMapping(name, weights, group if adaptable else None)
