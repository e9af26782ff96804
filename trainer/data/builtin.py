"""Tasks that need no file."""

from itertools import product
from typing import Any

from trainer.config import BUILTIN
from trainer.core import seeds

# It also keeps a chat template from adding a long system message of its own.
SYSTEM = "Answer with a number."


def addition(split: str) -> list[dict[str, Any]]:
    """Sums of two numbers from 1 to 12. A quarter of the pairs is held out, in both orders."""
    return [
        {"system": SYSTEM, "prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        for a, b in product(range(1, 13), repeat=2)
        if (seeds.derive(0, "addition", min(a, b), max(a, b)) % 4 == 0) == (split == "eval")
    ]


TASKS = {f"{BUILTIN}addition": addition}
