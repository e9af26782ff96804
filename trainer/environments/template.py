"""The template process, which imports the users' files once and forks a process for each episode.

`main` takes the descriptor of its socket from the command line. The rank's stop signals stay blocked here.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from trainer.core.errors import UserError
from trainer.environments.episode import Episode, UserCode, seed_generators
from trainer.environments.requests import FORK, ORDER, Plan
from trainer.rewards import faults, keeper
from trainer.rewards.faults import Fault


class Template:
    """Carries out the rank's orders, and reports each episode's process that has ended as `(number, exit code)`.

    In place of an exit code, it reports the OSError if the process could not be forked.
    """

    def __init__(self, connection: Connection, plan: Plan, code: UserCode) -> None:
        self._connection, self._plan, self._code = connection, plan, code
        self._orders = socket.socket(fileno=os.dup(connection.fileno()))
        self._woken, self._wake = socket.socketpair()
        self._keepers: dict[int, int] = {}  # process ids, by the number that the rank has given

    def serve(self) -> None:
        self._orders.setblocking(True)  # a user's file may have set a default timeout
        self._wake.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.set_wakeup_fd(self._wake.fileno(), warn_on_full_buffer=False)
        gc.freeze()  # a collection in a child would otherwise copy every inherited page
        while True:
            readable, _, _ = select.select([self._orders, self._woken], [], [])
            if self._woken in readable:
                self._woken.recv(4096)
                self._reap()
            if self._orders in readable:
                message, descriptors, _, _ = socket.recv_fds(self._orders, ORDER.size, 1)
                if not message:
                    return
                order, number = ORDER.unpack(message)
                if order == FORK:
                    self._fork(number, descriptors[0])
                elif number in self._keepers:
                    os.kill(self._keepers[number], keeper.END)

    def _fork(self, number: int, descriptor: int) -> None:
        try:
            self._keepers[number] = os.fork() or self._play(descriptor)
        except OSError as error:
            self._connection.send((number, error))
        os.close(descriptor)

    def _play(self, descriptor: int) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for inherited in (self._connection, self._orders, self._woken, self._wake):
                inherited.close()
            os.set_inheritable(descriptor, False)
            keeper.fork_worker(descriptor)
            Episode(self._plan, self._code).serve(Connection(descriptor))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        numbers = {pid: number for number, pid in self._keepers.items()}
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (number := numbers.get(ended[0])) is not None:
                    del self._keepers[number]
                    self._connection.send((number, os.waitstatus_to_exitcode(ended[1])))


def serve(connection: Connection) -> None:
    """Receive the plan, answer with the description or a fault, and then take orders."""
    plan = connection.recv()
    importlib.import_module("numpy.random")  # so that it is seeded even if a function imports it only when it is called
    seed_generators(0)  # what a file draws while it is imported must be the same after a resume
    try:
        code = UserCode(plan)
    except UserError as error:
        connection.send(Fault(str(error), faults.cause_of(error)))
        return
    connection.send(code.description)
    Template(connection, plan, code).serve()


def main() -> None:
    descriptor = int(sys.argv[1])
    keeper.fork_worker(descriptor)
    os.set_inheritable(descriptor, False)
    faulthandler.enable()
    with contextlib.suppress(EOFError, ConnectionError):  # the rank has ended
        serve(Connection(descriptor))
    os._exit(0)  # without waiting for threads that a user's file has started
