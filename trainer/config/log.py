"""The settings of what a run logs. None affects what is learned."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from trainer.config.types import Text, as_list
from trainer.core import secrets
from trainer.core.schema import Section, optional_section

Mode = Literal["online", "offline", "disabled"]

# A database's address may name its user. In a web address, a user alone is a token.
CREDENTIALS = re.compile(r"(?<=://)[^/@:]*:.*@|(?:(?<=http://)|(?<=https://))[^/]*@", re.IGNORECASE)


def _count_or_all(value: Any) -> Any:
    try:
        return "all" if str(value).lower() == "all" else TypeAdapter(NonNegativeInt).validate_python(value)
    except ValidationError:
        raise ValueError("must be a whole number from 0 up, or `all`") from None


def _project(name: str) -> str:
    if len(name) > 128 or set(name) & set("/\\#?%:"):
        raise ValueError("W&B allows at most 128 characters, and none of / \\ # ? % :; a team goes in log.wandb.entity")
    return name


class TrackerSettings(Section):
    """The settings of an experiment tracker. Its first key turns it on, and the others have no effect without it."""

    key: ClassVar[str]  # in `log`. It is also the name of the client's module, and of the extra that installs it
    title: ClassVar[str]

    @model_validator(mode="after")
    def _turned_on(self) -> Self:
        first = next(iter(type(self).model_fields))
        given = self.model_dump(exclude_defaults=True)
        if first not in given and given.get("mode") != "disabled":
            for name, value in given.items():
                raise ValueError(
                    f"log.{self.key}.{name}={value}: has no effect unless log.{self.key}.{first} is set; set that, or "
                    "remove this setting"
                )
        return self

    def mode_in(self, variables: Mapping[str, str]) -> str:
        """Return the mode of a job that has these environment variables. A tracker that is not set is `disabled`."""
        raise NotImplementedError


class Wandb(TrackerSettings):
    """`log.wandb.*`: Weights & Biases."""

    key = "wandb"
    title = "W&B"

    project: Annotated[Text, AfterValidator(_project)] | None = Field(
        None, description="The [W&B](trackers.md) project to log to. Setting it turns W&B on."
    )
    entity: Text | None = Field(
        None, description="The team or user that owns the project. Default: `WANDB_ENTITY`, or your default entity."
    )
    group: Text | None = Field(None, description="The run's group in W&B. Default: `WANDB_RUN_GROUP`.")
    tags: Annotated[list[Annotated[Text, Field(max_length=64)]], BeforeValidator(as_list)] = Field(
        [], description="The run's tags in W&B. Default: `WANDB_TAGS`."
    )
    mode: Mode | None = Field(
        None,
        description="`online`, `offline` (only write files, to upload later) or `disabled`. Default: `WANDB_MODE`, or "
        "else `online`, or `offline` with `cluster.offline`.",
    )

    def mode_in(self, variables: Mapping[str, str]) -> str:
        return (self.mode or variables.get("WANDB_MODE") or "online") if self.project else "disabled"


class Mlflow(TrackerSettings):
    """`log.mlflow.*`: MLflow."""

    key = "mlflow"
    title = "MLflow"

    experiment: Annotated[Text, Field(max_length=256)] | None = Field(
        None, description="The [MLflow](trackers.md) experiment to log to. Setting it turns MLflow on."
    )
    uri: Text | None = Field(
        None,
        description="The address of the tracking server or store, without a password. Default: `MLFLOW_TRACKING_URI`.",
    )
    mode: Mode | None = Field(
        None,
        description="`online`, `offline` (only write a store in the run directory) or `disabled`. Default: `online` if "
        "there is an address, or else `offline`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _no_credentials(cls, values: Any) -> Any:
        uri = values.get("uri") if isinstance(values, dict) else None
        if isinstance(uri, str) and (CREDENTIALS.search(uri) or secrets.find(uri)):
            raise ValueError(
                f"log.mlflow.uri={secrets.masked(CREDENTIALS.sub(f'{secrets.MASK}@', uri))}: its credentials would be "
                "stored in the run; export the address as MLFLOW_TRACKING_URI instead"
            )
        return values

    def uri_in(self, variables: Mapping[str, str]) -> str:
        """Return the address of the server or store, or an empty string if none is given."""
        return self.uri or variables.get("MLFLOW_TRACKING_URI", "")

    def mode_in(self, variables: Mapping[str, str]) -> str:
        return (self.mode or ("online" if self.uri_in(variables) else "offline")) if self.experiment else "disabled"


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
    wandb: Wandb = optional_section(Wandb)
    mlflow: Mlflow = optional_section(Mlflow)

    @model_validator(mode="before")
    @classmethod
    def _no_empty_tracker(cls, values: Any) -> Any:
        for key, first in (("wandb", "project"), ("mlflow", "experiment")):
            if isinstance(values, dict) and values.get(key) == {}:
                raise ValueError(f"log.{key}={{}}: names no {first}; add log.{key}.{first}=NAME")
        return values

    @property
    def trackers(self) -> tuple[Wandb, Mlflow]:
        return self.wandb, self.mlflow
