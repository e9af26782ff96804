"""Decides what `model.max_positions` does to a model's config.json, for vLLM and for the export."""

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.models.architecture import Architecture


def override(config: Config, model: Architecture) -> int | None:
    """Return the context length that replaces the one in config.json, or None if that one stays.

    It stays wherever another length would make another model. The setting then only limits the sequences.
    """
    return None if model.length_sets else config.model.max_positions


def check(config: Config, model: Architecture) -> None:
    """Check that the trainer and vLLM both have an embedding or an angle for every position that the run allows."""
    if (config.model.max_positions or 0) <= model.max_positions:
        return
    setting, remedy = f"model.max_positions={config.model.max_positions}", "lower it to that, or remove it"
    if model.length_sets == "embeddings":
        raise UserError(f"{setting}: the model has an embedding for only {model.max_positions} positions; {remedy}")
    if model.length_sets == "angles" and config.generates:
        raise UserError(
            f"{setting}: with this model's RoPE scaling, vLLM has angles for only {model.max_positions} positions; "
            f"{remedy}"
        )
