"""The `math` reward, and users' reward files."""

import asyncio
import sys

import pytest

from tests.support import tiny
from trainer import rewards
from trainer.core.errors import UserError

RIGHT = [
    ("7", "7"),
    ("She pays $1,200.", "1200"),
    ("So 3-10=-7.", "-7"),
    (r"It is $\frac{1}{2}$.", "0.5"),
    (r"It is $2\sqrt{2}$.", r"\sqrt{8}"),
    ("3 + 4 = 7", 7),
    ("The sum of 3 and 4 is 7.", "7"),
    (r"First \boxed{3}, then \boxed{\frac{1}{2}}. That took 9 steps.", "0.5"),
    ("#### 1,200", "1200"),
    ("#### 18\nI checked it 2 times.", "18"),
    ("#### Step 1\nAdd 9 and 9 to get 18", "18"),
    ("#### Final Answer: 18", "18"),
    ("**Answer:** 18", "18"),
    ("**Answer**: 18\nIt took 2 steps.", "18"),
    ("Answer: $18", "18"),
    ("Answer: $18.50.", "18.5"),
    ("Answer: 18 eggs in 2 days", "18"),
    ("Answer: She has 18 eggs.\nThat took 3 steps.", "18"),
    ("Answer: the total is\n18", "18"),
    ("Answer: 3/4 cups", "0.75"),
    (r"Answer: \frac{3}{4}\text{ cups}", "0.75"),
    (r"Answer: $2\sqrt{2}$", r"\sqrt{8}"),
    (r"Answer: \(\frac{1}{3}\)", r"\frac{1}{3}"),
    ("Answer:\n$$\n\\frac{1}{3}\n$$", r"\frac{1}{3}"),
    ("Answer: 2xy + 1", "1 + 2xy"),
    ("Answer: 2 + 3", "5"),
    ("Answer: (1, 2)", "(1,2)"),
    ("Answer: Yes", "Yes"),
    ("\\boxed{42}\nThat is my answer: I am sure.", "42"),
    ("\\boxed{42}\n#### 4. Check\nfine", "42"),
    ("#### 1. Setup\nSo we get 42", "42"),
    ("Answer: 2 and 3", "2, 3"),
    ("Answer: 2 sqrt(3)", r"\sqrt{12}"),
    ("Answer: -4", "-4"),
    ("Answer: 25", "025"),
    (r"Answer: 3, or rather \boxed{4}", ["5", "4"]),
]
WRONG = [
    ("", "0"),
    ("I do not know.", "7"),
    ("7 or 8", "7"),
    ("3 + 4 is", "7"),
    ("$3 + 4$", "7"),
    ("It is -7", "7"),
    ("17", "7"),
    (r"\boxed{7} Answer: 8", "7"),
    ("Answer: 18 eggs in 2 days", "2"),
    ("#### Step 1\nAdd 9 and 9 to get 18", "1"),
    ("Answer: 2xy", "2"),
    ("Answer: 2 + 3", "2"),
    ("Answer: No", "Yes"),
    ("#### 1. Setup\nSo we get 42", "1"),
    ("Answer: 2 sqrt(3)", "2"),
    ("Answer: 5 million", "5"),
    ("Answer: 5 or 6", "5"),
    ("Answer: 4", "-4"),
    (r"\boxed{", "7"),
]


@pytest.mark.parametrize(("text", "truth", "score"), [(*case, 1) for case in RIGHT] + [(*case, 0) for case in WRONG])
def test_math_compares_the_final_answer(text, truth, score):
    assert rewards.load("math")(data_source="", solution_str=text, ground_truth=truth, extra_info={}) == score


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("def compute_score(:", "is not valid Python"),
        ("def compute_scores(**arguments): pass", "did you mean compute_scores"),
        ("def compute_score(solution_str, ground_truth): pass", "does not take `data_source`"),
        ("def compute_score(tokenizer, **arguments): pass", "needs `tokenizer`"),
    ],
)
def test_a_mistake_in_a_reward_file_is_found_by_parsing(tmp_path, source, says):
    with pytest.raises(UserError, match=says):
        rewards.check(tiny.make_reward(tmp_path / "reward.py", source))


def test_checking_a_file_does_not_run_it(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom elsewhere import compute_score"
    rewards.check(tiny.make_reward(tmp_path / "reward.py", source))
    assert not (tmp_path / "ran").exists()


def test_a_snapshot_supplies_the_code_and_the_original_folder_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "reward_helper.py").write_text("VALUE = 3")
    source = "from reward_helper import VALUE\ndef compute_score(): return VALUE, __file__"
    tiny.make_reward(snapshot / "reward.py", source)
    spec = tiny.make_reward(tmp_path / "reward.py", "since broken")
    assert rewards.load(spec, snapshot)() == (3, str(tmp_path / "reward.py"))


def test_a_coroutine_keeps_its_event_loop_between_calls():
    loops = []

    async def remember():
        loops.append(asyncio.get_running_loop())
        return 1

    assert rewards.call(remember, {}) == rewards.call(remember, {}) and loops[0] is loops[1]
