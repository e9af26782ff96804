"""The settings of what a run logs. None affects what is learned."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PlainValidator, PositiveInt, TypeAdapter, ValidationError

from trainer.config.types import as_list
from trainer.core.schema import Section


def _count_or_all(value: Any) -> Any:
    try:
        return "all" if str(value).lower() == "all" else TypeAdapter(NonNegativeInt).validate_python(value)
    except ValidationError:
        raise ValueError("must be a whole number from 0 up, or `all`") from None


class Log(Section):
    """`log.*`: what is recorded besides the metrics."""

    samples: Annotated[int | Literal["all"], PlainValidator(_count_or_all)] = Field(
        16,
        description="How many responses are written to `samples/` for each step and each evaluation. With `all`, each "
        "rank writes all of its own.",
    )
    profile_steps: Annotated[list[PositiveInt], BeforeValidator(as_list)] = Field(
        [], description="The steps for which rank 0 writes a torch profiler trace to `profiles/`."
    )
