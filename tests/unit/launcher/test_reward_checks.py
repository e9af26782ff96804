"""What is found out about a reward file before the queue."""

import json

import pytest

RUN = ("recipe=r.yaml", "reward=grading/score.py", "cluster.device=cpu")
FUNCTION = "\ndef compute_score(**arguments):\n    return 1\n"


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"score.py": "import os, yaml\nfrom absent_package.utils import grade"}, "score.py:2"),
        (
            {"score.py": "import lib", "lib/__init__.py": "from . import a", "lib/a.py": "import absent_package"},
            "a.py:1",
        ),
    ],
)
def test_a_package_that_the_nodes_lack_is_refused(user, files, place):
    for name, source in files.items():
        user.write(f"grading/{name}", source + FUNCTION)
    assert f"{place} imports `absent_package`, which" in user.refused(*RUN)


@pytest.mark.parametrize(
    ("source", "setting", "noticed"),
    [
        ("try:\n    import absent_package\nexcept ImportError:\n    pass", "seed=0", False),
        ("import absent_package", "cluster.setup=source env/bin/activate", False),
        ("import absent_package", "cluster.env.PYTHONPATH=extra", False),
        ("import sys\nsys.path.append('/extra')\nimport absent_package", "seed=0", True),
        ("def rarely():\n    import absent_package", "seed=0", True),
    ],
)
def test_an_import_that_may_work_or_never_run_is_not_refused(user, source, setting, noticed):
    user.write("grading/score.py", source + FUNCTION)
    user.write("extra/absent_package.py", "")
    assert ("imports `absent_package`" in user("submit", "--dry-run", *RUN, setting).stderr) == noticed


def test_a_special_token_that_the_reward_names_and_would_not_get_is_noticed(user):
    tokens = [{"content": token, "special": True} for token in ("<|call|>", "<|pad|>", "<think>", "</think>")]
    user.write("model/tokenizer.json", json.dumps({"added_tokens": tokens}))
    user.write("grading/score.py", r"PATTERN = r'</think>.*<\|call\|>'" + FUNCTION)
    assert "names <|call|>, but such special tokens are removed" in user("submit", "--dry-run", *RUN).stderr
    assert "special tokens" not in user("submit", "--dry-run", *RUN, "reward_special_tokens=true").stderr
