"""Each shipped recipe trains two steps in its shrunken form."""

import pytest

from tests.support.cluster import User
from tests.support.examples import EXAMPLES
from tests.support.launcher import LIBRARY

EVERYDAY = ("dapo-qwen3-235b-lora", "sft-llama3.1-8b")
RECIPES = [name for name in LIBRARY if name not in EXAMPLES]


@pytest.mark.parametrize("recipe", [pytest.param(n, marks=() if n in EVERYDAY else pytest.mark.full) for n in RECIPES])
def test_it_trains_two_steps(tmp_path, recipe):
    rows = User(tmp_path).submit(f"recipe={recipe}", "--tiny", "--wait").metrics()[-2:]
    assert [(row["step"], row["train/grad_norm"] > 0) for row in rows] == [(1, True), (2, True)]
    assert all(row.get("train/prob_error", 1) < 1.001 for row in rows)
