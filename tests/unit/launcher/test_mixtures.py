"""The settings of mixtures, judges and epochs, and what is checked before the queue."""

import json
import re

import pytest
import yaml

from launcher.commands.tiny import tiny_arguments
from launcher.config import settings
from tests.support import games, tiny
from tests.support.launcher import no_network, plan
from trainer.config.entries import METRIC_FAMILIES, Entry
from trainer.config.mixture import SETTINGS
from trainer.core import schema
from trainer.records import metrics

__all__ = ["no_network"]  # importing the fixture applies it to every test here

JUDGE = """
async def score(solution_strs, messages, scale=1): ...
def plain(data_source, solution_str, ground_truth, extra_info): ...
def misnamed(solution_strs, ground_truth): ...
"""
RECIPE = """
model: {path: ../model}
data:
  prompt_template: "Q: {{ prompt }}"
  train:
    - {path: ../data.jsonl, name: math, weight: 3, reward: math, max_new_tokens: 2000}
    - {path: chat.jsonl, weight: 1, reward: code/judge.py:score, reward_kwargs: {scale: 2}, system_prompt: Be kind.}
  eval:
    - {path: held.jsonl, name: chat}
    - ../data.jsonl
algorithm: {prompts_per_step: 8}
"""
MIX, SHIPPED = "recipe=mix/r.yaml", "recipe=qwen3-4b-mixture"


@pytest.fixture(autouse=True)
def mixture(user):
    user.write("mix/r.yaml", RECIPE)
    user.write("mix/code/judge.py", JUDGE)
    user.write("game.py", games.GUESS)
    user.write("model/chat_template.jinja", "{% for message in messages %}{{ message.content }}{% endfor %}")
    for name in ("chat", "held"):
        tiny.make_data(user.folder / f"mix/{name}.jsonl", [{"prompt": f"Hello {n}"} for n in range(4)])


def test_each_source_has_its_own_settings_or_those_of_its_namesake_or_the_runs(user):
    config, judge = user.settings(MIX, "eval.max_new_tokens=50"), f"{user.folder}/mix/code/judge.py:score"
    assert {
        view.origin.key: (view.reward, view.reward_kwargs, view.data.system_prompt, view.new_tokens(view.origin.split))
        for view in config.views
    } == {
        "data.train.math": ("math", {}, None, 2000),
        "data.train.chat": (judge, {"scale": 2}, "Be kind.", 1024),
        "data.eval.chat": (judge, {"scale": 2}, "Be kind.", 50),
        "data.eval.data": ("math", {}, None, 50),
    }
    assert {view.data.prompt_template for view in config.views} == {"Q: {{ prompt }}"}
    assert config.data.specs("eval") == [f"{user.folder}/mix/held.jsonl", f"{user.folder}/data.jsonl"]
    assert (config.response_tokens("train"), config.longest(4096)) == (2000, 3024)
    assert settings.load(user.write("again.yaml", settings.dump(config))) == config


def test_a_source_with_an_environment_has_no_reward_unless_it_names_one_and_others_can_do_without(user):
    config = user.settings(MIX, "data.train.game.path=data.jsonl", "data.train.game.environment=game.py:Guess")
    assert [(view.multi_turn, view.calls_reward) for view in config.sources("train")] == [(0, 1), (0, 1), (1, 0)]
    assert config.multi_turn and config.calls_reward
    config = user.settings(MIX, "environment=game.py:Guess", "data.train.math.environment=none")
    assert [view.multi_turn for view in config.sources("train")] == [False, True]


def test_the_command_line_changes_adds_and_removes_single_sources(user):
    changes = ["data.train.chat.weight=2", "data.train.chat.prompt_template={{ prompt }}!", "data.train.math=null"]
    changes += ["data.train.chat.reward_kwargs.scale=5", "data.train.new.path=[data.jsonl,mix/held.jsonl]"]
    chat, new = user.settings(MIX, *changes).data.train
    assert (chat.weight, chat.prompt_template, chat.reward_kwargs) == (2, "{{ prompt }}!", {"scale": 5})
    assert (chat.path, new.path[1]) == (f"{user.folder}/mix/chat.jsonl", f"{user.folder}/mix/held.jsonl")
    both = ("recipe=r.yaml", "data.train=[data.jsonl,mix/chat.jsonl]", "data.train.data.weight=4")
    assert [view.origin.weight for view in user.settings(*both).views] == [4, 1]
    assert "is not used" not in user("plan", *both).stderr
    assert user.settings(MIX, "data.train={path: data.jsonl, name: one}").data.train[0].name == "one"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("data.train.chat.weight=0", "data.train.chat.weight=0: input should be greater than 0"),
        ("data.train.chat.weight=.nan", "data.train.chat.weight=.nan: "),
        ("data.train.chat.wieght=1", "unknown key; did you mean data.train.chat.weight?"),
        ("data.train.cht.weight=1", "data.train.cht: there is no source of that name; did you mean chat?"),
        ("data.train.weight=1", "write data.train.NAME.weight=VALUE, where the sources are math, chat"),
        ("data.train=[{}]", "data.train: source 1 has no `path`"),
        ("data.train.chat.name=math", "data.train: 2 sources are named `math`"),
        ("data.train.chat.name=loss", "data.train.loss.name=loss: would be confused with the metrics"),
        ("data.train.chat.name=a/b", "name=a/b: is a part of metrics' names"),
        ("data.eval.chat.weight=1", "data.eval.chat.weight=1: has no effect, because every row is evaluated"),
        ("data.train.chat.rows=5", "data.train.chat.rows=5: has no effect unless the path is reasoning-gym:NAME"),
        ("data.train.chat.path=gone.jsonl", "data.train.chat.path=FOLDER/gone.jsonl: no such file"),
        ("data.train.chat.reward=gone.py", "data.train.chat.reward=FOLDER/gone.py: cannot read"),
        ("data.train.chat.reward=mix/code/judge.py:misnamed", "judge.py:misnamed: needs `ground_truth`; it is called"),
        ("data.train.chat.reward_kwargs.other=1", "data.train.chat.reward=FOLDER/mix/code/judge.py:score: does not"),
        ("data.train.chat.reward_kwargs.solution_strs=1", "data.train.chat.reward_kwargs.solution_strs=1: is filled"),
        ("data.train.math.path=mix/chat.jsonl", "data.train.math.reward=math: needs a ground truth"),
        ("data.eval.data.path=mix/chat.jsonl", "data.eval.data: reward=math: needs a ground truth"),
        ("data.train.math.reward=none", "data.train.math.reward=none: needs an environment"),
        ("data.train.math.reward=reasoning_gym", "scores only the rows of a source `reasoning-gym:NAME`"),
        ("data.train.math.answer_column=gold", "data.train.math.answer_column=gold: no file has such a column"),
        ("data.answer_column=gold", "data.answer_column=gold: no file has such a column"),
        ("data.train.math.max_new_tokens=5000", "data.train.math.max_new_tokens=5000: the model has only 4096"),
        ("data.train.math.max_turns=2", "data.train.math.max_turns=2: has no effect unless tools, environment"),
        ("eval.only=true data.eval.chat.max_turns=2", "data.eval.chat.max_turns=2: has no effect unless tools"),
        ("data.train.math.max_tokens=9", "data.train.math.max_tokens=9: has no effect with algorithm.name=grpo"),
        ("data.train.math.environment=game.py:Gues", "data.train.math.environment=FOLDER/game.py:Gues: "),
        ("data.train.math.environment=game.py:Guess", "data.train.math: FOLDER/data.jsonl:1 has no `secret`"),
        (
            "data.eval=null reward=math_format",
            "every source replaces it; remove it, or set reward=math",
        ),
        ("algorithm.overlong_penalty=1 algorithm.overlong_tokens=1500", "data.train.chat: algorithm.overlong_tokens"),
        ("checkpoint.keep_best=1 checkpoint.best_metric=eval/math/reward", "names no source of data.eval"),
        ("gates=train/cht/reward@last>0", "did you mean train/chat/reward?"),
        ("data.train=data.jsonl data.eval=null scoring.concurrency=8", "unless a reward is an `async def`"),
        ("data.train=data.jsonl data.eval=null scoring.calls_per_minute=8", "has no effect on a built-in reward"),
        ("train.epochs=2 train.steps=5", "train.epochs=2: train.steps=5 gives the run's length too; remove one"),
        ("train.epochs=2 gates=train/reward@6>0", "only for steps 1 to 5"),
        ("train.epochs=2 log.profile_steps=6", "log.profile_steps=[6]: the run has 5 steps"),
    ],
)
def test_a_mistake_names_the_source(user, changes, message):
    refusal = user.refused(MIX, *changes.split(" ")).replace(str(user.folder), "FOLDER")
    assert message in refusal.strip().split("\n")[-1]


def test_no_source_can_take_the_name_of_a_family_of_metrics():
    nested = {metric.name.partition("/")[0] for metric in (*metrics.TRAIN, *metrics.EVAL) if "/" in metric.name}
    assert nested and nested <= set(METRIC_FAMILIES)


def test_the_manual_lists_every_key_of_a_source():
    page = (settings.paths.shipped("recipes").parent / "docs/mixtures.md").read_text()
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| `[^|]*", page)))
    assert set(Entry.model_fields) <= set(listed) and set(SETTINGS.values()) <= set(schema.keys(settings.Training))


def test_submit_and_plan_print_rows_and_epochs(user):
    said = user("submit", "--dry-run", MIX, "train.epochs=2", "gates=train/chat/reward@5>0").stderr
    lines = ["20 rows; 5 steps of 8 prompts are 2 epochs", "math: 75% of the prompts, 16 rows, 1.88 epochs"]
    assert all(line in said and line in user("plan", MIX, "train.epochs=2").stdout for line in lines)
    planned = plan(user, MIX, "train.epochs=0.5")
    assert (planned["steps"], planned["rows"], planned["epochs"]) == (2, 20, 0.8)
    assert planned["sources"]["chat"] == {"share": 0.25, "rows": 4, "epochs": 1}
    assert "not counted: data.train=" in user("plan", "recipe=r.yaml", "data.train=gone.jsonl").stdout


def test_a_later_length_replaces_an_earlier_one_of_either_kind(user):
    user.write("epochs.yaml", "extends: r.yaml\ntrain: {epochs: 8}")
    user.write("steps.yaml", "extends: epochs.yaml\ntrain: {steps: 7}")
    lengths = [("recipe=epochs.yaml",), ("recipe=steps.yaml",), ("recipe=steps.yaml", "train.epochs=12")]
    assert [plan(user, *arguments)["steps"] for arguments in lengths] == [2, 7, 3]


def test_tiny_takes_variables_for_the_chat_template(user):
    recipe = {"extends": "qwen3-32b", "data": {"chat_template_kwargs": {"enable_thinking": False}}}
    assert user.script(f"recipe={user.write('own.yaml', recipe)}", "--tiny").startswith("#!")


def test_tiny_keeps_the_sources_and_replaces_their_rows_rewards_and_limits(user):
    arguments = [MIX, "model.path=Qwen/Qwen3-4B", "scoring.concurrency=8", "data.train.chat.max_new_tokens=5"]
    config = user.settings(*tiny_arguments(arguments))
    assert not any(view.data.chat_template_kwargs for view in user.settings(*tiny_arguments([SHIPPED])).views)
    assert [
        (view.origin.weight, view.reward.rpartition("/")[2], view.rollout.max_new_tokens) for view in config.views
    ] == [
        (3, "reward.py", 8),
        (1, "tiny_reward.py", 5),
        (1, "tiny_reward.py", 5),
        (1, "reward.py", 8),
    ]
    assert {*config.data.specs("train"), *config.data.specs("eval")} == {"builtin:addition"}


def test_a_secret_of_a_source_is_not_printed(user):
    key = "k7Qw2ZpL9xRv"
    user.write("mix/code/judge.py", "async def score(solution_strs, **others): ...")
    for form in (yaml.safe_dump, json.dumps):
        entry = {"path": "data.jsonl", "name": "a", "reward": "math", "reward_kwargs": {"api_key": key}}
        user.write("secret.yaml", form({"extends": "r.yaml", "data": {"train": [entry]}}))
        assert "data.train.a.reward_kwargs.api_key=***" in user.refused("recipe=secret.yaml")


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["gates=eval/caht/reward@last > 0"], "names no source of data.eval; those are chat, data"),
        (
            ["gates=train/chat/reward@last > 0", "data.train.chat.weight=0.1"],
            "write mean(train/chat/reward, -10..last)",
        ),
        (["data.eval=[{path: data.jsonl, max_new_tokens: 9}]", "eval.max_new_tokens=5"], "every source replaces it"),
    ],
)
def test_what_would_fail_or_be_ignored_only_in_the_run_is_refused(user, arguments, says):
    assert says in user.refused(MIX, *arguments)


def test_a_reward_that_the_rate_limit_skips_and_an_evaluation_unlike_the_training_are_noticed(user):
    changes = ("data.train.math.reward=mix/code/judge.py:plain", "scoring.calls_per_minute=60")
    said = user("submit", "--dry-run", MIX, *changes).stderr
    assert "limits only the async rewards" in said and "data.eval.data takes the run's reward, which every" in said


def test_a_held_out_generator_has_the_arguments_of_its_only_training_source(user):
    train = "data.train=[{path: 'reasoning-gym:countdown', name: cd, generator_kwargs: {max_numbers: 4}}]"
    data = user.settings("recipe=r.yaml", train, "data.eval=reasoning-gym:countdown").data
    assert data.entries("eval")[0].generator_kwargs == {"max_numbers": 4}
