"""A config.json, read so that a field which cannot be honoured is refused by name."""

import math
from dataclasses import dataclass
from typing import Any

from trainer.core.errors import UserError
from trainer.models.architecture import Rope

# For each kind of RoPE: the fields that it needs, and those that it may have.
ROPE_FIELDS = {
    "default": ("", ""),
    "linear": ("factor", ""),
    "llama3": ("factor low_freq_factor high_freq_factor original_max_position_embeddings", ""),
    "yarn": ("factor original_max_position_embeddings", "beta_fast beta_slow truncate"),
}


@dataclass(frozen=True)
class HubConfig:
    values: dict[str, Any]
    setting: str  # how the user named the model, as in `model.path=NAME`

    def __getitem__(self, key: str) -> Any:
        if self.values.get(key) is None:
            raise UserError(f"{self.setting}: its config.json has no `{key}`; add it")
        return self.values[key]

    def get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def inner(self, values: dict[str, Any]) -> "HubConfig":
        return HubConfig(values, self.setting)

    def require(self, **supported: Any) -> None:
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.refuse(key, self.values[key], value)

    def refuse(self, key: str, value: Any, supported: Any) -> UserError:
        return UserError(
            f"{self.setting}: its config.json has {key}={value!s:.60}, which is not supported; "
            f"use a model with {key}={supported}"
        )

    def head_size(self, default: int) -> int:
        """Flash attention takes no other sizes."""
        size = self.get("head_dim", default)
        if size % 8 or size > 256:
            raise self.refuse("head_dim", size, "a multiple of 8, up to 256")
        return size

    def windows(self, pattern: int = 1) -> list[int | None]:
        """Each layer's window. Unless the layers are listed, every `pattern`th sees everything."""
        layers, full, sliding = self["num_hidden_layers"], "full_attention", "sliding_attention"
        kinds = self.get("layer_types", [sliding if (index + 1) % pattern else full for index in range(layers)])
        if len(kinds) != layers or set(kinds) - {full, sliding}:
            raise self.refuse("layer_types", kinds, f"{full} or {sliding} for each of its {layers} layers")
        return [self["sliding_window"] if kind == sliding else None for kind in kinds]

    def rope(self, size: int, theta: float = 10000.0, also: str = "") -> Rope:
        """From either spelling: `rope_parameters`, or `rope_scaling` beside `rope_theta`."""
        options = dict(self.get("rope_scaling", None) or self.get("rope_parameters", {}))
        kind = options.pop("rope_type", options.pop("type", "default"))
        theta = options.pop("rope_theta", self.get("rope_theta", theta))
        if (share := options.pop("partial_rotary_factor", self.get("partial_rotary_factor", 1))) != 1:
            raise self.refuse("partial_rotary_factor", share, 1)
        if kind not in ROPE_FIELDS:
            raise self.refuse("rope_type", kind, " or ".join(ROPE_FIELDS))
        needed, optional = ROPE_FIELDS[kind]
        fields = self.inner(options)
        fields.require(**dict.fromkeys(options.keys() - f"{needed} {optional} {also}".split()))
        for key in needed.split():
            fields[key]
        return Rope(kind, theta, size, False, yarn_gain(options["factor"]) if kind == "yarn" else 1.0, options)

    def quantization(self) -> dict[str, Any] | None:
        """FP8 in blocks and MXFP4 are dequantised as they are read."""
        found = self.get("quantization_config", None)
        if found is not None and found.get("quant_method") != "mxfp4":
            fields = self.inner(found)
            if found.get("quant_method") != "fp8" or len(fields.get("weight_block_size", ())) != 2:
                raise self.refuse("quantization_config", found, "fp8 with a weight_block_size, mxfp4 or none")
            fields.require(fmt="e4m3", activation_scheme="dynamic")
        return found


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
