"""Value types and validators that several settings sections use."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from trainer.core import yamlio


def only(allowed: object, reason: str) -> AfterValidator:
    """Return a validator that accepts only `allowed`, and gives `reason` for refusing anything else."""

    def check(value: Any) -> Any:
        if value != allowed:
            raise ValueError(f"{reason}; use {allowed}")
        return value

    return AfterValidator(check)


def as_list(value: Any) -> Any:
    """Turn comma-separated text or a single integer into a list. Other values are left for pydantic to check."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return [value] if type(value) is int else value


Text = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)]
# Keyword arguments for code that has no schema here.
Arguments = Annotated[dict[str, Any], AfterValidator(yamlio.infer)]
