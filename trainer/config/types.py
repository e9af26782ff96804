"""Value types and validators that several settings sections use."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from trainer.config import commands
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


def as_agent(value: Any) -> Any:
    """Accept a function's name or a command. The command may be written as a service's is, under `command`."""
    if isinstance(value, dict) and value.keys() == {"command"}:
        value = commands.split(value["command"]) if isinstance(value["command"], str) else value["command"]
    words = value if isinstance(value, list) else [value]
    if value is not None and not (words and words[0] and all(isinstance(word, str) for word in words)):
        raise ValueError("is neither a function nor a command; give FILE.py:function, or [PROGRAM, ARGUMENT, ...]")
    return commands.without_shell(value) if isinstance(value, list) else value


Text = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)]
AgentSpec = Annotated[str | list[str] | None, BeforeValidator(as_agent)]
# Keyword arguments for code that has no schema here.
Arguments = Annotated[dict[str, Any], AfterValidator(yamlio.infer)]
