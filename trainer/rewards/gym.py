"""The reward `reasoning_gym`, which has a puzzle's own generator score the answer."""

import ast
import functools
import json
import re
import sys
import warnings
from typing import Any

from trainer.config import GYM_REWARD
from trainer.config.entries import INSTALL_GYM
from trainer.core.errors import UserError
from trainer.rewards.reasoning import after_reasoning

ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# These give the answer to sympy's parser, which runs it as Python. They get only answers that are plain formulas.
PARSING = ("countdown", "puzzle24", "simple_integration", "intermediate_integration", "polynomial_multiplication")
FUNCTIONS = "a?(?:sin|cos|tan|cot|sec|csc)h?|arc(?:sin|cos|tan)|exp|log|ln|sqrt|cbrt|[Aa]bs|pi"
FORMULA = re.compile(rf"(?:[\s+*/^(),-]|\d++\.?+\d*+|\.\d++|(?:{FUNCTIONS}|[A-Za-z])(?![A-Za-z.]))*+", re.ASCII)


def library() -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            import reasoning_gym
    except ImportError as error:
        raise UserError(f"reward=reasoning_gym: {sys.executable} cannot import it ({error}); {INSTALL_GYM}") from None
    return reasoning_gym


def gym_reward(solution_str: str, extra_info: dict[str, Any], **unused: Any) -> dict[str, float]:
    """Score the last `<answer>` after the reasoning. Many scorers give partial credit, so only 1 counts as correct."""
    puzzle, answers = json.loads(extra_info[GYM_REWARD]), ANSWER.findall(after_reasoning(solution_str) or "")
    score = 0.0
    if answers and (puzzle["generator"] not in PARSING or FORMULA.fullmatch(answers[-1])):
        generator = _generator(puzzle["generator"], json.dumps(puzzle["arguments"]))
        score = float(generator.score_answer(answers[-1].strip(), puzzle["item"]))
    return {"score": score, "acc": float(score >= 1), "format": float(bool(answers))}


@functools.cache
def _generator(name: str, arguments: str) -> Any:
    generator = library().create_dataset(name, size=1, seed=0, **json.loads(arguments))
    # These scorers pass the answer to `eval`, where they only mean to read a list.
    if name in ("n_queens", "binary_matrix", "spiral_matrix", "string_insertion"):
        vars(sys.modules[type(generator).__module__])["eval"] = ast.literal_eval
    return generator
