"""Kinds of value that several sections use."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from trainer.core import yamlio


def only(allowed: object, reason: str) -> AfterValidator:
    def check(value: Any) -> Any:
        if value != allowed:
            raise ValueError(f"{reason}; use {allowed}")
        return value

    return AfterValidator(check)


def listed(value: Any) -> Any:
    return (
        [name.strip() for name in value.split(",")]
        if isinstance(value, str)
        else [value]
        if type(value) is int
        else value
    )


Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[Text], BeforeValidator(listed), Field(min_length=1)]
Arguments = Annotated[dict[str, Any], AfterValidator(yamlio.infer)]  # for code that is not ours
