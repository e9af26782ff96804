"""Each shape of tool and environment that users may write, run in real processes."""

import contextlib
import enum
import json
import re
import shutil
from pathlib import Path
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from tests.support.environments import WAIT_SECONDS, begin, fault_of, row, running, settings, use, write
from trainer.core.errors import UserError
from trainer.environments.check import check, files
from trainer.environments.pool import EnvironmentPool
from trainer.environments.protocol import StepResult, ToolCall
from trainer.environments.schemas import tool_schema
from trainer.rewards import Score

PAGE = Path(__file__).parents[3] / "docs/tools-and-environments.md"


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def user(text):
    return [{"role": "user", "content": text}]


class Unit(enum.Enum):
    METRE = "m"
    FOOT = "ft"


def everything(
    a: "int",
    b: list[dict[str, float]],
    c: tuple[int, str] | None,
    d: Literal["x", 1],
    e: Unit,
    f: str | int | None = None,
    g: list[int] | str = "",
    h: Any = None,
    i: str = "tea",
) -> dict:
    """Do everything.

    In two paragraphs.

    Args:
        a (int): The first,
            note: over two lines.
        b: A list.

        c: A pair.
        d: A literal.
        e: A unit.
        f: A union.
        g: Another.
        h: Anything.
        i: A drink (choices: ["tea", "coffee"])

    Returns:
        The result.

    Raises:
        ValueError: Never.
    """


def nothing() -> Path:
    """Do nothing."""


@pytest.mark.parametrize("function", [everything, nothing])
def test_a_schema_is_the_one_that_transformers_makes(function):
    assert json.dumps(tool_schema(function.__name__, function)) == json.dumps(get_json_schema(function))


def test_the_examples_in_the_manual():
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        write(Path(name), text)
    shop = {"environment": "shop.py:Shop", "tools": ["tools.py:divide", "checker.yaml", "mail.py:send"]}
    game = {"environment": "game.py:Guess", "environment_kwargs": {"highest": 1}}
    check(settings(**shop))
    check(settings(**game))
    with running(**shop) as pool:
        assert [tool["function"]["name"] for tool in pool.description.tools] == ["buy", "divide", "check", "send"]
        assert not pool.description.replay and not pool.description.takes_text
        tools_kwargs = {"check": {"create_kwargs": {"ground_truth": "7"}}}
        episode = pool.open(row(wanted="pear", tools_kwargs=tools_kwargs), 0)
        assert episode.reset().result() == user("Play.\n\nBuy one pear.")
        calls = [ToolCall("buy", {"item": "pear"}), ToolCall("divide", {"a": 3}), ToolCall("check", {"answer": "7"})]
        result = episode.step("", calls).result()
        assert [message["content"] for message in result.observation] == ['{"basket": ["pear"]}', "1.5", "Well done."]
        assert (result.reward, result.done, result.tool_rewards) == (0, False, [1.0])
        assert episode.finish().result() == Score(1.0)
    with running(**game) as pool:
        assert pool.description.replay and pool.description.takes_text and not pool.description.tools
        episode = begin(pool)
        assert episode.step("2", []).result() == StepResult(user("Lower."))
        assert episode.step("1", []).result() == StepResult(user("Right."), 1.0, True)
        assert episode.finish().result() == Score(0.0)


def test_a_game_gets_the_columns_that_it_names():
    code = """
        class Game:
            async def reset(self, seed, text, level, ground_truth, **rest):
                self.seen = [seed, level, ground_truth, sorted(rest)]
                return text
            async def step(self, *, action):
                return self.seen, 0, False
            async def get_reward(self):
                return {"score": 2, "note": "fine"}
    """
    write(Path("a.py"), code)
    with running(environment="a.py:Game") as pool:
        for prompt, text, joined in [("A", None, "A"), ("", "B", "B"), ("A", " B", "A B")]:
            episode = pool.open(row(prompt, {"level": 1, "index": 0}, text=text, level=2), 5)
            assert episode.reset().result() == user(joined)
        seen = [5, 2, "7", ["data_source", "extra_info", "index", "prompt"]]
        assert episode.step("", []).result().observation == user(json.dumps(seen))
        assert episode.finish().result() == Score(2.0, {"note": "fine"})
        episode = begin(pool, text="", level=0, ground_truth="own", self="ignored")
        assert '"own"' in episode.step("", []).result().observation[0]["content"]
        assert "needs `text`" in fault_of(pool.open(row(), 0).reset())


def test_gymnasium_and_skyrl_gym():
    code = """
        class Gym:
            def reset(self, *, seed=None, options=None):
                return {"seed": seed, "options": options["options"]}, {}
            def step(self, action):
                return 3, 0.5, action == "end", True, {}

        class Sky:
            def __init__(self, env_config, extras={}):
                self.text = f"{env_config.search.url} {extras['word']} {extras['max_turns']}"
            def init(self, prompt):
                return [{"role": "system", "content": self.text}, *prompt], {}
            def step(self, action):
                return {"observations": [{"role": "user", "content": action}], "reward": 1, "done": False}
    """
    write(Path("a.py"), code)
    with running(environment="a.py:Gym") as pool:
        episode = pool.open(row("", options=["A"]), 4)
        assert episode.reset().result() == user('{"seed": 4, "options": ["A"]}')
        assert episode.step("go", []).result() == StepResult(user("3"), 0.5, done=True, truncated=True)
        assert episode.step("end", []).result() == StepResult(user("3"), 0.5, done=True)
    with running(environment="a.py:Sky", environment_kwargs={"search": {"url": "here"}}) as pool:
        episode = pool.open(row(word="owl"), 0)
        assert episode.reset().result() == [{"role": "system", "content": "here owl 8"}, *user("Play.")]
        assert episode.step("go", []).result() == StepResult(user("go"), 1.0)


def test_verls_tools_are_loaded_from_the_runs_copy(tmp_path, monkeypatch):
    code = """
        from verl.tools.base_tool import BaseTool
        from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
        from verl.utils.rollout_trace import rollout_trace_op

        class Old(BaseTool):
            events = []
            def get_openai_tool_schema(self):
                return OpenAIFunctionToolSchema.model_validate({"type": "function", "function": {"name": "old"}})
            async def create(self, instance_id=None, truth="default", **kwargs):
                assert truth != "none", "no sandbox is left"
                self.events.append(truth)
                return "id"
            @rollout_trace_op
            async def execute(self, instance_id, parameters, **kwargs):
                if "image" in parameters:
                    return ToolResponse(image=[1]), 0, {}
                return f"{self.config} {instance_id} {kwargs} {self.events}", 0.25, {}
            async def release(self, instance_id, **kwargs):
                self.events.append(kwargs)
    """
    write(Path("own/pack/old.py"), code)
    entry = {"class_name": "pack.old.Old", "config": {"url": "${oc.env:TOOL_URL}"}}
    write(Path("own/tools.yaml"), json.dumps({"tools": [entry | {"tool_schema": {"function": {"name": "new"}}}]}))
    monkeypatch.setenv("TOOL_URL", "here")
    config = settings(tools=["own/tools.yaml", "own/pack/old.py:Old"])
    copies = {file: write(tmp_path / str(i) / file.name, file.read_text()) for i, file in enumerate(files(config))}
    shutil.rmtree("own")
    with contextlib.closing(EnvironmentPool(config, copies.__getitem__)) as pool:
        own = {"create_kwargs": {"truth": None}, "execute_kwargs": {"a": 1, "b": None}, "release_kwargs": {"c": 2}}
        episode = begin(pool, extra_info={"tools_kwargs": {"new": own, "old": None}})
        assert use(episode, "new") == "{'url': 'here'} id {'a': 1} ['default']"
        assert use(episode, "old") == "{} id {} ['default', {'c': 2}, 'default']"
        assert "image" in fault_of(episode.step("", [ToolCall("old", {"image": 1})]))
        episode = begin(pool, extra_info={"tools_kwargs": {"old": {"create_kwargs": {"truth": "none"}}}})
        assert "no sandbox is left" in fault_of(episode.step("", [ToolCall("old", {})]))


def test_files_of_equal_names_import_their_own_siblings():
    code = """
        import helper
        with open("imports", "a") as file:
            file.write(helper.NAME)
        def {0}():
            import helper as late
            return helper.NAME + late.NAME
        def again(): ...
    """
    for name in "ab":
        write(Path(name, "helper.py"), f"NAME = '{name}'")
        write(Path(name, "tools.py"), code.format(name))
    write(Path("a/json.py"), "import tools\ndef c(): return tools.a()")
    with running(tools=["a/tools.py:a", "b/tools.py:b", "a/tools.py:again", "a/json.py:c"]) as pool:
        episode = begin(pool)
        assert [use(episode, name) for name in "abca"] == ["aa", "bb", "aa", "aa"]
    assert Path("imports").read_text() == "ab"


def test_the_models_mistakes_become_messages():
    code = """
        import enum, sys
        class Unit(enum.Enum):
            METRE = "m"
        async def run(code: str, unit: Unit = None):
            return eval(code)
    """
    write(Path("a.py"), code)
    with running(tools="a.py:run") as pool:
        episode = begin(pool)
        assert use(episode, "walk\u00e9") == "Error: there is no tool `walk\u00e9`. The tools are: run."
        wrong = "Error: `run` needs `code` and does not take `text`. Its arguments are: code, unit."
        assert use(episode, "run", text="1") == wrong
        assert use(episode, "run", code="1/0") == "Error: `run` raised ZeroDivisionError: division by zero"
        assert use(episode, "run", code="sys.exit(3)") == "Error: `run` raised SystemExit: 3"
        assert use(episode, "run", code="open(__file__ + 'x')").endswith("No such file or directory: '<path>'")
        assert use(episode, "run", code="unit.name", unit="m") == "METRE"
        assert use(episode, "run", code="'\ud800'").startswith("Error: `run` raised UnicodeEncodeError")
        assert use(episode, "run", code="{'torch', 'transformers'} & set(sys.modules)") == "[]"
        result = episode.step("", [ToolCall("run", {"code": "1"}, error="Bad JSON.")]).result()
        assert result.observation == [{"role": "tool", "name": "run", "content": "Bad JSON."}]


def test_a_wrong_result_or_an_exception_in_a_game_is_a_fault():
    code = """
        class Game:
            def step(self, reply):
                return eval(reply)
            def get_reward(self):
                return float("inf")
    """
    write(Path("a.py"), code)
    with running(environment="a.py:Game") as pool:
        for reply, message in {
            "'text'": "`step` returned 'text', but must return (observation, reward, done)",
            "'text', 1, 'no'": "but must return (observation, reward, done)",
            "'text', float('nan'), True": "a reward must be a finite number",
            "[{'type': 'image', 'image': 1}], 0, True": "returned an image",
            "1/0": "`step` raised ZeroDivisionError: division by zero, at a.py:4",
        }.items():
            assert message in fault_of(begin(pool).step(reply, []))
        assert "`get_reward` returned inf, not a finite number" in fault_of(begin(pool).finish())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import absent", r"environment=a.py:Game: does not import \(ModuleNotFoundError.*a.py:1"),
        ("import os; os._exit(3)", "exited with status 3 while importing"),
        ("class Games: ...", "did you mean Games"),
        ("class Game:\n    def __init__(self, size): ...\n    def step(self, reply): ...", "needs `size`"),
        ("class Game:\n    def buy(self, item: str): ...", "nothing gives a reward"),
        ("class Game:\n    def buy(self, item: bytes): ...", "cannot describe `item`"),
        ("class Game:\n    def f(self): ...\n    def get_reward(self): ...\ndef f(): ...", "second tool named `f`"),
    ],
)
def test_a_file_that_does_not_load_is_a_users_error(code, message):
    write(Path("a.py"), code)
    with contextlib.closing(EnvironmentPool(settings(environment="a.py:Game", tools="a.py:f"))) as pool:
        with pytest.raises(UserError, match=message):
            pool.wait_until_ready()
        assert re.search(message, fault_of(pool.open(row(), 0).reset()))


def test_an_episode_without_a_class_needs_no_process_until_it_calls_a_tool():
    write(Path("a.py"), "import os\ndef f(): ...\nos.register_at_fork(after_in_child=lambda: open('forked', 'w'))")
    with running(tools="a.py:f") as pool:
        episode = pool.open(row(), 0)
        assert episode.reset().result(WAIT_SECONDS) == user("Play.")
        assert episode.finish().result(WAIT_SECONDS) == Score(0.0)
        assert not Path("forked").exists()
        assert use(episode, "f") == "None" and Path("forked").exists()
