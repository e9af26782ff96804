"""The built-in tasks, which need no data file."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from trainer.config import BUILTIN
from trainer.core import seeds

# This system prompt also keeps a chat template from adding a long one of its own.
SYSTEM = "Answer with a number."
QUESTIONS = (
    "What is {} times {}?",
    "Multiply {} by {}.",
    "There are {} boxes with {} pens each. How many pens are there?",
)
# The schema of recipes/tools/calculator.py.
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Evaluate arithmetic.",
        "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]},
    },
}


def addition(split: str) -> list[dict[str, Any]]:
    """Return rows that ask for the sum of two numbers from 1 to 12.

    A quarter of the pairs is held out for evaluation, each in both orders.
    """
    return [
        {"system": SYSTEM, "prompt": f"What is {a} + {b}?", "answer": str(a + b)}
        for a, b in product(range(1, 13), repeat=2)
        if (seeds.derive(0, "addition", min(a, b), max(a, b)) % 4 == 0) == (split == "eval")
    ]


def multiplication(split: str) -> list[dict[str, Any]]:
    """Return rows that ask for the product of two numbers with three digits. No pair is in both splits."""
    return [{"system": SYSTEM, "prompt": question, "answer": str(a * b)} for question, a, b in _products(split)]


def calculator(split: str) -> list[dict[str, Any]]:
    """Return conversations for SFT, in which the assistant answers the questions of `multiplication` with a tool."""
    return [
        {
            "tools": [CALCULATOR],
            "messages": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": question},
                {"role": "assistant", "content": "", "tool_calls": [_call(f"{a} * {b}")]},
                {"role": "tool", "name": "calculator", "content": str(a * b)},
                {"role": "assistant", "content": str(a * b)},
            ],
        }
        for question, a, b in _products(split)
    ]


def _products(split: str) -> Iterator[tuple[str, int, int]]:
    for number in range(50) if split == "eval" else range(50, 1000):
        a, b = (100 + each for each in divmod((number + 1) * 524_287 % 900**2, 900))  # a permutation of all pairs
        yield QUESTIONS[number % len(QUESTIONS)].format(a, b), a, b


def _call(expression: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}


TASKS = {f"{BUILTIN}{task.__name__}": task for task in (addition, multiplication, calculator)}
