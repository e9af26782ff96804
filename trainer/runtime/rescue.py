"""Brings the ranks together for a last checkpoint, after an error that may have hit only one of them.

The other ranks are then working, or waiting for the failed one in a collective. It asks them to stop and closes its
control connections, so that their next control collective fails too. A rank that waits in a collective on the GPUs
cannot be freed, and then nothing is saved.
"""

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

from trainer.core.errors import Ended
from trainer.runtime import failures
from trainer.runtime.distributed import TIMEOUT, ControlGroup
from trainer.runtime.monitor import Monitor

EXTRA_WAIT_SECONDS = 15  # beyond the time that a stop may take


Save = Callable[[], None]


class Rescue:
    """One rank's part. The ranks meet through torch's `store`, which does not depend on their collectives."""

    def __init__(self, store: Any, groups: Sequence[ControlGroup], monitor: Monitor) -> None:
        self._store, self._groups, self._monitor = store, groups, monitor

    def end(self, error: Exception, prepare: Callable[[], Save | None]) -> NoReturn:
        """Report the error, save if every rank can, and raise `Ended`.

        `prepare` returns this rank's part of the save, or None if it cannot or need not save.
        """
        echo = failures.lost_peer(error)
        code = 1 if echo and self._has_begun() else failures.report(error, self._monitor)
        if echo and not self._has_begun():
            raise Ended(code)  # another rank has died, and its share of the state with it
        try:
            save = prepare()
            if self._all_arrive(save is not None) and save:
                save()
                with contextlib.suppress(RuntimeError):  # the store goes with rank 0
                    self._meet("saved", TIMEOUT)  # the first rank to exit ends the others
        except Exception as second:
            print(f"the run could not be saved after its error: {second!r}", flush=True)
        raise Ended(code)

    def _has_begun(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return bool(self._store.add("failed", 0))
        return False

    def _all_arrive(self, able: bool) -> bool:
        if not able:
            self._store.compare_set("arrived", "", "no")
            return False
        self._store.add("failed", 1)
        self._monitor.stop_requested = True
        for group in self._groups:
            group.disconnect()
        return self._meet("arrived", timedelta(seconds=self._monitor.margin + EXTRA_WAIT_SECONDS))

    def _meet(self, key: str, timeout: timedelta) -> bool:
        """Wait for all ranks, and return whether they came in time. All get the same answer."""
        if self._store.add(f"{key}/count", 1) == self._monitor.attempt.ranks:
            self._store.compare_set(key, "", "yes")
        with contextlib.suppress(RuntimeError):
            self._store.wait([key], timeout)
        return self._store.compare_set(key, "", "no") == b"yes"
