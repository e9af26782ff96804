"""Keeps a reward's processes from outliving its worker, even those that detach themselves."""

import contextlib
import os
import resource
import signal
from typing import NoReturn

import psutil

from trainer.core.signals import adopt_orphans, die_with_parent

END = signal.SIGHUP  # asks the keeper to kill everything below it


def fork_worker(private_descriptor: int) -> None:
    """Fork, and return only in the child, which becomes the worker.

    The parent stays behind as its keeper. When the worker ends, when `END` arrives or when the rank dies, the keeper
    kills all its descendants, and then ends as the worker did. It does not keep `private_descriptor` open.
    """
    awaited = {signal.SIGCHLD, END}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    adopt_orphans()
    die_with_parent(END)
    if not (worker := os.fork()):
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)
        return
    os.close(private_descriptor)
    codes: dict[int, int] = {}
    while worker not in codes and signal.sigwait(awaited) != END:
        codes = _reap()
    while _has_children() and (descendants := psutil.Process().children(recursive=True)):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        signal.sigtimedwait({signal.SIGCHLD}, 0.1)
        codes |= _reap()
    _end_with(codes[worker])


def _has_children() -> bool:
    """Ask the kernel, which is much quicker than listing the descendants when the node has many processes."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _reap() -> dict[int, int]:
    """Return the exit code of each child that has ended, by process id."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _end_with(code: int) -> NoReturn:
    """Exit with a status, or die of the signal that a negative `code` stands for."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    os._exit(code)
