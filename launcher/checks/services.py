"""Checks a run's services before the run is queued."""

import os
import re
import shutil
from pathlib import Path

from launcher import console
from launcher.checks import commands, vllm_service
from launcher.config.settings import Training
from trainer.config.commands import PORT, is_code
from trainer.config.services import Service, variable
from trainer.core import secrets
from trainer.core.errors import UserError
from trainer.core.schema import suggest
from trainer.records import service_code, user_code

URL_VARIABLE = re.compile(r"RL_SERVICE_\w+_URL")
IGNORE_PORT = ("vllm", "uvicorn")  # common servers that do not read $PORT


def check(settings: Training, *, code: bool = True) -> None:
    """Check that each service can start. Without `code`, the run has its own copy of their scripts."""
    for name, service in settings.services.items():
        key, folder, program = f"services.{name}", Path(service.folder), service.command[0]
        command = commands.Command(
            f"{key}.command",
            service.command,
            folder,
            owner="service",
            python_key=f"{key}.python",
            python=service.python,
            env=service.env,
            in_image=bool(service.container),
        )
        if code and not os.path.isdir(folder):  # noqa: PTH112 - it raises no error for a strange name
            raise UserError(f"{key}.folder={folder}: is not a folder; check the path")
        if code:
            commands.check_scripts(settings, command, service_code.outside(service))
        if service.container:
            _check_container(settings, key, service.container)
        elif code or "/" not in program or program.startswith("/"):
            commands.check_program(settings, command)
        _check_port(key, service)
        vllm_service.check(settings, key, service)
        if secrets.find(service.command):
            console.notice(
                f"{key}.command: holds a secret, which every user of the node can see while it runs; pass it in a "
                f"variable, under {key}.env"
            )
    if code:
        _check_variables(settings)


def _check_port(key: str, service: Service) -> None:
    """Refuse a command that would listen on a port of its own, for which the job would wait until `start_minutes`."""
    words = service.command
    if any(PORT in text for text in (*words, *service.env.values())):
        return
    arguments = " ".join(word for place, word in enumerate(words) if not is_code(words, place))
    if fixed := re.search(r" --port[= ](\d+)( |$)", arguments):
        raise UserError(
            f"{key}.command: has the port {fixed[1]}, but the job chooses a free one; write '--port={PORT}'"
        )
    if (program := words[2] if words[1:2] == ["-m"] and words[2:] else Path(words[0]).name) in IGNORE_PORT:
        raise UserError(
            f"{key}.command: {program} would not listen on the port that the job chooses; add '--port={PORT}'"
        )


def _check_container(settings: Training, key: str, image: str) -> None:
    if settings.cluster.container.image:
        raise UserError(
            f"{key}.container={image}: the ranks run in cluster.container.image, where they cannot start another "
            f"container; put the service's Python into that image or mount it, and set {key}.python"
        )
    if "://" not in image and not os.path.exists(image):  # noqa: PTH110 - no error without access
        raise UserError(f"{key}.container={image}: there is no such file; give an Apptainer image that the nodes see")
    if not any(shutil.which(name, path=settings.cluster.env.get("PATH")) for name in ("apptainer", "singularity")):
        commands.missing(settings, f"{key}.container={image}: there is no apptainer", "load it in cluster.modules")


def _check_variables(settings: Training) -> None:
    """Name a variable that the user's code reads and no service sets, and services that no code can call."""
    callers = [each for each in user_code.named(settings) if each.folder.key != "services"]
    known = {*map(variable, settings.services), *settings.cluster.env}
    if settings.services and not callers:
        console.notice("services: the run has no reward, environment, tool or agent of your own that could call them")
    # Code that is given a URL may name the variable only as its default.
    files = {each.file for each in callers if "://" not in str(each.arguments)}
    for file in sorted(file for file in files if os.access(file, os.R_OK) and file.is_file()):
        for name in sorted(set(URL_VARIABLE.findall(file.read_text(errors="replace"))) - known - set(os.environ)):
            remedy = suggest(name, known) or "check the name, or add that service under `services`"
            console.notice(f"{file} names {name}, which no service sets; {remedy}")
