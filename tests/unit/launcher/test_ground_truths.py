"""Ground truths that the built-in rewards would misread are reported before the queue."""

import json
import subprocess
import sys

from launcher.checks.ground_truths import MAX_FORMS

GOOD = [7, 2.5e-05, "3e-5", "0.00003 (metres)", "1,200", True, "Yes", "B", ["5", 4], r"\sqrt{18}", "2, 5", "It is 4."]
GOOD += ["30°C", "5 oz", "2 xy"]
# A ground truth, and what its notice says.
BAD = [
    ("\frac{1}{2}", "has a control character"),
    ("02-Jan", "looks like a date"),
    ("1.23457E+11", "a spreadsheet has rounded"),
    ("1,00,000", "is not read as one number"),
    ("5 Wb", "may be read as variables"),
    ("#DIV/0!", "stands for a missing value"),
    ("2,5", "may be a decimal or a list"),
    ({"value": 3}, "is not a number or text"),
    ("She has 18 eggs in 2 boxes.", "a sentence with several numbers"),
    ([""], "has no final answer"),
    ("all numbers except 2", "only by the same words"),
    (r"\frac{1}{2", "cannot be parsed"),
]


def write(user, truths):
    rows = [json.dumps({"prompt": f"q{number}", "answer": truth}) for number, truth in enumerate(truths)]
    user.write("data.jsonl", "\n".join(rows))


def notices(user, *arguments):
    said = user("submit", "--dry-run", "recipe=r.yaml", *arguments).stderr
    return [line for line in said.splitlines() if "ground truth" in line]


def test_each_kind_of_bad_ground_truth_is_reported_with_its_line(user):
    write(user, GOOD + [truth for truth, _ in BAD])
    for line, (notice, (truth, says)) in enumerate(zip(notices(user), BAD, strict=True), len(GOOD) + 1):
        assert f"{truth!r} of " in notice and f"data.jsonl:{line} " in notice and says in notice


def test_rows_with_the_same_problem_share_a_notice(user):
    write(user, [1, "2 \times 3", 2, "\text{yes}", [5, "\beta"]])
    (notice,) = notices(user)
    assert "data.jsonl:2 (and 2 more like it)" in notice


def test_separators_and_labelled_options_are_reported(user):
    write(user, ["1.234.567", "1'234", "A: 5", "B) 5", "(C) 5", "1.234"])
    separators, labels = notices(user)
    assert "data.jsonl:1 (and 1 more like it) is not read as one number" in separators
    assert "data.jsonl:3 (and 2 more like it) is earned only by the same words" in labels


def test_a_decimal_comma_in_a_csv_file_is_reported(user):
    user.write("excel.csv", "prompt;answer\nWhat is half of 5?;2,5\n")
    (notice,) = notices(user, "data.train=excel.csv")
    assert "excel.csv:2 may be a decimal" in notice


def test_the_ground_truths_of_a_users_reward_are_left_alone(user):
    write(user, [truth for truth, _ in BAD])
    user.write("reward.py", "def compute_score(**arguments): return 1")
    assert not notices(user, "reward=reward.py")


def test_formulas_that_differ_only_in_their_digits_do_not_use_up_the_limit(user):
    write(user, [*(rf"\sqrt{{{number}}}" for number in range(MAX_FORMS + 1)), "3 +"])
    (notice,) = notices(user)
    assert f"data.jsonl:{MAX_FORMS + 2} cannot be parsed" in notice


def test_without_math_verify_only_the_formulas_are_left_unchecked(user):
    write(user, [7, 2.5e-05, "18 eggs", "Yes", "#N/A", r"\sqrt{18}"])
    code = "import sys; sys.modules['math_verify'] = None; from launcher.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "submit", "--dry-run", "recipe=r.yaml"], capture_output=True)
    missing, unchecked = (line for line in done.stderr.decode().splitlines() if "ground truth" in line)
    assert done.returncode == 0 and "data.jsonl:5 stands for" in missing
    assert "data.jsonl:6 was not parsed, because math-verify is not installed" in unchecked
