"""What `submit` accepts, refuses and says about a run with tools or an environment."""

import json
import runpy

import pytest

from launcher.commands.tiny import tiny_arguments
from launcher.config import paths
from tests.support.launcher import no_network, plan
from trainer.data import open_split
from trainer.models import characters

__all__ = ["no_network"]  # importing the fixture applies it to every test here

CODE = """
from verl.tools.base_tool import BaseTool
class Game:
    def reset(self, level, hint=None): ...
    def step(self, reply): ...
class Open:
    def reset(self, **row): ...
    def step(self, reply): ...
class Mute:
    def step(self, reply): ...
class Checker(BaseTool):
    async def execute(self, instance_id, parameters): ...
def f(text: str): ...
def g(text: str): ...
"""
GAME, TOOL = ("recipe=r.yaml", "environment=a.py:Game"), ("recipe=r.yaml", "tools=a.py:f")


@pytest.fixture(autouse=True)
def code(user):
    user.write("a.py", CODE)


def write_rows(user, *rows):
    user.write("data.jsonl", "\n".join(map(json.dumps, rows)))


def said(user, *arguments):
    return user("submit", "--dry-run", *arguments).stderr


def test_files_imports_and_the_parser_are_checked(user):
    characters.write(user.folder / "model")
    user.write("b.py", "import no_such_package\ndef f(): ...")
    assert "a.py has no function or class `h`" in user.refused("recipe=r.yaml", "tools=a.py:h")
    assert "b.py:f: b.py:1 imports `no_such_package`" in user.refused("recipe=r.yaml", "tools=b.py:f")
    assert "did you mean hermes?" in user.refused(*TOOL, "rollout.tool_parser=hermez")
    assert "the environment has no tools" in user.refused(*GAME, "rollout.tool_parser=hermes")
    assert "described in the system message" in said(user, *TOOL)


def test_rows_must_have_what_reset_requires(user):
    write_rows(user, {"level": 1}, {"extra_info": {"level": 2}}, {"levl": 3})
    assert "data.jsonl:3 has no `level` (its columns: levl)" in user.refused(*GAME)
    assert "data.jsonl:1 has no prompt" in user.refused("recipe=r.yaml", "environment=a.py:Mute")
    assert "needs a ground truth" in user.refused(*GAME, "reward=math")


def test_an_environment_gets_each_record_as_it_is_written(user):
    records = [{"question": "q", "answer": "so #### 1,000", "level": None}, {"level": 1}, {"prompt": "", "level": 2}]
    write_rows(user, *records)
    rows = open_split(user.settings(*GAME, "data.drop_repeats=true"), "train")
    assert [rows[index].columns for index in range(len(rows))] == records
    assert rows[0].ground_truth == "1000" and rows[1].messages == rows[2].messages == [{"role": "user", "content": ""}]


def test_the_row_cache_keeps_runs_with_and_without_an_environment_apart(user):
    write_rows(user, record := {"prompt": "a" * 300_000, "answer": "1"})
    plain, played = (open_split(user.settings(*given), "train") for given in (TOOL, GAME))
    assert (plain[0].columns, played[0].columns) == (None, record) and plain.fingerprint == played.fingerprint


def test_notices_name_only_the_columns_that_reach_nothing(user):
    write_rows(user, {"prompt": "?", "answer": "1", "level": 1, "extra_info": {"hint": "h"}, "note": "n"})
    notices = said(user, *GAME)
    assert "reach neither the model nor a reward: `note` (first" in notices
    assert "has a ground truth, which neither a reward nor the environment gets" in notices
    assert "data.train" not in said(user, "recipe=r.yaml", "environment=a.py:Open")

    write_rows(
        user, {"prompt": "?", "answer": "1", "agent_name": "tool_agent", "extra_info": {"tools_kwargs": {"f": 1}}}
    )
    assert "tools are not run unless you set `tools`" in said(user, "recipe=r.yaml", "environment=a.py:Open")
    notices = said(user, "recipe=r.yaml", "tools=a.py:Checker")
    assert "data.train" not in notices and "do not count with reward=math" in notices
    assert "do not count" not in said(user, *TOOL)


@pytest.mark.parametrize("recipe", [(), ("recipe=grpo", "model.path=model", "data.train=data.jsonl")])
def test_only_an_explicit_reward_is_added_to_an_environment(user, recipe):
    assert user.settings(*recipe, GAME[1]).reward == "none"
    assert user.settings(*recipe, GAME[1], "reward=math").reward == "math"


def test_the_command_line_takes_each_spelling(user):
    f, g = (f"{user.folder}/a.py:{name}" for name in "fg")
    for text, tools in {"a.py:f": [f], "a.py:f,a.py:g": [f, g], "[a.py:f]": [f], "[a.py:f,a.py:g]": [f, g]}.items():
        assert user.settings("recipe=r.yaml", f"tools={text}").tools == tools
    for text, stop in {"</answer>": ["</answer>"], r'["</a>","\n"]': ["</a>", "\n"]}.items():
        assert user.settings(*TOOL, f"rollout.stop={text}").rollout.stop == stop
    assert user.settings(*TOOL, "log.samples=all").log.samples == "all"
    user.write("x,y/r.yaml", "extends: ../r.yaml\ntools: a.py:f\nenvironment: a.py:Game")
    settings = user.settings("recipe=x,y/r.yaml")
    assert (settings.tools, settings.environment) == ([f"{user.folder}/x,y/a.py:f"], f"{user.folder}/x,y/a.py:Game")


def test_gates_can_name_the_metrics_of_episodes(user):
    gates = "gates=[mean(train/turns) > 1, train/ended/done@last > 0.5]"
    assert user.script(*TOOL, gates)
    assert "the run has no train/ended/done" in user.refused("recipe=r.yaml", gates)


def test_tiny_keeps_the_rows_that_an_environment_reads(user):
    write_rows(user, {"level": 1})
    given = ("recipe=qwen3-4b-calculator", GAME[1], "data.prompt_template=null")
    user.write("own.yaml", "extends: qwen3-4b-calculator\ndata: {train: data.jsonl, eval: data.jsonl}")
    settings = user.settings(*tiny_arguments(["recipe=own.yaml", *given[1:]]))
    assert (settings.data.train, settings.rollout.max_turns) == (str(user.folder / "data.jsonl"), 3)
    assert user.script("recipe=own.yaml", *given[1:], "--tiny") and user.script(given[0], "--tiny")


@pytest.mark.parametrize("cluster", ["h100", "gb200"])
def test_the_calculators_recipe_fits_and_renders(user, cluster):
    given = ("recipe=qwen3-4b-calculator", f"cluster={cluster}")
    assert plan(user, *given)["fits"] and user.script(*given)
    assert "5120 tokens (the prompt, and up to 5 turns with their observations)" in user("plan", *given).stdout


def test_the_calculator_is_exact_and_bounded():
    calculator = runpy.run_path(str(paths.shipped("recipes") / "tools/calculator.py"))["calculator"]
    results = {"0.1 + 0.2": "0.3", " -(3 + 4) * 2^3": "-56", "6 / 3": "2", "2 ** 0.5": "1.41421356237", "7 % 4": "3"}
    assert {text: calculator(text) for text in results} == results
    for text in ("9 ** 9 ** 9", "1 / 0", "abs(1)", "'a' * 9", "(-1) ** 0.5", "1e999", "", "1 +", "1" * 400, "True"):
        assert calculator(text).startswith("Error: ")


def test_a_length_penalty_that_may_be_out_of_reach_is_noticed(user):
    assert "acts only on episodes near" in said(user, *TOOL, "algorithm.name=dapo")
    assert "acts only" not in said(user, *TOOL, "algorithm.name=dapo", "rollout.max_episode_tokens=64")
