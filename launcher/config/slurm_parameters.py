"""Translates submitit's generic and `slurm_*` parameters into a job's size and changes to its profile.

Every parameter of submitit's Slurm executor either takes effect or raises a ValueError.
"""

import math
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config import duration, overrides, profile_files, profiles, shell
from launcher.config.overrides import Layer
from launcher.config.profiles import Profile
from trainer.core import schema
from trainer.core.errors import UserError

SYNONYMS = {
    "name": "job_name",
    "timeout_min": "time",
    "mem_gb": "mem",
    "tasks_per_node": "ntasks_per_node",
    "num_gpus": "gpus_per_node",
}
MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")  # Slurm takes only one of them
# These are sbatch's options under the same names, so `additional_parameters` may give them too.
REQUEST = ("job_name", "time", "nodes", "ntasks_per_node", "cpus_per_task", "gpus_per_node", "gres")
PROFILE_KEYS = ("account", "partition", "qos", "requeue", "segment")
OPTIONS = {*MEMORY, "comment", "constraint", "dependency", "exclude", "exclusive", "mail_type", "mail_user"}
OPTIONS |= {"nodelist", "wckey"}
OTHERS = {"additional_parameters", "array_parallelism", "python", "setup", "signal_delay_s", "srun_args"}
OTHERS |= {"stderr_to_stdout", "use_srun", "cluster", "overrides"}
REFUSED = {
    "cpus_per_gpu": "set cpus_per_task instead",
    "gpus_per_task": "every task sees all its node's GPUs, so set gpus_per_node and tasks_per_node instead",
    "teardown": "nothing runs after the tasks, so clean up at the end of the function",
}
GPUS = re.compile(r"gpu(:[^:]*[^:\d][^:]*)?(?::(\d+))?")  # an entry of --gres, with its type and its count
# As under submitit, a line that fails does not end the job, the output goes to the first task's logs, and the tasks
# start in the folder that the lines have changed to. submitit.sbatch.j2 sets `rl_folder`, and reads RL_TASK_FOLDER.
SETUP = """rl_before=$PWD rl_first_log=$rl_folder/${{RL_FIRST_JOB}}_0_log
{{ set +e
{lines}
}} >>"$rl_first_log.out" 2>>"$rl_first_log.{errors}"
[[ $PWD == "$rl_before" ]] || export RL_TASK_FOLDER=$PWD"""


@dataclass(frozen=True)
class Request:
    """What the parameters ask for, apart from the profile."""

    name: str
    time: str
    nodes: int
    tasks_per_node: int
    cpus_per_task: int | None
    gpus_per_node: int
    gres: str | None  # replaces the launcher's own --gres
    array_parallelism: int


def normalised(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters under the Slurm executor's names, after refusing those that cannot take effect."""
    result = {}
    for name, value in parameters.items():
        if name in REFUSED and value:
            raise _refusal(name, value, REFUSED[name])
        if name == "use_srun" and not value:
            raise _refusal(name, value, "the tasks are always started by srun, so remove it")
        if name == "python" and (re.search(r"[$`]", value) or len(shlex.split(value)) != 1):
            raise _refusal(name, value, "give one program, and put any command around it into the profile's `wrapper`")
        if name in ("setup", "srun_args"):
            value = [value] if isinstance(value, str) else list(value)
        result[SYNONYMS.get(name, name)] = f"{math.ceil(1024 * value)}M" if name == "mem_gb" else value
    valid = {*SYNONYMS, *REQUEST, *PROFILE_KEYS, *OPTIONS, *OTHERS}
    if unknown := result.keys() - valid - REFUSED.keys():
        raise ValueError(f"unknown parameter(s) {sorted(unknown)}; the valid ones are {sorted(valid)}")
    return result


def _refusal(name: str, value: Any, remedy: str) -> ValueError:
    return ValueError(f'slurm_{name}={value!r:.80}: cannot be used with cluster="profile"; {remedy}')


def _split(parameters: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parameters, with `additional_parameters` overriding them, and the options that are left of those."""
    more = parameters.get("additional_parameters") or {}
    more = {name.removeprefix("--").replace("-", "_"): value for name, value in more.items()}
    if more.pop("no_requeue", None):
        more["requeue"] = False
    named = {name: more.pop(name) for name in (*REQUEST, *PROFILE_KEYS, *OPTIONS) if name in more}
    return {name: value for name, value in {**parameters, **named}.items() if value not in (None, "")}, more


def request(parameters: Mapping[str, Any], default_time: str | None = None) -> Request:
    """Return the job's name, time limit and size, with submitit's defaults."""
    given, _ = _split(parameters)
    time = str(given.get("time", default_time or 5))
    try:
        duration.seconds(time)
    except ValueError as error:
        raise ValueError(f"timeout_min or slurm_time={time}: {error}") from None
    gpus, gres = _gpus(given)
    return Request(
        name=str(given.get("job_name", "submitit")),
        time=time,
        nodes=_count(given, "nodes") or 1,
        tasks_per_node=_count(given, "ntasks_per_node") or 1,
        cpus_per_task=_count(given, "cpus_per_task") or None,
        gpus_per_node=gpus,
        gres=gres,
        array_parallelism=_count(given, "array_parallelism") or 256,
    )


def _count(given: Mapping[str, Any], name: str) -> int:
    if not (text := str(given.get(name, 0))).isdecimal():
        raise _refusal(name, given[name], "give one whole number")
    return int(text)


def _gpus(given: Mapping[str, Any]) -> tuple[int, str | None]:
    """Return the GPUs per node, and the value of --gres if it is more than that number."""
    per_node = str(given.get("gpus_per_node", 0))
    if not re.fullmatch(r"([^:,]+:)?\d+", per_node):
        raise _refusal("gpus_per_node", per_node, "write COUNT or TYPE:COUNT")
    kind, _, count = per_node.rpartition(":")
    entries = str(given["gres"]).split(",") if "gres" in given else []
    in_gres = sum(int(match[2] or 1) for entry in entries if (match := GPUS.fullmatch(entry)))
    if in_gres and (kind or int(count) not in (0, in_gres)):
        raise _refusal("gres", given["gres"], f"gpus_per_node={per_node} asks for other GPUs, so remove one of the two")
    if not in_gres and int(count) and (kind or entries):
        entries.append(f"gpu:{per_node}")
    return in_gres or int(count), ",".join(entries) or None


def profile(parameters: Mapping[str, Any]) -> Profile:
    """Return the chosen profile, changed by `profile_overrides` and by the `slurm_*` parameters."""
    if "cluster" not in parameters:
        raise ValueError('no profile is chosen; call update_parameters(profile_cluster="h100")')
    here = Path.cwd()
    try:
        values = profile_files.read(str(parameters["cluster"]), here)
        own = profile_files.overlay({}, profile_files.anchor(overrides.nest(parameters.get("overrides", {})), here))
        changes = profile_files.anchor(_changes(parameters), here)
        _check_agreement(own, changes)
        chosen = profiles.validate(shell.completed(profile_files.overlay(profile_files.overlay(values, own), changes)))
    except UserError as error:
        raise ValueError(str(error)) from None
    if chosen.scheduler != "slurm":
        raise ValueError(f'profile_cluster={chosen.name}: uses no Slurm; use AutoExecutor(cluster="local")')
    return _with_setup(chosen, parameters) if parameters.get("setup") else chosen


def _changes(parameters: Mapping[str, Any]) -> Layer:
    """Return the keys of a profile that the parameters set."""
    given, more = _split(parameters)
    changes: Layer = {name: str(given[name]) for name in PROFILE_KEYS if name in given}
    if "signal_delay_s" in given:
        changes["signal_seconds"] = str(given["signal_delay_s"])
    if "python" in given:
        changes["python"] = shlex.split(given["python"])[0]
    if given.keys() & MEMORY:
        changes["memory_gib_per_gpu"] = None
    options = dict.fromkeys(MEMORY if given.keys() & MEMORY else ())  # null removes the profile's choice
    options |= {name: value for name, value in given.items() if name in OPTIONS} | more
    srun = _srun_options(given.get("srun_args", []))
    return changes | _options("sbatch", options, "additional_parameters") | _options("srun", srun, "srun_args")


def _options(command: str, options: Mapping[str, Any], parameter: str) -> Layer:
    texts = {name: value if value is None or isinstance(value, bool) else str(value) for name, value in options.items()}
    try:
        return profile_files.overlay({}, {command: texts})
    except UserError as error:
        raise ValueError(f"slurm_{parameter}: {str(error).removeprefix('cluster: ')}") from None


def _srun_options(words: Iterable[str]) -> dict[str, Any]:
    """Parse words of the forms `--flag`, `--name=value` and `--name value`."""
    options: dict[str, Any] = {}
    flag = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            options[name], flag = (value, None) if equals else (True, name)
        elif flag and not word.startswith("-"):
            options[flag], flag = word, None
        else:
            raise _refusal("srun_args", word, "write options as --NAME=VALUE, and a command as the profile's `wrapper`")
    return options


def _check_agreement(own: Layer, changes: Layer) -> None:
    ours = schema.flatten(changes)
    for key, value in schema.flatten(own).items():
        if ours.get(key) is not None and str(value) != ours[key]:
            raise ValueError(
                f"profile_overrides sets {key}={value}, but another parameter sets it to {ours[key]}; remove one"
            )


def _with_setup(chosen: Profile, parameters: Mapping[str, Any]) -> Profile:
    """Add `slurm_setup` after the profile's own lines. A variable that it exports replaces that of `env`."""
    lines = "\n".join(parameters["setup"])
    env = {name: value for name, value in chosen.env.items() if not re.search(rf"\bexport\b.*\s{name}=", lines)}
    setup = SETUP.format(lines=lines, errors="out" if parameters.get("stderr_to_stdout") else "err")
    return chosen.model_copy(update={"setup": [*chosen.setup, setup], "env": env})
