"""Why a run does not learn, as `status` and `--follow` say it."""

import json
import random
import re
from itertools import pairwise
from pathlib import Path

import pytest

from launcher.commands import logs
from launcher.config import settings
from launcher.runs import diagnosis, history, status
from tests.support.stored_metrics import ALL_RIGHT, ALL_WRONG, CUT_OFF, OWN_REWARD, make, rewards, write_steps
from trainer.core import schema

GAME = "environment=game.py:Game"
WITH_A_GAME = "data.train=[{path: data.jsonl, weight: 9}, {path: data.jsonl, name: game, environment: 'g.py:Game'}]"
FAULTS = {"train/reward_faults": 256, "train/judge/reward_faults": 250, "train/a/b/reward_faults": 6}
# A reward that pays 0.1 for the form alone. Without `acc`, the trainer counts that as right.
FORM_ONLY = ALL_RIGHT | {"train/reward": 0.1}
WRONG_IN_FORM = ALL_WRONG | {"train/reward": 0.1, "train/reward/acc": 0}
AT_THE_TOP = ALL_RIGHT | {"train/truncated_share": 1, "train/entropy": 0.001}
DYNAMIC = {"train/zero_advantage_share": 0, "train/reward": 0.9, "train/discarded_prompts": 630}


def findings(user, name="run"):
    return json.loads(user("status", name, "--json").stdout)["diagnosis"]


def causes(run, config=None):
    return [finding.cause for finding in diagnosis.diagnose(run, config or settings.load(run.config)).findings]


def test_six_steps_of_cut_off_answers_are_named_with_their_figures_and_the_setting(user):
    make(user, "run", [CUT_OFF] * 6, "rollout.max_new_tokens=128")
    message = "In steps 1 to 6, 98% of the responses were cut off at the length limit."
    message += " The reward did not rise (mean 0.000)."
    remedy = "Raise rollout.max_new_tokens (now 128), or ask for shorter answers in the prompt."
    first = {"cause": "truncated", "share": 0.98, "first_step": 1, "last_step": 6, "message": message, "remedy": remedy}
    assert findings(user)[0] == first
    assert f"\nnot learning: {message}\n              {remedy}\n" in user("status", "run").stdout
    assert user("status").stdout.endswith("not learning: truncated, all_wrong\n")


CASES = {
    "all wrong": ([ALL_WRONG] * 3, [], ["all_wrong"], "100% of the groups were all wrong"),
    "all wrong at -1": ([ALL_WRONG | {"train/reward": -1}] * 6, ["reward_kwargs.wrong=-1"], ["all_wrong"], "easier"),
    "all right from the start": ([AT_THE_TOP] * 6, [], ["all_right"], "use harder data"),
    "above 0 is not right": ([FORM_ONLY] * 6, [OWN_REWARD], ["equal_rewards"], "were all equal"),
    "0 is not wrong": ([ALL_WRONG] * 6, [OWN_REWARD], ["equal_rewards"], "were all equal"),
    "acc tells": ([WRONG_IN_FORM] * 6, [OWN_REWARD], ["all_wrong"], "were all wrong"),
    "only the form was learned": (rewards(0, 0.05) + [WRONG_IN_FORM] * 20, [OWN_REWARD], ["all_wrong"], "3 to 22"),
    "too easy or too hard": (
        [ALL_WRONG | {"train/reward": 0.5, "train/all_right_prompts": 32, "train/all_wrong_prompts": 32}] * 6,
        [],
        ["equal_rewards"],
        "50% of the groups were all right and 50% all wrong",
    ),
    "cut off, but paid": ([AT_THE_TOP | {"train/reward": 0.95}] * 6, [OWN_REWARD], ["equal_rewards"], "0.950"),
    "cut off and masked": (
        [{"train/truncated_share": 0.9, "train/reward": 0.6}] * 6,
        ["algorithm.mask_truncated=true"],
        ["truncated"],
        "is not trained on",
    ),
    "half cut off for long": ([{"train/truncated_share": 0.6}] * 20, [], ["truncated"], "60% of the responses"),
    "a collapse": (rewards(0.1, 0.4, *[0.8] * 300) + [CUT_OFF] * 5, [], ["truncated", "all_wrong"], "303 to 307"),
    "out of turns": (
        [{"train/reward": 0, "train/ended/max_turns": 0.9}] * 6,
        [GAME],
        ["truncated"],
        "Raise rollout.max_turns (now 8)",
    ),
    "out of an episode's tokens": (
        [{"train/reward": 0, "train/truncated_share": 0.9, "train/ended/max_episode_tokens": 0.9}] * 6,
        [GAME, "rollout.max_episode_tokens=2000"],
        ["truncated"],
        "Raise rollout.max_episode_tokens (now 2000)",
    ),
    "faults": ([FAULTS] * 3, [], ["reward_faults"], "failed on 50% of the responses (reward faults in judge, a/b)"),
    "dynamic sampling finds little": (
        [DYNAMIC | {"train/prompts": 10, "train/all_right_prompts": 620}] * 6,
        ["algorithm.name=dapo"],
        ["all_right"],
        "no signal in 98% of the groups",
    ),
    "no learning rate": ([{"train/lr": 0}] * 3, ["train.lr=0"], ["zero_lr"], "Raise train.lr (now 0)"),
    "skipped updates": ([{"train/skipped_updates": 1}] * 3, ["algorithm.name=sft"], ["skipped_updates"], "100%"),
    "collapsed entropy": (
        [ALL_WRONG | {"train/entropy": 0.004}] * 6,
        ["rollout.temperature=0.1"],
        ["all_wrong", "low_entropy"],
        "Raise rollout.temperature (now 0.1)",
    ),
    "a few steps, nearly all cut off": (
        [CUT_OFF | {"train/truncated_share": 0.9}] * 3,
        [],
        ["truncated", "all_wrong"],
        "90%",
    ),
    "cut off, with a bonus for the form": (
        [FORM_ONLY | {"train/reward": 0.3, "train/truncated_share": 1}] * 6,
        [OWN_REWARD],
        ["equal_rewards"],
        "100% were cut off",
    ),
    "a few steps with faults": ([{"train/reward_faults": 200}] * 3, [], ["reward_faults"], "39%"),
    "single turns cut off beside a game": (
        [{"train/reward": 0, "train/truncated_share": 0.9, "train/ended/max_turns": 0.02}] * 6,
        [WITH_A_GAME],
        ["truncated"],
        "90% of the responses were cut off",
    ),
    "a generator's accuracy is not the run's": (
        [CUT_OFF | {"train/reward/acc": 1}] * 6,
        ["data.train=[data.jsonl, 'reasoning-gym:leg_counting']"],
        ["truncated", "equal_rewards"],
        "98%",
    ),
    "clipped": ([{"train/clipped_share": 0.7}] * 6, [], ["clipped"], "70% of the tokens"),
    "masked": ([{"train/masked_share": 0.7}] * 6, [], ["masked"], "70% of the tokens were masked"),
}


@pytest.mark.parametrize(("steps", "arguments", "expected", "text"), CASES.values(), ids=CASES)
def test_the_cause_of_a_flat_reward_is_named_with_real_settings(user, steps, arguments, expected, text):
    make(user, "run", steps, *arguments)
    found = findings(user)
    said = " ".join(f"{finding['message']} {finding['remedy']}" for finding in found)
    assert [finding["cause"] for finding in found] == expected and text in said
    assert set(re.findall(r"\b[a-z]+\.[a-z_]+", said)) <= set(schema.keys(settings.Training))


HEALTHY = {
    "a small source runs out of turns": ([{"train/reward": 0, "train/ended/max_turns": 0.9}] * 25, [WITH_A_GAME]),
    "flat without a cause": ([{}] * 25, []),
    "two bad steps": ([CUT_OFF] * 2 + rewards(0.1, 0.2, 0.3), []),
    "learned in one step": (rewards(0.2) + [AT_THE_TOP] * 25, [OWN_REWARD]),
    "learned, with an accuracy": (rewards(0.2, 0.5, 0.8) + [AT_THE_TOP] * 25, []),
    "a cost that has reached 0": (rewards(-9, -5, -2) + [CUT_OFF] * 25, [OWN_REWARD]),
    "rising though cut off": ([{"train/truncated_share": 1, "train/reward": n / 30} for n in range(3, 25)], []),
    "half cut off at first": ([{"train/truncated_share": 0.6, "train/zero_advantage_share": 0.6}] * 12, []),
    "a few faults": ([{"train/reward_faults": 10}] * 25, []),
    "clipped as GSPO is": ([{"train/clipped_share": 0.2}] * 25, []),
    "dynamic sampling fills the batch": ([DYNAMIC | {"train/prompts": 64}] * 25, ["algorithm.name=dapo"]),
}


@pytest.mark.parametrize(("steps", "arguments"), HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_is_not_accused_at_any_step(user, steps, arguments):
    config = settings.load((run := make(user, "run", steps, *arguments)).config)
    assert findings(user) == [] and "not learning" not in user("status", "run").stdout
    for count in range(len(steps)):
        write_steps(run, steps[:count])
        assert causes(run, config) == [], count


def test_noisy_runs_that_learn_are_not_accused_at_any_step(user):
    chance, run = random.Random(0), make(user, "run", [], "algorithm.prompts_per_step=16")
    config = settings.load(run.config)
    for length in (4, 15, 40):
        steps = []
        for step in range(45):
            skill = min(0.2 + 0.8 * step / length, 0.995)
            right = [sum(chance.random() < skill for _ in range(8)) for _ in range(16)]
            counts = {"train/all_right_prompts": right.count(8), "train/all_wrong_prompts": right.count(0)}
            shares = {"train/zero_advantage_share": sum(counts.values()) / 16, "train/truncated_share": 1 - skill}
            steps.append(counts | shares | {"train/reward": sum(right) / 128})
            write_steps(run, steps)
            assert causes(run, config) == [], (length, step)


def test_a_cause_that_has_been_mended_is_no_longer_named(user):
    assert causes(make(user, "run", [FAULTS] * 17 + [{}] * 3)) == []


def test_a_fork_is_judged_by_its_own_steps_and_keeps_what_its_parent_has_learned(user):
    assert causes(make(user, "new", [CUT_OFF] * 8, "from=/runs/parent@6")) == []
    learned = rewards(0.1, 0.5, 0.9) + [AT_THE_TOP] * 7
    assert causes(make(user, "same", learned + [AT_THE_TOP] * 6, "from=/runs/parent@10")) == []
    make(user, "harder", learned + [ALL_WRONG] * 3, "from=/runs/parent@10")
    assert [(each["cause"], each["first_step"]) for each in findings(user, "harder")] == [("all_wrong", 11)]
    assert "\nfrom       /runs/parent@10\n" in user("status", "harder").stdout


def test_a_long_run_is_diagnosed_from_a_small_part_of_its_metrics(user):
    def bytes_read():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    run = make(user, "run", rewards(0.1, 0.5) + [AT_THE_TOP] * 20_000)
    config, before = settings.load(run.config), bytes_read()
    assert diagnosis.diagnose(run, config) == ([], "The reward has risen from 0.100 to 1.000.", True)
    assert bytes_read() - before < (run.folder / "metrics.jsonl").stat().st_size / 4


@pytest.mark.parametrize("count", [0, 1, 39, 41, 500])
def test_an_outline_has_both_ends_and_no_long_gap(user, count):
    steps = [row["step"] for row in history.outline(make(user, "run", [{}] * count).folder / "metrics.jsonl", 20)]
    every = list(range(1, count + 1))
    assert steps[:20] == every[:20] and steps[-20:] == every[-20:]
    assert all(0 < later - step <= 8 for step, later in pairwise(steps))


def test_damaged_metrics_and_settings_give_no_traceback(user):
    chance, odd = random.Random(0), [None, "x", [], -1, 0, 1e99, 1e308, 10**400, float("nan"), True]
    names = [*CUT_OFF, *FAULTS, "step", "train/prompts", "train/discarded_prompts", "train/reward/acc"]
    config = settings.load((run := make(user, "run", [], "algorithm.name=dapo")).config)
    for _ in range(60):
        write_steps(run, [CUT_OFF | {name: chance.choice(odd) for name in chance.sample(names, 3)} for _ in range(6)])
        json.dumps(diagnosis.diagnose(run, config), default=vars, allow_nan=False)
    write_steps(run, [CUT_OFF] * 6)
    run.config.write_text("")
    assert "config.yaml: cannot be read, so the run is not diagnosed" in user("status", "run").stderr


def test_the_list_diagnoses_the_newest_runs(user, monkeypatch):
    monkeypatch.setattr("launcher.commands.status.DIAGNOSED_RUNS", 1)
    for name in ("old", "new"):
        make(user, name, [ALL_WRONG] * 3)
    old, new = json.loads(user("status", "--json").stdout)
    assert old["diagnosis"] is None and new["diagnosis"][0]["cause"] == "all_wrong"


def test_follow_says_each_cause_once_as_it_appears(user, monkeypatch, capsys):
    run, said = make(user, "run", []), []
    steps = [CUT_OFF] * 6 + [CUT_OFF | FAULTS] * 6

    def watch(_):
        for count in range(len(steps) + 1):
            write_steps(run, steps[:count])
            yield status.Status("run", str(run.folder), "local", "running", step=count, steps=12)

    monkeypatch.setattr(logs, "watch", watch)
    logs.wait_for_run(run, 1, said.append)
    patterns = ["1 to 3, 98% of the responses were cut off", "1 to 3, 100% .* no signal", "5 to 9, the reward failed"]
    assert len(said) == 3 and "not learning" not in capsys.readouterr().err
    assert all(re.match(f"run: not learning: In steps {each}", line) for each, line in zip(patterns, said, strict=True))
    logs.print_logs(run, rank=None, attempt=None, follow=True)
    assert capsys.readouterr().err.splitlines() == said
    logs.wait_for_run(run, 1, None)
    assert capsys.readouterr().err.count("run: not learning: In steps 1 to 12") == 3


def test_an_evaluation_shows_its_score_and_its_source(user):
    run = make(user, "exam", [], "eval.only=true", "data.eval=data.jsonl", "from=/runs/parent@10")
    results = {"eval/reward": 0.56, "eval/accuracy": 1, "eval/response_length": 90.4, "eval/truncated_share": 0.25}
    user.write("runs/exam/metrics.jsonl", json.dumps({"step": 10, "time/step": 5} | results) + "\n")
    shown = user("status", "exam").stdout
    assert "from       /runs/parent@10\n" in shown and "0.560\nevaluation length 90, truncated 25%\n" in shown
    assert " 0.560 " in user("status").stdout
    found = json.loads(user("status", run.name, "--json").stdout)
    assert (found["evaluation"], found["parent"], found["diagnosis"]) == (results, "/runs/parent@10", [])


@pytest.mark.parametrize("second", ["b@2", "from=b"])
def test_an_evaluation_of_two_runs_is_refused(user, second):
    assert f"a {second}: an evaluation takes one run" in user("eval", "a", second, "gpus=1", code=2).stderr
