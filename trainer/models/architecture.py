"""What a family says about one model."""

from dataclasses import dataclass
from typing import Any

from trainer.errors import UserError
from trainer.models.pieces import Link


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    max_positions: int
    tied: bool
    rope: dict[str, Any]  # as in transformers' `rope_parameters`
    megatron: dict[str, Any]  # further fields of Megatron's TransformerConfig
    links: tuple[Link, ...]

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor of the Hugging Face checkpoint."""
        return {name: shape for link in self.links for name, shape in link.parts.items()}

    def check_length(self, prompt_tokens: int, new_tokens: int) -> int:
        """The longest sequence that the run can produce."""
        if new_tokens >= self.max_positions:
            raise UserError(
                f"rollout.max_new_tokens={new_tokens}: the model has only {self.max_positions} positions, for prompt "
                "and answer together; lower it"
            )
        return min(prompt_tokens + new_tokens, self.max_positions)


@dataclass(frozen=True)
class HubConfig:
    """A config.json, read so that a field which cannot be honoured is refused by name."""

    values: dict[str, Any]
    source: str

    def __getitem__(self, key: str) -> Any:
        if self.values.get(key) is None:
            raise UserError(f"model.path={self.source}: its config.json has no `{key}`; add it")
        return self.values[key]

    def get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def require(self, **supported: Any) -> None:
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.refuse(key, self.values[key], value)

    def refuse(self, key: str, value: Any, supported: Any) -> UserError:
        return UserError(
            f"model.path={self.source}: its config.json has {key}={value!s:.60}, which is not supported; "
            f"use a model with {key}={supported}"
        )

    def rope(self, default_theta: float = 10000.0) -> dict[str, Any]:
        rope = dict(self.get("rope_scaling", None) or self.get("rope_parameters", {}))
        rope.setdefault("rope_type", rope.pop("type", "default"))
        rope.setdefault("rope_theta", self.get("rope_theta", default_theta))
        if rope["rope_type"] not in ("default", "llama3"):
            raise self.refuse("rope_type", rope["rope_type"], "default or llama3")
        if (share := rope.get("partial_rotary_factor", self.get("partial_rotary_factor", 1))) != 1:
            raise self.refuse("partial_rotary_factor", share, 1)
        return rope
