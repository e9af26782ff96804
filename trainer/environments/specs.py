"""Finds the files and names that `environment`, `tools` and `agent` give. Nothing here runs a user's code."""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from trainer.config import Config, commands
from trainer.core.errors import UserError

NOT_TOOLS = ("reset", "get_reward", "close")  # the public methods of a class without `step` that the policy cannot call
CONSTRUCTOR_ARGUMENTS = ("env_config", "extras")  # skyrl-gym's, which are filled in for a constructor that names them
VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)\s*(?:,\s*([^{}]*?)\s*)?\}")
ORIGINAL = ".original"  # a file in a run's copy of a folder, which holds the path of that folder
Source = Callable[[Path], Path]  # maps a file that the settings name to the copy that is to be read
ENTRY_KEYS = ("class_name", "config", "tool_schema")


@dataclass(frozen=True)
class Target:
    """A function or class that the settings name."""

    setting: str  # the start of every message about it, such as `tools=tools.py:add`
    name: str
    file: Path | None  # None for a module that is installed
    module: str = ""  # the dotted name that verl's tool configuration gives
    folder: Path | None = None  # of that configuration
    config: dict[str, Any] = field(default_factory=dict)
    schema: dict[str, Any] | None = None

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.setting}: {problem}")


@dataclass(frozen=True)
class Command:
    """An agent that is a program."""

    setting: str
    words: list[str]
    scripts: dict[Path, Path]  # those among the words, each with the run's copy of it


def unchanged(file: Path) -> Path:
    return file


def is_configuration(spec: str) -> bool:
    """Whether an entry of `tools` is verl's tool configuration."""
    return spec.lower().endswith((".yaml", ".yml"))


def environment_target(config: Config, source: Callable[[Path], Path] = unchanged) -> Target | None:
    """Return the environment's class. `source` maps a file to the copy that is to be read."""
    if not config.environment:
        return None
    return _target("environment", config.environment, "FILE.py:Class", source)


def agent_target(config: Config, source: Source = unchanged) -> Target | None:
    """Return the agent's function, or None if there is no agent or it is a command."""
    if not isinstance(config.agent, str):
        return None
    return _target("agent", config.agent, "FILE.py:function, or a command as [PROGRAM, ARGUMENT, ...]", source)


def agent_command(config: Config, source: Source = unchanged) -> Command | None:
    if not isinstance(config.agent, list):
        return None
    copies = {file: source(file) for key, file in named_files(config) if key == "agent"}
    return Command(_agent_setting(config.agent), config.agent, copies)


def _agent_setting(agent: str | list[str]) -> str:
    return f"agent={agent}" if isinstance(agent, str) else f"agent=[{', '.join(agent)}]"


def tool_targets(config: Config, source: Callable[[Path], Path] = unchanged) -> list[Target]:
    """Return the functions and classes of `tools`, with one for each entry of a tool configuration."""
    targets = []
    for spec in config.tools:
        if is_configuration(spec):
            targets += _configured(spec, source)
        else:
            targets.append(_target("tools", spec, "FILE.py:NAME, or verl's tool configuration as FILE.yaml", source))
    return targets


def setting(config: Config) -> str:
    """Return the start of a message about a source's agent or environment, or else about its tools."""
    if config.agent:
        return config.origin.explain(_agent_setting(config.agent))
    text = f"environment={config.environment}" if config.environment else f"tools={','.join(config.tools)}"
    return config.origin.explain(text)


def named_files(config: Config) -> list[tuple[str, Path]]:
    """Return each file that `environment`, `tools` and `agent` name, with that key. No file is read."""
    named = [("environment", spec) for spec in filter(None, [config.environment])]
    named += [("tools", spec) for spec in config.tools]
    named += [("agent", config.agent)] if isinstance(config.agent, str) else []
    files = [(key, Path(spec if is_configuration(spec) else spec.rpartition(":")[0])) for key, spec in named]
    words = config.agent if isinstance(config.agent, list) else []
    return files + [("agent", Path(word)) for word in commands.scripts(words)]


def with_variables(target: Target) -> Target:
    """Fill in each `${oc.env:NAME}` or `${oc.env:NAME,DEFAULT}` of a tool's configuration, as OmegaConf does."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ and match[2] is None:
            raise target.error(f"reads the variable {match[1]}, which is not set in the job; set it")
        return os.environ.get(match[1], (match[2] or "").strip("'\""))

    def fill(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: fill(each) for key, each in item.items()}
        if isinstance(item, list):
            return [fill(each) for each in item]
        return VARIABLE.sub(value, item) if isinstance(item, str) else item

    return replace(target, config=fill(target.config))


def _target(key: str, spec: str, form: str, source: Callable[[Path], Path]) -> Target:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise UserError(f"{key}={spec}: does not name a file and what to take from it; give {form}")
    return Target(f"{key}={spec}", name, source(Path(file)))


def _configured(spec: str, source: Callable[[Path], Path]) -> list[Target]:
    setting, file = f"tools={spec}", source(Path(spec))
    try:
        document = yaml.safe_load(file.read_bytes())
    except OSError as error:
        raise UserError(f"{setting}: cannot read {file} ({error.strerror}); check the path") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{setting}: is not valid YAML ({' '.join(str(error).split())}); fix the file") from None
    entries = document.get("tools") if isinstance(document, dict) else None
    if not (entries and isinstance(entries, list)):
        raise UserError(f"{setting}: has no list `tools`; list the tools there, each with its `class_name`")
    targets = []
    for number, entry in enumerate(entries, 1):
        if problem := _entry_problem(entry):
            raise UserError(f"{setting}: tool {number} {problem}")
        module, _, name = entry["class_name"].rpartition(".")
        found, folder = _module_file(file.parent, module), file.parent
        for candidate in [] if found else _candidates(Path(spec).parent, module):
            with contextlib.suppress(LookupError, UserError):  # the run has no copy of an installed module
                if not found and source(candidate).is_file():
                    found = source(candidate)
        config, schema = entry.get("config") or {}, entry.get("tool_schema")
        targets.append(Target(f"{setting} ({entry['class_name']})", name, found, module, folder, config, schema))
    return targets


def _candidates(folder: Path, module: str) -> list[Path]:
    path = folder.joinpath(*module.split("."))
    return [path / "__init__.py", path.with_suffix(".py")]


def _module_file(folder: Path, module: str) -> Path | None:
    return next((file for file in _candidates(folder, module) if file.is_file()), None)


def _entry_problem(entry: Any) -> str:
    name = entry.get("class_name") if isinstance(entry, dict) else None
    if not (isinstance(name, str) and "." in name and all(part.isidentifier() for part in name.split("."))):
        return f"has class_name={name}; give MODULE.Class, for a module beside this file or an installed one"
    config, schema = entry.get("config") or {}, entry.get("tool_schema")
    if not isinstance(config, dict):
        return f"has config={config!r:.60}; give a mapping"
    if config.get("type", "native") != "native":
        return f"has config.type={config['type']}, but only `native` is supported; write a function that calls it"
    for key in entry:
        if key not in ENTRY_KEYS:
            return f"has the unknown key `{key}`; use only {', '.join(ENTRY_KEYS)}"
    if "${" in VARIABLE.sub("", str(config)):
        return "has an interpolation other than ${oc.env:NAME} in its `config`; write the value out"
    function = schema.get("function") if isinstance(schema, dict) else None
    if schema is not None and not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return "has a `tool_schema` without `function.name`; write it in OpenAI's format"
    return ""
