"""The messages between the rank that runs a service and the ranks that use it. They go through torch's store."""

import json
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class State:
    """What is known about one running copy of a service."""

    epoch: int = 0  # grows whenever the service goes away or becomes ready
    ready: bool = False
    answered: int = 0  # the service has been checked since the question with this number was asked
    error: str = ""  # why it will not come back


class Board:
    """The entries about one copy of a service. `store` needs `add`, `get` and `set`."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key

    def publish(self, state: State) -> None:
        self._store.set(f"{self._key}/state", json.dumps(asdict(state)))

    def read(self) -> State:
        """Return the latest state. This waits for the first."""
        return State(**json.loads(self._store.get(f"{self._key}/state")))

    def ask(self, doubt: bool) -> int:
        """Ask for a check that the service still listens, or with `doubt` that it answers. Return the number."""
        if doubt:
            self._store.add(f"{self._key}/doubts", 1)
        return int(self._store.add(f"{self._key}/questions", 1))

    def questions(self) -> int:
        return int(self._store.add(f"{self._key}/questions", 0))

    def doubts(self) -> int:
        return int(self._store.add(f"{self._key}/doubts", 0))

    def is_first_to_report(self) -> bool:
        return int(self._store.add(f"{self._key}/reports", 1)) == 1
