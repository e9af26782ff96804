"""The adapter for OpenEnv, against OpenEnv's own server."""

import json

import pytest

from tests.support import tiny
from tests.support.cluster import User
from tests.support.environments import WAIT_SECONDS, begin, fault_of, row, running, write
from tests.support.examples import RECIPES, SMALL, python_of, refusal, served, trained
from trainer.rewards.faults import Cause

pytestmark = pytest.mark.full
STONES = ("stones:Stones", "stones:Move", "stones:Table")
IN_TEXT = {"action_field": "text", "observation_field": "text"}
ALONE = """
    from openenv.core.env_server import Action, Environment, Observation

    class Divisor(Action):
        number: int

    class Quotient(Observation):
        value: float

    class Alone(Environment):
        state = None

        def reset(self, seed=None):
            return Quotient(value=seed)

        def step(self, action):
            return Quotient(value=6 / action.number)
"""


def pool_for(monkeypatch, url, **kwargs):
    monkeypatch.setenv("RL_SERVICE_GAME_URL", url)
    return running(environment=f"{RECIPES}/openenv/adapter.py:Session", environment_kwargs={"service": "game"} | kwargs)


def say(episode, reply):
    result = episode.step(reply, []).result(WAIT_SECONDS)
    return result.observation[0]["content"], result.reward, result.done


def test_many_episodes_play_at_once_and_a_dead_server_is_a_fault(monkeypatch):
    with served("openenv", *STONES) as (url, process), pool_for(monkeypatch, url, **IN_TEXT) as pool:
        episodes = [begin(pool, pile=6, most=3) for _ in range(20)]
        assert {say(each, "<think>1?</think> 2\n") for each in episodes[:10]} <= {
            (f"I take {n}, which leaves {4 - n}.", 0, False) for n in (1, 2, 3)
        }
        assert len({say(each, "2") for each in episodes[10:]}) == 1  # they have one seed
        episode = begin(pool, pile=2, most=3)
        assert say(episode, "3") == ("Answer with only a number from 1 to 2.", -0.1, False)
        assert say(episode, "2") == ("You win.", 1, True)
        process.kill()
        process.wait()
        assert "ConnectionClosed" in fault_of(episodes[0].step("1", []))
        assert fault_of(pool.open(row(), 0).reset()).cause is Cause.OUTAGE


def test_actions_as_json_and_a_server_of_one_session(monkeypatch, tmp_path):
    write(tmp_path / "alone.py", ALONE)
    classes, found = ("alone:Alone", "alone:Divisor", "alone:Quotient"), {"PYTHONPATH": str(tmp_path)}
    assert "admits one episode at a time" in refusal("openenv", *classes, **found)
    assert "No module named 'alone'" in refusal("openenv", *classes)
    with served("openenv", *classes, "--sessions", "1", **found) as (url, _), pool_for(monkeypatch, url) as pool:
        episode = pool.open(row(), 5)
        assert episode.reset().result(WAIT_SECONDS)[0]["content"] == 'Play.\n\n{"value": 5.0}'
        full = fault_of(pool.open(row(), 0).reset())
        assert "admits only 1 at once" in full and full.cause is Cause.OUTAGE
        assert say(episode, json.dumps({"number": 4})) == ('{"value": 1.5}', 0, False)
        assert say(episode, "four") == ("Answer with only a JSON object.", 0, False)
        assert say(episode, "{}") == ("That is not a valid action. number: Field required", 0, False)
        assert "EXECUTION_ERROR: division by zero" in fault_of(episode.step('{"number": 0}', []))


def test_the_recipe_trains_with_its_service(model, tmp_path):
    template = write(tmp_path / "template.jinja", "{% if enable_thinking %}{% endif %}" + tiny.TEMPLATE)
    settings = [f"model.path={model}", f"services.game.python={python_of('openenv')}", f"data.chat_template={template}"]
    episodes = trained(User(tmp_path), "recipe=qwen3-4b-openenv", *SMALL, *settings, "rollout.max_new_tokens=1")
    assert len(episodes) == 16 and all(episode["prompt"] for episode in episodes)
    answers = {
        each["content"][:6] for episode in episodes for each in episode["conversation"] if each["role"] == "user"
    }
    assert answers == {"I take", "Answer"} and len({episode["reward"] for episode in episodes}) > 1
