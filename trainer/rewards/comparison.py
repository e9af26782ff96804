"""Decides whether a final answer equals a ground truth. math-verify parses and compares the formulas."""

import functools
import itertools
import re
from decimal import Decimal
from typing import Any

from trainer.rewards import final_answer, spelling
from trainer.rewards.final_answer import MAX_CHARACTERS, Answer
from trainer.rewards.reasoning import SPECIAL_TOKEN, after_reasoning

PLAIN_NUMBER = re.compile(rf"-?{spelling.NUMBER}(?:\\times10\^\{{[+-]?\d+\}})?")
MAX_NESTING = 16  # of brackets, which take math-verify's parser seconds if they are deep
SMALL = 1e-3  # below this, six decimal places say too little about a number


def accepted_answers(ground_truth: Any) -> list[Answer]:
    """Return the answers that a ground truth stands for. One that is a worked solution stands for its final answer."""
    if isinstance(ground_truth, list):
        return [answer for entry in ground_truth for answer in accepted_answers(entry)]
    text = reply_of(str(ground_truth)).strip()
    if (decimal := spelling.with_decimal_point(text)) != text:  # `2,5` may also be a list of two numbers
        return [Answer((decimal,)), Answer((text,))]
    if answer := final_answer.marked(text):
        return [answer]
    return [final_answer.in_prose(text) if final_answer.is_prose(text) else Answer((text,))]


@functools.lru_cache(maxsize=256)
def parsed(answer: Answer) -> list[Any]:
    """Return each reading of `answer` as a SymPy object, and as the text that math-verify falls back on."""
    from math_verify import parse

    formulas = "".join(answer.formulas)
    if len(formulas) > MAX_CHARACTERS or _nesting(answer.prose or formulas) > MAX_NESTING:
        return []
    if answer.prose:
        return parse(answer.prose)
    readings = [spelling.readings(formula) for formula in answer.formulas]
    texts = dict.fromkeys(", ".join(each[choice] for each in readings) for choice in (0, -1))
    return [value for text in texts for value in parse(rf"\boxed{{{text}}}", extraction_mode="first_match")]


def reply_of(response: str) -> str:
    """Return the text after the reasoning, without special tokens."""
    text = SPECIAL_TOKEN.sub("", (after_reasoning(response) or "").rpartition("<|message|>")[2])
    return text.replace("\f", r"\f").replace("\b", r"\b")  # what JSON makes of `\frac` and `\binom`


def _nesting(text: str) -> int:
    return max(itertools.accumulate((each in "([{") - (each in ")]}") for each in text), default=0)


def is_number(truth: Answer) -> bool:
    return len(truth.formulas) == 1 and bool(PLAIN_NUMBER.fullmatch(spelling.readings(truth.formulas[0][:100])[0]))


def is_right(answer: Answer, truths: list[Answer]) -> bool:
    """Return whether `answer` equals one of `truths` or lists them all, or else each of its boxes is right."""
    if len(truths) > 1:
        truths = [*truths, Answer(tuple(formula for truth in truths for formula in truth.formulas))]
    if any(_same_words(truth, answer) for truth in truths):
        return True
    if any(_same_value(truth, answer) and not _other_unit(truth, answer) for truth in truths):
        return True
    return len(answer.formulas) > 1 and all(is_right(Answer((each,)), truths) for each in answer.formulas)


def _same_value(truth: Answer, answer: Answer) -> bool:
    return any(_equal(a, b) for b in parsed(answer) for a in parsed(truth))


def _other_unit(truth: Answer, answer: Answer) -> bool:
    """Return whether both end in symbols that differ, like `4 V` and `4 A`. Units or variables, they must agree."""
    first, second = (spelling.unit_symbols(each.formulas[-1]) if each.formulas else "" for each in (truth, answer))
    if not (first and second) or first == second:
        return False
    return not _same_value(Answer((f"({first})",)), Answer((f"({second})",)))  # `m/s` is `m s^{-1}`


def _same_words(truth: Answer, answer: Answer) -> bool:
    r"""Return whether the two are the same text, like `True` and `\text{true}`, which math-verify tells apart."""
    first, second = (
        re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r" \1 ", ", ".join(each.formulas)).lower().rstrip(". ").split()
        for each in (truth, answer)
    )
    return bool(first) and first == second


def _equal(truth: Any, answer: Any) -> bool:
    from math_verify import verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    try:
        verdict = timeout(5)(_equal_numbers)(truth, answer)
    except (TimeoutException, OverflowError, MemoryError):
        return False
    except Exception:  # SymPy raises errors of many kinds for what it cannot evaluate
        verdict = None
    return verify(truth, answer) if verdict is None else verdict


def _equal_numbers(truth: Any, answer: Any) -> bool | None:
    """Compare two real numbers by their values, or return None to leave the verdict to math-verify.

    math-verify finds all very small numbers equal, and its rounding tells some equal decimals apart.
    """
    from sympy import Eq, Expr, Float, Rational, UnevaluatedExpr  # type: ignore[import-untyped]

    pair = [truth, answer.rhs if isinstance(answer, Eq) else answer]
    # A percentage holds an UnevaluatedExpr.
    if not all(isinstance(each, Expr) and each.is_number and not each.has(UnevaluatedExpr) for each in pair):
        return None
    a, b = (each.xreplace({x: Rational(str(x)) for x in each.atoms(Float)}).evalf(50) for each in pair)
    if not (a.is_Number and b.is_Number and a.is_finite and b.is_finite):
        return None
    if decimals := [value for each, value in zip(pair, (a, b), strict=True) if each.has(Float)]:
        if abs(a - b) > 5e-7 or abs(a) >= SMALL:
            return bool(abs(a - b) <= 5e-7)
        # A small decimal may be rounded, but each digit that it gives must be right.
        given = min(len(Decimal(str(value.evalf(15))).normalize().as_tuple().digits) for value in decimals)
        last_place = Decimal(str(a)).adjusted() + 1 - min(max(given, 3), 6)
        return bool(abs(a - b) <= Rational(10) ** last_place / 2) if a else not b
    return False if abs(a - b) > 1e-15 * abs(a) + 1e-100 else None
