"""The built-in tasks, which need no data file."""

from itertools import product
from typing import Any

from trainer.config import BUILTIN
from trainer.core import seeds

# This system prompt also keeps a chat template from adding a long one of its own.
SYSTEM = "Answer with a number."


def addition(split: str) -> list[dict[str, Any]]:
    """Return rows that ask for the sum of two numbers from 1 to 12.

    A quarter of the pairs is held out for evaluation, each in both orders.
    """
    return [
        {"system": SYSTEM, "prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        for a, b in product(range(1, 13), repeat=2)
        if (seeds.derive(0, "addition", min(a, b), max(a, b)) % 4 == 0) == (split == "eval")
    ]


TASKS = {f"{BUILTIN}addition": addition}
