"""Keeps verifiers 0.4.0 on this node. By default it uses its vendor's cloud, and installs packages for each program."""

import hashlib
import os
import socket
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1 import runtimes


class InstalledRuntime(runtimes.SubprocessRuntime):
    """Runs each program in this Python, which must already have its packages, and in a temporary folder."""

    async def start(self) -> None:
        self.workdir = Path(tempfile.mkdtemp(prefix="verifiers-"))
        self.info.id = str(self.workdir)

    async def prepare_uv_script(self, script: str | bytes, env: Any = None, *, activate: bool = True) -> list[str]:
        source = script.encode() if isinstance(script, str) else script
        path = self.workdir / f".{hashlib.sha256(source).hexdigest()}.py"
        if not path.exists():
            path.write_bytes(source)
        return [sys.executable, str(path)]


def runtime_class(config: Any) -> type[InstalledRuntime]:
    if config.type != "subprocess":
        raise ValueError(f"the task set asks for the runtime `{config.type}`; only `subprocess` is supported")
    return InstalledRuntime


def check_harness(harness: type[vf.Harness]) -> None:
    """Refuse verifiers' harnesses other than `null`. They install programs, or give the policy a shell on the node."""
    for kind in harness.__mro__:
        if kind.__module__.startswith("verifiers.v1.harnesses.") and kind.__name__ != "NullHarness":
            raise ValueError(f"the harness {kind.__name__} is not supported; use `null`, or the task set's own")


def confine(allowed_hosts: Collection[str]) -> None:
    """Replace verifiers' runtimes, and let this process's Python sockets reach only loopback and `allowed_hosts`."""
    runtimes._runtime_cls = runtime_class  # every runtime and every tunnel is chosen through this function
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("PRIME_"):
            del os.environ[name]
    allowed = {None, "localhost", "127.0.0.1", "::1", *allowed_hosts}
    allowed |= {found[4][0] for host in allowed_hosts for found in socket.getaddrinfo(host, None)}

    def refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = arguments[0]
        elif event == "socket.connect" and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if (host := host.decode() if isinstance(host, bytes) else host) not in allowed:
            message = f"the task set has tried to reach {host}; if it should, pass --allow-host {host} to the service"
            print(message, file=sys.stderr, flush=True)  # most clients report only that they could not connect
            raise PermissionError(message)

    sys.addaudithook(refuse_other_hosts)
