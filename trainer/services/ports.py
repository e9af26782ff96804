"""Chooses the ports of services, and asks the kernel about them without connecting."""

import contextlib
import ipaddress
import random
import socket

import psutil

from trainer.core import files
from trainer.core.proxies import LOOPBACK

_claims: list[socket.socket] = []


def claim() -> int:
    """Return a free port, which no other run on this node chooses for as long as this process lives.

    It lies below the kernel's ephemeral range and below that of the ranks' own port, so that nothing else is given it
    while its service restarts.
    """
    low = int((files.read_text("/proc/sys/net/ipv4/ip_local_port_range").split() or ["0"])[0])
    low = low if low > 4096 else 32768
    while True:
        port, mark = random.SystemRandom().randrange(low // 4, low // 2), socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError):
            mark.bind(f"\0slurm-rl-port-{port}")
            if is_free(port):
                _claims.append(mark)
                return port
        mark.close()


def is_free(port: int) -> bool:
    """Return whether any server could bind the port. Connections that have just been closed still prevent that."""
    return _can_bind(port, reuse=False)


def has_listener(port: int) -> bool:
    return not _can_bind(port, reuse=True)


def is_exposed(port: int) -> bool:
    """Return whether something listens on the port beyond loopback."""
    listeners = (each.laddr for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
    return any(each and each.port == port and not ipaddress.ip_address(each.ip).is_loopback for each in listeners)


def addresses_below(pid: int) -> list[str]:
    """Return the addresses at which the descendants of a process listen."""
    found = set()
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            found |= {each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    return [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip, port in sorted(found)]


def _can_bind(port: int, reuse: bool) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        try:
            trial.bind((LOOPBACK, port))
        except OSError:
            return False
    return True
