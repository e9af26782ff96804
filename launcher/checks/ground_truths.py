"""Checks that a built-in reward can be earned on every row."""

from collections import Counter
from collections.abc import Iterator

from launcher import console
from launcher.config.settings import Training
from trainer import rewards
from trainer.config import GYM_REWARD
from trainer.core.errors import UserError
from trainer.data import Dataset, Split

MAX_ROWS, MAX_FORMS = 1_000_000, 10_000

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


def _is_whole(truth: object) -> bool:
    """Return whether a ground truth is a whole number of a common size, which nothing can misread."""
    return len(text := str(truth)) < 20 and text.isascii() and text.isdecimal()


def _notices(dataset: Dataset) -> Iterator[str]:
    """Yield one notice for each kind of problem, which names the first row that has it."""
    if len(dataset) <= MAX_ROWS and all(_is_whole(dataset[index].ground_truth) for index in range(len(dataset))):
        return
    from launcher.checks.truth_problems import Inspector  # its parsers are slow to compile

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
        problem = inspector.explain(problem)
        yield f"the ground truth {dataset[index].ground_truth!r:.80} of {dataset.where(index)}{others} {problem}"
