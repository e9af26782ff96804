"""Tasks that need no file."""

from itertools import product

from trainer import seeds
from trainer.config import BUILTIN
from trainer.data.rows import Row
from trainer.errors import UserError

# It also keeps a chat template from adding a long system message of its own.
SYSTEM = {"role": "system", "content": "Answer with a number."}


def addition(split: str) -> list[Row]:
    """Sums of two numbers from 1 to 12. A quarter of the pairs is held out, in both orders."""
    return [
        Row([SYSTEM, {"role": "user", "content": f"What is {a} + {b}?"}], str(a + b), "addition", {})
        for a, b in product(range(1, 13), repeat=2)
        if (seeds.derive(0, "addition", min(a, b), max(a, b)) % 4 == 0) == (split == "eval")
    ]


TASKS = {f"{BUILTIN}addition": addition}


class Task:
    unanswered: str | None = None

    def __init__(self, spec: str, split: str) -> None:
        if spec not in TASKS:
            raise UserError(f"data.{split}={spec}: no such built-in task; choose {' or '.join(TASKS)}")
        self.fingerprint = spec
        self._rows = TASKS[spec](split)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]
