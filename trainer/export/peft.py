"""The names, shapes and config that PEFT expects of LoRA adapters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trainer.config import Config
from trainer.models import Architecture
from trainer.models.adapters import Adapter
from trainer.models.architecture import NESTED


def settings(config: Config, model: Architecture, adapters: Sequence[Adapter]) -> dict[str, Any]:
    """Return the content of `adapter_config.json`."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.model.path,
        "revision": config.model.revision,
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha or config.lora.rank,
        "target_modules": [_path(model, adapter) for adapter in adapters if not adapter.down.stacked],
        "target_parameters": [_path(model, adapter) for adapter in adapters if adapter.down.stacked] or None,
    }


def names(model: Architecture, adapter: Adapter) -> dict[str, str]:
    """Return PEFT's name for each of the adapter's two factors, by our name."""
    module = _path(model, adapter)
    if adapter.down.stacked:  # PEFT wraps the experts once for each parameter, the first innermost
        module = module.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
    factors = {"A": adapter.down, "B": adapter.up}
    return {weight.name: f"base_model.model.{module}.lora_{letter}.weight" for letter, weight in factors.items()}


def folded(name: str, factor: Tensor) -> Tensor:
    """Return a factor in PEFT's shape, which has the factors of all experts in one matrix."""
    if factor.ndim == 2:
        return factor
    return factor.flatten(0, 1) if name.endswith("lora_A.weight") else factor.permute(1, 2, 0).flatten(1)


def _path(model: Architecture, adapter: Adapter) -> str:
    """Return the adapter's target in transformers. In a multimodal wrapper, the text model is one level down."""
    if model.name == "Llama4ForCausalLM":  # the one wrapper that nests the text model's head too
        return model.published(adapter.target)
    return adapter.target.replace("model.", NESTED, 1) if model.tower or model.prefix else adapter.target
