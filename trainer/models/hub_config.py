"""Reads a model's config.json, and names the field in the error when one is missing or unsupported."""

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
    """The fields of a config.json. A field that is null counts as missing."""

    values: dict[str, Any]
    setting: str  # how the user named the model, as in `model.path=NAME`
    images: bool = False  # the run has images, so a family whose tower is optional describes it

    def __getitem__(self, key: str) -> Any:
        if self.values.get(key) is None:
            raise UserError(f"{self.setting}: its config.json has no `{key}`; add it")
        return self.values[key]

    def get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def inner(self, values: dict[str, Any]) -> "HubConfig":
        """Return a config of the same model with other values, such as those of a nested section."""
        return HubConfig(values, self.setting)

    def with_defaults(self, **defaults: Any) -> "HubConfig":
        """Return this config with these values for the fields that are missing."""
        return self.inner(self.values | {key: self.get(key, value) for key, value in defaults.items()})

    def require(self, **supported: Any) -> None:
        """Check that each of these fields is either missing or has the one supported value."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.refuse(key, self.values[key], value)

    def refuse(self, key: str, value: Any, supported: Any) -> UserError:
        """Return the error for a field whose value is not supported."""
        return UserError(
            f"{self.setting}: its config.json has {key}={value!s:.60}, which is not supported; "
            f"use a model with {key}={supported}"
        )

    def head_size(self, default: int) -> int:
        """Return the size of an attention head, and check that flash attention supports it."""
        size = self.get("head_dim", default)
        if size % 8 or size > 256:
            raise self.refuse("head_dim", size, "a multiple of 8, up to 256")
        return size

    def windows(self, pattern: int = 1) -> list[int | None]:
        """Return each layer's sliding window, or None for a layer with full attention."""
        return [self["sliding_window"] if found else None for found in self.layers_of("sliding_attention", pattern)]

    def layers_of(self, kind: str, pattern: int) -> list[bool]:
        """Return for each layer whether it is of this `kind`. The others must have full attention.

        If the config has no `layer_types`, every `pattern`-th layer has full attention.
        """
        layers, full = self["num_hidden_layers"], "full_attention"
        kinds = self.get("layer_types", [kind if (index + 1) % pattern else full for index in range(layers)])
        if len(kinds) != layers or set(kinds) - {full, kind}:
            raise self.refuse("layer_types", kinds, f"{full} or {kind} for each of its {layers} layers")
        return [each == kind for each in kinds]

    def rope(self, size: int, theta: float = 10000.0, also: str = "", rotated: float | None = None) -> Rope:
        """Return the RoPE settings, from `rope_parameters` or from the older `rope_scaling` and `rope_theta`.

        `theta` is the family's default, and `also` lists further options that the family handles itself. If the
        family can rotate a part of each head of `size` channels, `rotated` is its default for that part.
        """
        options = dict(self.get("rope_scaling", None) or self.get("rope_parameters", {}))
        kind = options.pop("rope_type", options.pop("type", "default"))
        theta = options.pop("rope_theta", self.get("rope_theta", theta))
        share = options.pop("partial_rotary_factor", self.get("partial_rotary_factor", rotated or 1))
        if share != 1 and rotated is None:
            raise self.refuse("partial_rotary_factor", share, 1)
        if not 0 < share <= 1 or size * share % 2:
            raise self.refuse("partial_rotary_factor", share, f"a fraction that gives an even part of {size} channels")
        size = int(size * share)
        if kind not in ROPE_FIELDS:
            raise self.refuse("rope_type", kind, " or ".join(ROPE_FIELDS))
        needed, optional = ROPE_FIELDS[kind]
        fields = self.inner(options)
        fields.require(**dict.fromkeys(options.keys() - f"{needed} {optional} {also}".split()))
        for key in needed.split():
            fields[key]
        if (key := "original_max_position_embeddings") in options:  # transformers prefers the one at the top level
            self.require(**{key: options[key]})
        return Rope(kind, theta, size, False, yarn_gain(options["factor"]) if kind == "yarn" else 1.0, options)

    def quantization(self) -> dict[str, Any] | None:
        """Return `quantization_config`, after checking that it is block-wise FP8 or MXFP4.

        Those two are dequantised as the tensors are read.
        """
        found = self.get("quantization_config", None)
        if found is not None and found.get("quant_method") != "mxfp4":
            fields = self.inner(found)
            if found.get("quant_method") != "fp8" or len(fields.get("weight_block_size", ())) != 2:
                raise self.refuse("quantization_config", found, "fp8 with a weight_block_size, mxfp4 or none")
            fields.require(fmt="e4m3", activation_scheme="dynamic")
        return found


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """Return YaRN's attention scale (`mscale`) for a context that is `factor` times as long."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))
