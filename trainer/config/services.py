"""The settings of the programs that run beside the ranks, such as a judge or an environment's server."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat

from trainer.config import commands
from trainer.config.commands import PORT
from trainer.config.types import Text
from trainer.core.schema import Section

NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
# The keys that say where and how patiently a service is run, but not what it answers. They may change on a resume.
OPERATIONAL = ("ready", "python", "container", "gpus", "shared", "start_minutes", "max_restarts")
SET_FOR_IT = ("PORT", "CUDA_VISIBLE_DEVICES")


def variable(name: str) -> str:
    """Return the environment variable in which users' code finds a service's URL."""
    return f"RL_SERVICE_{name.upper().replace('-', '_')}_URL"


def _unquoted_port(value: Any) -> Any:
    """YAML reads {port} without quotes as a mapping."""
    return PORT if value == {"port": None} else value


def _as_words(command: Any) -> Any:
    if not isinstance(command, str | list | tuple):
        raise ValueError("is not a command; write it like [python, server.py]")
    return commands.split(command) if isinstance(command, str) else list(map(_unquoted_port, command))


def _command(words: list[str]) -> list[str]:
    for word in words:
        if re.search(r"(?<!\$)\{PORT\}", word):
            raise ValueError(f"`{word}` would be passed as it is; write {PORT}")
    return commands.without_shell(words)


def _value(text: str) -> str:
    if found := commands.VARIABLE.search(text):
        inherited = "write the value out, or remove the key, since a service inherits the job's variables"
        remedy = f"write {PORT}" if found[1].strip("${}") == "PORT" else inherited
        raise ValueError(f"`{found[1]}` would be passed as it is; {remedy}")
    return commands.with_home(text)


def _url_path(path: str) -> str:
    if not re.fullmatch(r"/[!-~]*", path):
        raise ValueError("must be the path of a URL, without spaces; write it like /health")
    return path


def _variables(env: dict[str, str]) -> dict[str, str]:
    for name in env:
        if name in SET_FOR_IT or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            problem = "is set by slurm-rl" if name in SET_FOR_IT else "is not a variable's name"
            raise ValueError(f"services: the key `{name}` of `env` {problem}; remove it")
    return env


Value = Annotated[str, BeforeValidator(_unquoted_port), AfterValidator(_value)]


class Service(Section):
    """`services.NAME.*`: one program that answers on a port."""

    command: Annotated[list[str], BeforeValidator(_as_words), Field(min_length=1), AfterValidator(_command)] = Field(
        description="The program and its arguments. `{port}` stands for the port, which is also in `$PORT`."
    )
    ready: Annotated[str, AfterValidator(_url_path)] | None = Field(
        None,
        description="A path such as `/health`, which answers a GET without an error once the service is ready. "
        "Default: it is ready when it listens.",
    )
    folder: Text = Field(".", description="Where it is started. Default: the folder of the recipe with its command.")
    env: Annotated[dict[str, Value], AfterValidator(_variables)] = Field(
        {}, description="Environment variables, beside those of the job."
    )
    python: Text | None = Field(
        None,
        description="The Python that `python` in the command stands for. The programs beside it come first on `PATH`. "
        "Default: that of the ranks.",
    )
    container: Text | None = Field(None, description="An Apptainer image in which the command runs.")
    gpus: NonNegativeInt = Field(0, description="GPUs of its own on each node, in addition to those of the ranks.")
    shared: bool = Field(False, description="Start one for the whole job, instead of one on each node.")
    start_minutes: PositiveFloat = Field(15, description="How long it may take to become ready.")
    max_restarts: NonNegativeInt = Field(
        3, description="How often it is restarted. The count starts again when it has run for ten minutes."
    )


def _named(services: Any) -> Any:
    if not isinstance(services, dict):
        return {} if services is None else services
    taken: dict[str, str] = {}
    for name in services:
        if name in Service.model_fields and not isinstance(services[name], dict):
            raise ValueError(f"services.{name}: a service needs a name; write services.NAME.{name}")
        if not NAME.fullmatch(name):
            raise ValueError(
                f"services.{name:.80}: the name becomes part of a variable; begin it with a letter, and use at most 40 "
                "letters, digits, `_` and `-`"
            )
        if (other := taken.setdefault(variable(name), name)) != name:
            raise ValueError(f"services.{name}: would share ${variable(name)} with services.{other}; rename one")
    return services


Services = Annotated[dict[str, Service], BeforeValidator(_named)]
