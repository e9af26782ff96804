"""What submission finds out about tools and environments by parsing their files."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import settings, write
from trainer.core.errors import UserError
from trainer.environments.check import check, files, required_columns

STEP = "\n    def step(self, reply): ..."
SIZED = "class Game:\n    def __init__(self, size): ..." + STEP
SHOP = "class Game:\n    def buy(self, item: str): ..."
GAME = {"environment": "a.py:Game"}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("code", "values", "message"),
    [
        ("", {"environment": "a.py"}, "environment=a.py: .* give FILE.py:Class"),
        ("", {"tools": "a:f"}, "tools=a:f: .* give FILE.py:NAME"),
        ("", {"tools": "b.py:f"}, "cannot read b.py"),
        ("", {"tools": "b.yaml"}, "cannot read b.yaml"),
        ("def f(:", {"tools": "a.py:f"}, "is not valid Python"),
        ("class Games: ...", GAME, "no function or class `Game`; did you mean Games"),
        (SHOP, {"tools": "a.py:buy"}, "no function or class `buy`; it defines Game"),
        ("def Game(): ...", GAME, "is not a class"),
        (SIZED, GAME, "needs `size`; add environment_kwargs.size"),
        (SIZED, GAME | {"environment_kwargs": {"sise": 1}}, "environment_kwargs.sise=1: .* did you mean size"),
        (SIZED + "\nclass Sub(Game): ...", {"environment": "a.py:Sub"}, "needs `size`"),
        ("class Game:" + STEP, GAME | {"environment_kwargs": {"size": 1}}, "does not take it; remove it"),
        ("class Game:\n    def step(self, reply, more): ...", GAME, "`step` needs `more`"),
        (SHOP, GAME, "nothing gives a reward"),
        ("class Game:\n    replay = False\n    def get_reward(self): ...", GAME, "nor a public method"),
        (SHOP.replace(": str", ""), GAME | {"reward": "math"}, "`buy` has no type hint for `item`"),
        ("async def f(a: int, *, b=1): ...", {"tools": "a.py:f"}, "no type hint for `b`"),
        ("def f(a: int, /): ...", {"tools": "a.py:f"}, "only by position"),
        (SHOP, {"tools": "a.py:Game"}, "without verl's `execute`"),
        (SHOP + "\ndef buy(): ...", GAME | {"reward": "math", "tools": "a.py:buy"}, "second tool named `buy`"),
    ],
)
def test_a_mistake_is_named(code, values, message):
    write(Path("a.py"), code)
    with pytest.raises(UserError, match=message):
        check(settings(**values))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tools: [", "not valid YAML"),
        ("tool: []", "no list `tools`"),
        ("tools: [{class_name: Tool}]", "tool 1 has class_name=Tool"),
        ("tools: [{class_name: a.Tol}]", "did you mean Tool"),
        ("tools: [{class_name: a.Tool, config: {type: mcp}}]", "only `native`"),
        ("tools: [{class_name: a.Tool, schema: {}}]", "unknown key `schema`"),
        ("tools: [{class_name: a.Tool, config: {url: '${other}'}}]", "interpolation"),
        ("tools: [{class_name: a.Tool, tool_schema: {name: x}}]", "without `function.name`"),
    ],
)
def test_a_bad_tool_configuration_is_named(text, message):
    write(Path("a.py"), "class Tool(Base): ...")
    write(Path("a.yaml"), text)
    with pytest.raises(UserError, match=message):
        check(settings(tools="a.yaml"))


@pytest.mark.parametrize(
    "code",
    [
        "from games import Game",
        "Game = make()",
        "class Game(Imported): ...",
        "@dataclass\nclass Game:\n    size: int" + STEP,
        "class Game:\n    @remember\n    def __init__(self): ..." + STEP,
        "class Game:\n    def __init__(self, env_config, extras): ..." + STEP,
        "class Game:\n    def __init__(self, **kwargs): ...\nGame.step = play",
        "class Game(Imported):\n    def helper(self, unhinted): ...",
        "class Game: ...\nGame = wrap(Game)",
        SIZED,
    ],
)
def test_what_may_work_is_accepted_and_not_run(code):
    write(Path("a.py"), "open('ran', 'w')\n" + code)
    check(settings(**GAME, environment_kwargs={"size": 1}))
    assert not Path("ran").exists()


def test_the_files_include_those_beside_a_tool_configuration():
    write(Path("verl/own/search.py"), "class Search(Base): ...")
    write(Path("verl/tools.yaml"), "tools: [{class_name: own.search.Search}, {class_name: installed.Tool}]")
    config = settings(**GAME, tools=["a.py:f", "verl/tools.yaml"])
    assert files(config) == [Path("a.py"), Path("verl/own/search.py"), Path("verl/tools.yaml")]


def test_the_required_columns_are_those_that_only_a_row_can_give():
    write(Path("a.py"), "class Game:\n    def reset(self, word, seed, prompt, level=1, *, hint, **rest): ...")
    assert required_columns(settings(**GAME)) == {"word", "hint"}
    assert required_columns(settings(tools="a.py:f")) == set()


def test_the_check_needs_only_the_launchers_packages():
    code = "import sys, trainer.environments.check; print({'psutil', 'numpy', 'transformers'} & set(sys.modules))"
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"
