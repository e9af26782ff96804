"""Choosing an algorithm, and evaluating, before any job."""

import pytest

from launcher.config import paths, settings


@pytest.mark.parametrize("name", paths.names("recipes"))
def test_every_shipped_recipe_is_valid(user, name):
    assert user.settings(f"recipe={name}", "model.path=model", "data.train=builtin:addition").name.startswith(
        name.replace(".", "-")
    )


def test_a_runs_own_config_does_not_override_the_defaults_of_another_algorithm(user):
    for before, after in (("grpo", "dapo"), ("dapo", "grpo")):
        user.write("old.yaml", settings.dump(user.settings("recipe=r.yaml", f"algorithm.name={before}")))
        chosen = f"algorithm.name={after}"
        assert user.settings("recipe=old.yaml", chosen).algorithm == user.settings("recipe=r.yaml", chosen).algorithm
    user.write("old.yaml", settings.dump(user.settings("recipe=r.yaml", "algorithm.clip_high=0.4")))
    assert user.settings("recipe=old.yaml", "algorithm.name=dapo").algorithm.clip_high == 0.4


def test_eval_needs_only_a_model_and_held_out_data(user):
    user.write("e.yaml", "model: {path: model}\ndata: {eval: data.jsonl}")
    done = user("eval", "recipe=e.yaml", "train.lr=1", "cluster=h100", "--dry-run")
    assert "--job-name=eval-" in done.stdout and "does not use train.lr" in done.stderr
    assert "data.eval: is required to evaluate" in user("eval", "recipe=r.yaml", code=2).stderr
    assert "from=nobody: is not a run" in user("eval", "nobody@3", code=2).stderr


def test_reward_arguments_are_checked_against_the_function(user):
    user.write("r.py", "def compute_score(data_source, solution_str, ground_truth, extra_info, scale): return scale")
    assert "needs `scale`" in user.refused("recipe=r.yaml", "reward=r.py")
    assert "does not take `size`" in user.refused("recipe=r.yaml", "reward=r.py", "reward_kwargs={scale: 2, size: 1}")
    assert user.settings("recipe=r.yaml", "reward=r.py", "reward_kwargs.scale=2").reward_kwargs == {"scale": 2}
    assert "takes only `wrong`" in user.refused("recipe=r.yaml", "reward_kwargs.scale=2")


def test_settings_that_would_not_act_are_pointed_out(user):
    said = user("submit", "--dry-run", "recipe=r.yaml", "algorithm.name=dapo", "train.warmup_steps=500").stderr
    assert "no clip acts (algorithm.clip_high, dual_clip)" in said and "ends at step 100, before the warm-up" in said
    said = user("submit", "--dry-run", "recipe=r.yaml", "algorithm.name=dapo", "algorithm.updates_per_step=2").stderr
    assert "notice" not in said
    best = ("recipe=r.yaml", "data.eval=data.jsonl", "checkpoint.keep_best=1")
    assert "did you mean eval/accuracy?" in user.refused(*best, "checkpoint.best_metric=eval/acuracy")
    assert user.script(*best, "checkpoint.best_metric=eval/data/pass@1")


def test_an_evaluation_of_other_data_takes_no_sizes_from_the_default_recipe(user):
    assert user.settings("eval.only=true", "data.eval=data.jsonl").rollout.max_new_tokens == 1024
