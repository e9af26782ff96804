"""What `submit` checks about an agent, and what the run keeps of it."""

import json

import pytest

from launcher.commands import tiny
from launcher.runs import snapshot
from tests.support.launcher import no_network
from trainer.environments import agents

__all__ = ["no_network"]  # importing the fixture applies it to every test here

AGENT = """\
import helper
async def run(base_url, api_key, model, level=1, **row):
    return helper.REWARD
def blind(model, prompt):
    return 1
def mute(base_url, api_key):
    print(base_url)
def picky(base_url, api_key, difficulty):
    return 1
def by_position(base_url, api_key, /):
    return 1
class Agent:
    pass
"""
MISTAKES = {
    "agent=agent.py:rnu": "did you mean run?",
    "agent=missing.py:run": "cannot read",
    "agent=agent.py": "give FILE.py:function, or a command as [PROGRAM, ARGUMENT, ...]",
    "agent=[]": "is neither a function nor a command",
    "agent={program: x}": "is neither a function nor a command",
    "agent=agent.py:Agent": "is a class",
    "agent=agent.py:blind": "does not take `base_url`",
    "agent=agent.py:mute": "returns nothing, so nothing gives a reward",
    "agent=agent.py:by_position": "only by position",
    "agent=agent.py:picky": "data.jsonl:1 has no `difficulty`",
    "agent=agent.py:picky|data.system_prompt=Hi": "the agent does not take `messages`",
    "agent=lacking.py:run": "imports `no_such_package`",
    "agent=[python, missing.py]": "there is no file",
    "agent=[python, lacking.py]": "imports `no_such_package`",
    "agent=[./agent.py]": "agent.py` is not a program that can be run; write [python, ",
    "agent=[python, agnet.py]": "did you mean agent.py?",
    "agent=[python, agent.py, --url, $OPENAI_BASE_URL]": "`$OPENAI_BASE_URL` would be passed as it is",
    "agent={command: python agent.py > log}": "is not run by a shell",
    "agent=[no-such-program, --fast]": "`no-such-program` is not a program",
    "agent=agent.py:run|tools=agent.py:blind": "tools: cannot be used beside `agent`",
    "agent=agent.py:run|environment=agent.py:Agent": "environment: cannot be used beside `agent`",
    "agent=agent.py:run|rollout.partial=true": "an agent's calls would have to wait through whole updates",
    "agent=agent.py:run|algorithm.name=sft": "has no effect with algorithm.name=sft",
}


@pytest.fixture(autouse=True)
def files(user):
    user.write("agent.py", AGENT)
    user.write("helper.py", "REWARD = 1\n")
    user.write("lacking.py", "import no_such_package\ndef run(base_url, api_key):\n    return 1\n")


@pytest.mark.parametrize("arguments", MISTAKES)
def test_a_mistake_is_refused_before_the_queue(user, arguments):
    assert MISTAKES[arguments] in user.refused("recipe=r.yaml", *arguments.split("|"))


@pytest.mark.parametrize(
    "agent",
    ["agent.py:run", "[python, agent.py, --level, 2]", "{command: [python, agent.py]}", "{command: python agent.py}"],
)
def test_rows_need_no_prompt_and_there_is_no_default_reward(user, agent):
    user.write("tasks/agent.py", AGENT)
    user.write("tasks/helper.py", "")
    user.write("tasks/rows.jsonl", "".join(json.dumps({"level": level}) + "\n" for level in range(64)))
    user.write("tasks/r.yaml", f"model: {{path: ../model}}\ndata: {{train: rows.jsonl}}\nagent: {agent}\n")
    settings = user.settings("recipe=tasks/r.yaml")
    assert settings.reward == "none" and str(user.folder / "tasks/agent.py") in str(settings.agent)
    assert user.script("recipe=tasks/r.yaml").startswith("#!/bin/bash")


def test_a_line_for_a_shell_is_not_taken_for_a_script(user):
    arguments = ("recipe=r.yaml", "agent=[bash, -c, 'true && python agent.py']")
    assert user.settings(*arguments).agent[2] == "true && python agent.py" and user.script(*arguments)


def test_one_source_of_a_mixture_can_have_an_agent(user):
    sources = "[{path: data.jsonl, name: sums}, {path: data.jsonl, name: play, agent: 'agent.py:run', max_turns: 3}]"
    sums, play = user.settings("recipe=r.yaml", f"data.train={sources}").sources("train")
    assert (sums.multi_turn, sums.reward, play.reward) == (False, "math", "none")
    assert play.agent == f"{user.folder}/agent.py:run"
    assert user.script("recipe=r.yaml", f"data.train={sources}")


def test_only_an_agents_model_is_not_a_column(user):
    user.write("own.py", "def run(base_url, api_key, model): ...\nclass Game:\n    def reset(self, model): ...\n")
    assert not tiny._needs_own_rows(user.settings("recipe=r.yaml", "agent=own.py:run"))
    assert tiny._needs_own_rows(user.settings("recipe=r.yaml", "environment=own.py:Game"))


def test_an_edit_of_a_commands_shell_script_is_noticed(user):
    user.write("agent.sh", "true")
    settings, copy = user.settings("recipe=r.yaml", "agent=[sh, agent.sh]"), user.folder / "code"
    snapshot.take(copy, settings, user.folder)
    assert not snapshot.edited(copy, settings)
    user.write("agent.sh", "false")
    assert [folder.key for folder in snapshot.edited(copy, settings)] == ["agent"]


def test_a_command_runs_from_the_runs_copy_only_once_its_code_has_changed(user):
    script, copy = user.folder / "agent.py", user.write("copy/agent.py", AGENT)
    user.write("copy/helper.py", "REWARD = 1\n")
    assert agents._current(script, copy) == script
    user.write("helper.py", "REWARD = 2\n")
    assert agents._current(script, copy) == copy
