"""Checks that a built-in reward can be earned on every row."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from launcher import console
from launcher.config.settings import Training
from trainer import rewards
from trainer.config import GYM_REWARD
from trainer.core.errors import UserError
from trainer.data import Dataset, Split
from trainer.rewards import maths, spelling
from trainer.rewards.final_answer import FORMULA, MAX_CHARACTERS, PIECE, Answer

# Ground truths that differ only in their digits have one form, and are checked once.
MAX_ROWS, MAX_FORMS, MAX_PARSED = 1_000_000, 10_000, 200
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

_checked: dict[tuple[str, Split, str], list[str]] = {}  # the notices of each data set, which a sweep's runs share


def check(settings: Training, split: Split, dataset: Dataset) -> None:
    """If a built-in reward scores this split, refuse missing ground truths, and report those that it would misread."""
    scored = settings.algorithm.rewarded if split == "train" else settings.scores
    if not scored or settings.reward not in rewards.BUILT_IN or settings.reward == GYM_REWARD:
        return
    if dataset.first_without_answer:
        raise UserError(
            f"reward={settings.reward}: needs a ground truth, but {dataset.first_without_answer} has none; "
            "add an `answer` column, set data.answer_column, or give a reward of your own"
        )
    key = (dataset.fingerprint, split, settings.data.model_dump_json())
    if key not in _checked:
        _checked[key] = list(_notices(dataset))
    for notice in _checked[key]:
        console.notice(settings.origin.explain(f"data.{split}: {notice}"))


def _notices(dataset: Dataset) -> Iterator[str]:
    """Yield one notice for each kind of problem, which names the first row that has it."""
    inspector, rows, first = Inspector(), Counter[str](), dict[str, int]()
    for index in range(len(dataset)):
        if index == MAX_ROWS or len(inspector.problems) >= MAX_FORMS:
            yield f"only the ground truths before {dataset.where(index)} were checked, to keep this command quick"
            break
        if problem := inspector.problem(dataset[index].ground_truth):
            rows[problem] += 1
            first.setdefault(problem, index)
    for problem, index in first.items():
        others = f" (and {rows[problem] - 1:,} more like it)" if rows[problem] > 1 else ""
        if problem == UNCHECKED:
            problem += (
                f", because only the first {MAX_PARSED} different formulas are"
                if inspector.parsable
                else ", because math-verify is not installed here; install it to have formulas checked before the queue"
            )
        yield f"the ground truth {dataset[index].ground_truth!r:.80} of {dataset.where(index)}{others} {problem}"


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

    def _inspect(self, text: str) -> str | None:
        for pattern, problem in DAMAGE.items():
            if re.search(pattern, text.strip(" ")):
                return problem
        answer, *others = maths.accepted_answers(text)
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
            self.parsable[form] = any(not isinstance(value, str) for value in maths.parsed(answer))
        return None if self.parsable[form] else UNPARSED
