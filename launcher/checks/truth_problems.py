"""Finds what would keep the `math` reward from being earned for a ground truth."""

import importlib.util
import re
from typing import Any

from trainer.rewards import comparison, spelling
from trainer.rewards.final_answer import FORMULA, MAX_CHARACTERS, PIECE, Answer

MAX_PARSED = 200
# Ground truths that differ only in their digits have one form, and are checked once.
DIGITS = str.maketrans("023456789", "111111111")
PLAIN_NUMBER = re.compile(rf"-?{spelling.VALUE}", re.ASCII)
LABELLED = re.compile(r"\(?[A-E][):.](?: +\S|\d)")  # an option's letter with its value
WITH_LETTERS = re.compile(rf"-?{spelling.VALUE} (?![a-dxyz]+\b)[^\W\d_]{{2,}}")

MONTH = "(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
# Patterns of damaged text. Each has what is wrong with the ground truth, and the remedy.
DAMAGE = {
    r"[\x00-\x08\x0b\x0c\x0e-\x1f]|\t(?:imes|ext|heta|an\b|frac|riangle)|\r(?:ight|ho|floor|ceil)|\n(?:eq?|u)\b": (
        "has a control character where LaTeX has a backslash; double the backslashes in the file's JSON"
    ),
    rf"(?i)^(?:(?:\d{{4}}([-/])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{4}}|\d\d?/\d\d?/\d\d)(?:[ T][\d:]+)?"
    rf"|\d\d?(?:-|\. ?){MONTH}(?:-\d+)?|{MONTH}-\d\d?)$": (
        "looks like a date, which a spreadsheet makes of a fraction such as 1/2; export the column as text"
    ),
    r"^-?\d[.,]\d{5}E\+\d\d$": "looks like a long number that a spreadsheet has rounded; export the column as text",
    r"^-?\d\d?(?:,\d\d)+,\d{3}$|^-?\d+(?:[_'\u2019]\d{3})+(?:\.\d+)?$|^-?\d+(?:\.\d{3}){2,}(?:\s\D*)?$": (
        "is not read as one number; write it without separators"
    ),
    r"(?i)^(?:#[a-z/0]+[!?]?|#+|nan|null|n/a|[-?]+)$": "stands for a missing value; give the answer, or remove the row",
}
AMBIGUOUS = "may be a decimal or a list, so both earn the reward; write a decimal as 2.5 and a list as 2, 5"
OBJECT = "is not a number or text; select one field with data.answer_column, or give a reward of your own"
EMPTY = "has no final answer; give one, or remove the row"
WORDY = r"is earned only by the same words; give just the value, or put it in \boxed{}"
PROSE = r"is a sentence with several numbers, of which math-verify picks one; put the answer in \boxed{}"
UNPARSED = "cannot be parsed by math-verify, so only the same spelling earns the reward; write it in plain LaTeX"
LETTERS = r"ends in letters that may be read as variables; if they are a unit, remove it or put it in \text{}"
UNCHECKED = "was not parsed"


class Inspector:
    """Finds what is wrong with a ground truth, and remembers the result for its form."""

    def __init__(self) -> None:
        self.problems: dict[str, str | None] = {}
        self.parsable: dict[str, bool] = {}
        self._limit = MAX_PARSED if importlib.util.find_spec("math_verify") else 0

    def problem(self, truth: Any) -> str | None:
        if isinstance(truth, list):
            return next(filter(None, map(self.problem, truth)), None) if truth else EMPTY
        if not isinstance(truth, str | int | float):
            return EMPTY if truth is None else OBJECT
        form = str(truth).translate(DIGITS)
        if form not in self.problems:
            self.problems[form] = self._inspect(str(truth))
        return self.problems[form]

    def explain(self, problem: str) -> str:
        """Return the words of a notice about a problem that this inspector has found."""
        if problem != UNCHECKED:
            return problem
        if self.parsable:
            return f"{problem}, because only the first {MAX_PARSED} different formulas are"
        remedy = "install it to have formulas checked before the queue"
        return f"{problem}, because math-verify is not installed here; {remedy}"

    def _inspect(self, text: str) -> str | None:
        for pattern, problem in DAMAGE.items():
            if re.search(pattern, text.strip(" ")):
                return problem
        answer, *others = comparison.accepted_answers(text)
        if others:
            return AMBIGUOUS
        if answer.prose:
            several = len(PIECE.findall(answer.prose)) > 1 and not FORMULA.search(answer.prose)
            return PROSE if several else self._parse(answer)
        formula = ", ".join(answer.formulas)
        if not formula.strip("$ "):
            return EMPTY
        if len(formula) > MAX_CHARACTERS:
            return WORDY
        if len(re.findall(r"(?<!\\)\{", formula)) != len(re.findall(r"(?<!\\)\}", formula)):
            return UNPARSED
        latex = spelling.readings(formula)[0]
        words = re.findall(r"(?<![^\s(])(?!and\b|[a-dxyz]+\b)[^\W\d_]{3,}(?=[\s.,:]|$)", re.sub(r"\{.*\}", "", latex))
        if len(words) > 4 or (words and re.search(r"\d", latex)) or LABELLED.match(latex):
            return WORDY
        if WITH_LETTERS.fullmatch(latex):
            return LETTERS
        return None if PLAIN_NUMBER.fullmatch(latex) or latex.replace(" ", "").isalpha() else self._parse(answer)

    def _parse(self, answer: Answer) -> str | None:
        form = re.sub("[0-9]+", "1", repr(answer))
        if form not in self.parsable:
            if len(self.parsable) == self._limit:
                return UNCHECKED
            self.parsable[form] = any(not isinstance(value, str) for value in comparison.parsed(answer))
        return None if self.parsable[form] else UNPARSED
