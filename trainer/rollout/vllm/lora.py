"""LoRA adapters that vLLM applies beside the base weights, as the trainer does."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from vllm import LLM
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.request import LoRARequest, _TensorLoRARequest
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from trainer.config import Lora
from trainer.core.errors import MismatchError
from trainer.models.adapters import Adapter, factors

# Its name, id and path. vLLM reads the path only if it does not have the adapter, so that is an error.
IDENTITY = ("policy", 1, "/dev/null")


class EngineAdapters:
    def __init__(self, adapters: Sequence[Adapter], lora: Lora, rename: Callable[[str], str] = str) -> None:
        """`adapters` may be empty. vLLM then runs without its LoRA layers. `rename` gives its name for a tensor."""
        self._rename = rename
        self._lora, self._names = lora, {weight.name for weight in factors(adapters)}
        self._targets = sorted({adapter.kind for adapter in adapters})
        self._received: dict[str, Tensor] = {}
        self.request = LoRARequest(*IDENTITY) if adapters else None  # each of the engine's requests carries it
        if adapters:
            _keep_expert_kernels()

    def prepare(self, llm: LLM) -> None:
        """Call it once, before the first weight sync."""
        if self.request:
            llm.apply_model(_load_into_base_layers)

    def set_aside(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Pass on the base weights of a weight sync, and keep a copy of the adapters' factors for `install`."""
        for name, tensor in tensors:
            if name in self._names:
                self._received[name] = tensor.to("cpu", copy=True)
            else:
                yield self._rename(name), tensor

    def install(self, llm: LLM) -> None:
        """Replace vLLM's adapter with the factors that were set aside."""
        received, self._received = self._received, {}
        if not self.request:
            return
        if missing := sorted(self._names - received.keys()):
            raise MismatchError(f"the weight sync left out {len(missing)} LoRA factor(s), such as {missing[0]}")
        settings = {
            "r": self._lora.rank,
            "lora_alpha": self._lora.alpha or self._lora.rank,
            "target_modules": self._targets,
        }
        tensors = {f"base_model.model.{self._rename(name)}": tensor for name, tensor in received.items()}
        update = _TensorLoRARequest(*IDENTITY, load_inplace=True, _lora_tensors=tensors, _peft_config=settings)
        llm.collective_rpc("add_lora", args=(update,))
        if unused := llm.apply_model(_unused)[0]:
            raise MismatchError(f"vLLM has no layer for the adapter of {unused[0]}; set rollout.merge_lora=true")


def _load_into_base_layers(model: Any) -> None:
    """Take vLLM's LoRA layers out of the model while it loads weights.

    They rename the parameters that they wrap, and the loaders of DeepSeek-V3 and gpt-oss look those up by name.
    """
    wrapped = [
        (parent, name, layer)
        for parent in model.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, BaseLayerWithLoRA)
    ]
    load_weights = model.load_weights

    def load(weights: Iterable[tuple[str, Tensor]]) -> Any:
        for parent, name, layer in wrapped:
            setattr(parent, name, layer.base_layer)
        try:
            return load_weights(weights)
        finally:
            for parent, name, layer in wrapped:
                setattr(parent, name, layer)

    model.load_weights = load


def _unused(model: Any) -> list[str]:
    """Return the adapter's parts that vLLM passes over, which it does without a word."""
    manager = model.lora_manager
    return sorted(manager.get_adapter(IDENTITY[1]).loras.keys() - manager.modules.keys())


@functools.cache
def _keep_expert_kernels() -> None:
    """Build expert layers as without LoRA, since their adapters are merged.

    Otherwise vLLM ignores `moe_backend`, and may choose a kernel that repacks the experts or that the device lacks.
    """
    FusedMoEConfig.is_lora_enabled = property(lambda config: False, lambda config, value: None)
