"""Checks that the job can log to W&B and MLflow, without contacting either."""

import configparser
import contextlib
import netrc
import os
import re
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from launcher import console
from launcher.checks import reward_imports
from launcher.config.settings import Training
from trainer.config.log import CREDENTIALS, TrackerSettings
from trainer.core import schema, secrets
from trainer.core.errors import UserError

Variables = Mapping[str, str]

# `wandb login` stores the key of W&B's cloud under one of these names.
WANDB_CLOUD = ("api.wandb.ai", "api.forge.coreweave.com")
WANDB_MODES = ("online", "offline", "disabled", "dryrun", "run")  # the last two are old names of the first two
IGNORED = {
    "wandb": ("WANDB_DIR", "WANDB_RUN_ID", "WANDB_RESUME"),
    "mlflow": ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"),
}
ASSIGNMENT = re.compile(r"\b((?:WANDB|MLFLOW|DATABRICKS)_\w+)=['\"]?([^\s'\",;]+)")
LOGIN = re.compile(r"\bwandb login\b.*\s['\"]?[\w-]{40,}")


def check(settings: Training, code: Path | None = None) -> None:
    """Refuse trackers that cannot work. `code` is the copy of the trainer that a resumed run keeps."""
    variables = _variables(settings) | environment(settings)
    wandb, mlflow = settings.log.trackers
    if wandb.project and not wandb.mode and wandb.mode_in(variables) == "disabled":
        console.notice(f"{_setting(wandb)} is not used, because WANDB_MODE=disabled")
    if code and not (code / "trainer/tracking/upload.py").exists():
        for key, value in schema.flatten(settings.log.model_dump(include=set(IGNORED), exclude_unset=True)).items():
            raise UserError(f"log.{key}={value}: the run's copy of the trainer has no trackers; add --refresh-code")
    if not (used := [tracker for tracker in (wandb, mlflow) if tracker.mode_in(variables) != "disabled"]):
        return
    _check_nothing_secret_is_stored(settings)
    _check_installed(settings, used, variables)
    for tracker in used:
        if ignored := [name for name in IGNORED[tracker.key] if variables.get(name)]:
            console.notice(
                f"{', '.join(ignored)}: not used, because each run has its own {tracker.title} run and files"
            )
    if wandb in used:
        _check_wandb(settings, variables)
    if mlflow in used:
        _check_mlflow(settings, variables)


def environment(settings: Training) -> dict[str, str]:
    """Return the job's variables. Nodes that cannot reach the hub cannot reach W&B's cloud either."""
    variables, wandb = _variables(settings), settings.log.wandb
    if not (wandb.project and settings.cluster.offline) or wandb.mode or variables.get("WANDB_MODE"):
        return {}
    set_up = any(re.search("WANDB_(MODE|BASE_URL)", line) for line in settings.cluster.setup)
    return {} if set_up or _wandb_host(variables) not in WANDB_CLOUD else {"WANDB_MODE": "offline"}


def paths(settings: Training) -> list[Path]:
    """Return the folder that a container must mount for MLflow's store, if the store is in files."""
    variables, mlflow = _variables(settings), settings.log.mlflow
    store = _local_store(mlflow.uri_in(variables)) if mlflow.mode_in(variables) == "online" else None
    return [store] if store else []


def tiny_overrides(settings: Training, given: Collection[str]) -> dict[str, str]:
    """Return the settings that keep a `--tiny` run out of the recipe's trackers. `given` are the user's own keys."""
    variables = _variables(settings)
    return {
        f"log.{tracker.key}.mode": "offline"
        for tracker in settings.log.trackers
        if tracker.mode_in(variables) == "online" and not any(key.startswith(f"log.{tracker.key}.") for key in given)
    }


def _variables(settings: Training) -> dict[str, str]:
    return {name: value for name, value in (os.environ | settings.cluster.env).items() if value is not None}


def _variables_are_known(settings: Training) -> bool:
    cluster = settings.cluster
    return not (cluster.modules or cluster.setup or cluster.wrapper or cluster.template)


def _setting(tracker: TrackerSettings) -> str:
    name, value = next(iter(tracker))
    return f"log.{tracker.key}.{name}={value}"


def _check_nothing_secret_is_stored(settings: Training) -> None:
    """Refuse a tracker's credentials in the profile, which is copied into config.yaml and the batch script."""
    for key, value in schema.flatten(settings.cluster.model_dump(mode="json"), "cluster.").items():
        for line in value if isinstance(value, list) else [f"{key}={value}"]:
            found = [n for n, text in ASSIGNMENT.findall(line) if secrets.find({n: text}) or _has_credentials(text)]
            if found or LOGIN.search(line):
                name = found[0] if found else "WANDB_API_KEY"
                raise UserError(
                    f"{key}: holds the credentials of {name}, which would be stored in the run; export {name} in your "
                    "shell instead, from where the job inherits it"
                )


def _has_credentials(address: str) -> bool:
    return any("$" not in found for found in CREDENTIALS.findall(address))


def _check_installed(settings: Training, trackers: Sequence[TrackerSettings], variables: Variables) -> None:
    if reward_imports.nodes_use_this_python(settings):
        command = [sys.executable, "-P", "-c", reward_imports.PRINT_MISSING, *(tracker.key for tracker in trackers)]
        missing = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.split()
        for tracker in trackers:
            if tracker.key in missing:
                raise UserError(
                    f"{_setting(tracker)}: {sys.executable} lacks `{tracker.key}`; run `make setup` or "
                    f"`pip install '.[{tracker.key}]'` in slurm-rl's folder, or set cluster.python"
                )


def _wandb_option(name: str, variables: Variables) -> str:
    """Return an option of W&B's client: from its variable, or from the files that `wandb login` and the like write."""
    stored = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, UnicodeError):
        folder = variables.get("WANDB_CONFIG_DIR") or os.path.expanduser("~/.config/wandb")  # noqa: PTH111
        stored.read([Path(folder, "settings"), "wandb/settings", ".wandb/settings"])
    return variables.get(f"WANDB_{name.upper()}") or stored.get("default", name, fallback="")


def _wandb_host(variables: Variables) -> str:
    return _wandb_option("base_url", variables).rpartition("://")[2].partition("/")[0] or WANDB_CLOUD[0]


def _check_wandb(settings: Training, variables: Variables) -> None:
    wandb, container = settings.log.wandb, settings.cluster.container
    mode, host = wandb.mode or _wandb_option("mode", variables) or "online", _wandb_host(variables)
    if mode not in WANDB_MODES:
        raise UserError(f"WANDB_MODE={mode}: is not supported; use online, offline or disabled")
    if "@" in host:
        raise UserError("WANDB_BASE_URL: W&B would write its credentials into the run; use WANDB_API_KEY instead")
    if mode in ("offline", "dryrun"):
        console.notice(f"W&B is offline; upload the run later with `wandb sync {settings.run_dir / 'wandb'}`")
    if mode not in ("online", "run") or variables.get("WANDB_API_KEY") or variables.get("WANDB_IDENTITY_TOKEN_FILE"):
        return
    file = Path(os.path.expanduser(variables.get("NETRC") or "~/.netrc"))  # noqa: PTH111 - works without a home
    mounts = [str(Path.cwd()), *(mount.partition(":")[0] for mount in container.mounts)]
    if not _has_login(file, WANDB_CLOUD if host in WANDB_CLOUD else [host]):
        problem = f"there is no API key for {host}; run `wandb login`, export WANDB_API_KEY"
    elif container.image and container.runtime == "pyxis" and not any(map(file.is_relative_to, mounts)):
        problem = f"the container cannot read the API key in {file}; export WANDB_API_KEY"
    else:
        return
    problem = f"{_setting(wandb)}: {problem}, or set log.wandb.mode=offline"
    if _variables_are_known(settings):
        raise UserError(problem)
    console.notice(f"{problem}, unless the profile provides the key")


def _has_login(file: Path, hosts: Collection[str]) -> bool:
    try:
        return any(map(netrc.netrc(file).authenticators, hosts))
    except (OSError, ValueError, netrc.NetrcParseError):
        return False


def _check_mlflow(settings: Training, variables: Variables) -> None:
    mlflow = settings.log.mlflow
    uri = mlflow.uri_in(variables)
    setting = f"{'log.mlflow.uri' if mlflow.uri else 'MLFLOW_TRACKING_URI'}={CREDENTIALS.sub(f'{secrets.MASK}@', uri)}"
    if mlflow.mode_in(variables) == "offline":
        if mlflow.mode or _variables_are_known(settings):
            remedy = "" if mlflow.mode else "; to compare runs, set log.mlflow.uri or MLFLOW_TRACKING_URI"
            console.notice(f"MLflow logs to a store of this run's own, in {settings.run_dir / 'mlflow'}{remedy}")
    elif not uri:
        if _variables_are_known(settings):
            raise UserError("log.mlflow.mode=online: needs an address; set log.mlflow.uri or MLFLOW_TRACKING_URI")
    elif re.fullmatch(r"[\w.-]+:\d+(/.*)?", uri):
        raise UserError(f"{setting}: a server's address must begin with http:// or https://; add that")
    elif uri.startswith("sqlite:") and not re.match("sqlite:///.", uri):
        raise UserError(f"{setting}: names no file; write sqlite:///RELATIVE/PATH or sqlite:////ABSOLUTE/PATH")
    elif (folder := _local_store(uri)) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{setting}: {folder} is not a folder that you can write to; choose another place")


def _local_store(uri: str) -> Path | None:
    """Return the nearest existing path in which an SQLite or file store is kept, or None for a server."""
    if uri.startswith("sqlite:///"):
        folder = Path(uri.removeprefix("sqlite:///")).absolute().parent
    elif uri.startswith("file:"):
        folder = Path(unquote(urlsplit(uri).path)).absolute()
    elif uri and ":" not in uri and not uri.startswith("databricks"):
        folder = Path(uri).absolute()
    else:
        return None
    return next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110 - never raises
