"""Checks a run's services before the run is queued."""

import ast
import difflib
import os
import re
import shutil
import sys
from pathlib import Path

from launcher import console
from launcher.checks import reward_imports
from launcher.checks.placement import shares_this_environment
from launcher.config.settings import Training
from trainer.config.services import Service, variable
from trainer.core import secrets
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.environments.specs import PYTHONS
from trainer.records import service_code, user_code
from trainer.records.service_code import SCRIPTS

INTERPRETERS = re.compile(r"python[\d.]*|(ba)?sh")
URL_VARIABLE = re.compile(r"RL_SERVICE_\w+_URL")


def check(settings: Training, *, code: bool = True) -> None:
    """Check that each service can start. Without `code`, the run has its own copy of their scripts."""
    for name, service in settings.services.items():
        key = f"services.{name}"
        if code:
            _check_scripts(settings, key, service)
        if service.container:
            _check_container(settings, key, service.container)
        else:
            _check_program(settings, key, service, code)
        if secrets.find(service.command):
            console.notice(
                f"{key}.command: holds a secret, which every user of the node can see while it runs; pass it in a "
                f"variable, under {key}.env"
            )
    if code and settings.services:
        _check_variables(settings)


def _check_scripts(settings: Training, key: str, service: Service) -> None:
    if not os.path.isdir(service.folder):  # noqa: PTH112 - it raises no error for a strange name
        raise UserError(f"{key}.folder={service.folder}: is not a folder; check the path")
    program, *arguments = service.command
    first = next((word for word in arguments if word != "-u"), "")
    script = first if INTERPRETERS.fullmatch(Path(program).name) and not first.startswith("-") else ""
    for word in filter(None, [script, *service_code.outside(service), *[program] * program.endswith(SCRIPTS)]):
        path, in_image = service_code.located(service, word), service.container and word.startswith("/")
        if not (os.path.exists(path) or in_image or (word == program and "/" not in word)):  # noqa: PTH110
            near = difflib.get_close_matches(word, [each.name for each in Path(service.folder).glob("*")], 1, 0.8)
            remedy = f"did you mean {near[0]}?" if near else "check the path"
            raise UserError(f"{key}.command: there is no file {path}; {remedy}")
    if program in PYTHONS and script.endswith(".py") and not (service.python or service.container):
        file = service_code.located(service, script)
        try:
            ast.parse(file.read_bytes())
        except (SyntaxError, ValueError, OSError) as error:
            raise UserError(f"{key}.command: {file} is not valid Python ({error}); fix it") from None
        try:
            reward_imports.check(settings, file, f"service={key}")
        except UserError as error:
            problem = str(error).removeprefix("service=").replace("set cluster.python", f"set {key}.python")
            raise UserError(problem) from None


def _check_program(settings: Training, key: str, service: Service, code: bool) -> None:
    cluster, program = settings.cluster, service.command[0]
    python = service.python or cluster.python or sys.executable
    path = os.pathsep.join([python.rpartition("/")[0], service.env.get("PATH") or cluster.env.get("PATH") or _path()])
    if service.python and not shutil.which(service.python, path=path):
        _missing(settings, f"{key}.python={service.python}: is not a program that can be run", "check the path")
    if program in PYTHONS or (not code and "/" in program and not program.startswith("/")):
        return
    if not shutil.which(service_code.located(service, program) if "/" in program else program, path=path):
        remedy = f"install it beside {python}, set {key}.python, or give its path"
        if service_code.located(service, program).is_file():
            remedy = f"write [python, {program}]" if program.endswith(".py") else "make it executable, and write ./NAME"
        elif " " in program:
            remedy = "give each word of the command as an item of its own"
        _missing(settings, f"{key}.command: `{program}` is not a program that can be run", remedy)


def _path() -> str:
    return os.environ.get("PATH", os.defpath)


def _check_container(settings: Training, key: str, image: str) -> None:
    if settings.cluster.container.image:
        raise UserError(
            f"{key}.container={image}: the ranks run in cluster.container.image, where they cannot start another "
            f"container; put the service's Python into that image or mount it, and set {key}.python"
        )
    if "://" not in image and not os.path.exists(image):  # noqa: PTH110 - no error without access
        raise UserError(f"{key}.container={image}: there is no such file; give an Apptainer image that the nodes see")
    if not any(shutil.which(name, path=settings.cluster.env.get("PATH")) for name in ("apptainer", "singularity")):
        _missing(settings, f"{key}.container={image}: there is no apptainer", "load it in cluster.modules")


def _missing(settings: Training, problem: str, remedy: str) -> None:
    """Refuse a program that this machine lacks, unless the nodes may have other programs."""
    if shares_this_environment(settings) and reward_imports.nodes_use_this_python(settings):
        raise UserError(f"{problem}; {remedy}")
    console.notice(f"{problem} on this machine; unless the nodes have it, {remedy}")


def _check_variables(settings: Training) -> None:
    """Name a variable that the user's code reads and no service sets, and services that no code can call."""
    files = {each.file for each in user_code.named(settings) if each.folder.key != "services"}
    known = {*map(variable, settings.services), *settings.cluster.env}
    if not files:
        console.notice("services: the run has no reward, environment, tool or agent of your own that could call them")
    for file in sorted(filter(Path.is_file, files)):
        for name in sorted(set(URL_VARIABLE.findall(file.read_text(errors="replace"))) - known - set(os.environ)):
            console.notice(f"{file} names {name}, which no service sets; {suggest(name, known) or 'check the name'}")
