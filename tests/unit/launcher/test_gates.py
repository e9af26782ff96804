"""Gates: their grammar, what is refused before the queue, and the verdicts."""

import json

import pytest

from launcher.runs import Run, gates
from trainer import settings
from trainer.records import metrics

ROWS = [
    {"step": 0, "eval/mean@32": 0.1},
    {"step": 1, "time/step": 100, "train/loss": None},
    {"step": 2, "time/step": 2, "train/loss": 3},
    {"step": 3, "time/step": 4, "train/loss": 2},
    {"step": 4, "time/step": 9, "train/loss": 1, "eval/mean@32": 0.7},
]


def verdict(folder, gate, state="completed", steps=4):
    run = Run(folder)
    run.write_record({"cluster": "a", "history": [{"time": 0}], "gates": [gate], "steps": steps})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return gates.judge(run, state)[0]


@pytest.mark.parametrize(
    ("gate", "value", "passed"),
    [
        ("time/step@2 < 2", 2, False),
        ("time/step@2<=2", 2, True),
        ("time/step@last > 9", 9, False),
        ("time/step@-1 >= 9", 9, True),
        ("time/step@-2 > -4.5e0", 4, True),
        ("eval/mean@32@last >= 0.675", 0.7, True),
        ("eval/mean@32@0 > .5", 0.1, False),
        ("mean(eval/mean@32) > 0.3", 0.4, True),
        ("mean(time/step, -3..-2) < 300", 3, True),
        ("mean( time/step , 2 .. last ) < 5", 5, False),
        ("median(time/step) < 7", 6.5, True),
        ("min(time/step, 3..4) > 3", 4, True),
        ("max(time/step) < 100", 100, False),
    ],
)
def test_values(tmp_path, gate, value, passed):
    found = verdict(tmp_path, gate)
    assert (found.value, found.passed) == (pytest.approx(value), passed)


@pytest.mark.parametrize(
    ("gate", "options", "reason"),
    [
        ("max(time/steps) > 0", {}, "has no time/steps; did you mean time/step?"),
        ("eval/mean@32@2 > 0", {}, "is missing at step 2"),
        ("min(train/loss) < 9", {}, "is not a finite number at step 1"),
        ("max(time/step, 2..9) > 0", {"steps": None}, "has only steps 0 to 4"),
        ("time/step@1 > 0", {"steps": 5}, "stopped early, at step 4 of 5"),
        ("time/step@1 > 0", {"state": "cancelled"}, "stopped early"),
    ],
)
def test_no_value_is_a_failure(tmp_path, gate, options, reason):
    found = verdict(tmp_path, gate, **options)
    assert found.passed is False and reason in found.reason


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ('{"step": 1, "loss": 0.5}\n{"step": 2, "loss": 9}', "9"),
        ('{"step": 1.0, "loss": 0.5}\r\n{"step": 2.0, "loss": 9}\r\n', "9"),
        ('{"step": 1, "loss": 9}\n{"step": 2, "loss": 0.', "9"),
        ('{"step": "1", "loss": 0.5}\n', 'metrics.jsonl has no line such as {"step": 1, "loss": 0.3}'),
    ],
)
def test_metrics_as_a_command_may_write_them(tmp_path, text, finding):
    run = Run(tmp_path)
    run.write_record({"cluster": "a", "history": [{"time": 0}], "gates": ["loss@last < 1"], "steps": None})
    (tmp_path / "metrics.jsonl").write_text(text)
    assert [(one.passed, one.finding) for one in gates.judge(run, "completed")] == [(False, finding)]


def test_there_is_no_verdict_before_the_end(tmp_path):
    assert verdict(tmp_path, "time/step@1 > 0", "running").passed is None


@pytest.mark.parametrize(
    ("gate", "remedy"),
    [
        ("train/reward > 1", "is not a gate"),
        ("train/reward@3 == 1", "must end with <"),
        ("train/reward@3 < nan", "must end with <"),
        ("0 < train/reward@3 < 1", "must end with <"),
        ("sum(train/reward) > 1", "choose from mean, median, min, max"),
        ("mean(train/reward, 5..2) > 1", "runs backwards"),
        ("[mean(train/reward, 1..2) > 1]", "put quotes around"),
        ("train/reward@21 > 1", "only for steps 1 to 20"),
        ("train/reward@0 > 1", "only for steps 1 to 20"),
        ("mean(time/step, -21..-2) > 1", "only for steps 1 to 20"),
        ("mean(time/step, 20..-2) > 1", "only for steps 1 to 20"),
        ("train/rewards@1 > 1", "did you mean train/reward?"),
        ("train/kl@1 < 1", "with these settings the run has no train/kl"),
        ("eval/accuracy@7 > 0", "eval.every_steps=10"),
        ("max(eval/accuracy, 11..19) > 0", "eval.every_steps=10"),
        ("eval/mean@4 > 0", "write eval/mean@4@last"),
        ("eval/aime/mean@32@last > 0", "eval.samples_per_prompt=4"),
    ],
)
def test_what_cannot_pass_is_refused(user, gate, remedy):
    run = ("recipe=r.yaml", "train.steps=20", "data.eval=data.jsonl", "eval.samples_per_prompt=4")
    error = user.refused(*run, f"gates={gate}")
    assert "error: gates" in error and remedy in error


def test_a_recipes_gates_reach_neither_the_trainer_nor_an_evaluation(user):
    wanted = ["eval/aime/mean@1@last >= 0.6", "eval/reward/acc@0 > 0", "max(eval/accuracy, 5..15) > 0"]
    wanted += ["mean(time/step, -6..-2) < 300", "max(time/peak_gib) < 70", "train/reward/acc@100 > 0"]
    recipe = {"model": {"path": "model"}, "data": {"train": "data.jsonl", "eval": "data.jsonl"}, "gates": wanted}
    path = user.write("g.yaml", recipe)
    assert "#SBATCH" in user.script("recipe=g.yaml", "cluster=h100")
    assert user.settings("recipe=g.yaml").gates == wanted and not user.settings("recipe=g.yaml", "gates=[]").gates
    assert settings.load(path)[0].train.steps == 100
    assert "does not take the gates" in user("eval", "recipe=g.yaml", "--dry-run").stderr
    assert "does not evaluate" in user.refused("recipe=g.yaml", "data.eval=null")


@pytest.mark.parametrize(
    ("arguments", "metric"),
    [
        ("algorithm.name=sft", "eval/loss"),
        ("algorithm.name=dapo", "train/discarded_prompts"),
        ("algorithm.name=distillation teacher.path=model", "time/teach"),
        ("rollout.gpus=1", "train/lag_error"),
    ],
)
def test_each_algorithm_has_its_own_metrics(user, arguments, metric):
    config = user.settings("recipe=r.yaml", "data.eval=data.jsonl", *arguments.split())
    gates.check([f"{metric}@last < 1", "train/loss@1 < 1"], config)
    assert ("train/reward" in metrics.names(config)) == config.algorithm.rewarded
