"""The losses' settings, users' own functions, and that each loss learns. tests/engines compares them with formulas."""

import re
import sys

import pytest

from tests.support.harness import ROOT, merged
from tests.support.scripted import ScriptedRun, one_rank
from trainer import algorithms
from trainer.algorithms.advantages import Outcome
from trainer.config import AlgorithmConfig, Config, Train
from trainer.core import schema
from trainer.core.errors import UserError
from trainer.learner.objective import learning_rate
from trainer.records import algorithm_code, metrics

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

MANUAL_LOSS, MANUAL_ADVANTAGE = re.findall(r"```python\n(.*?)```", (ROOT / "docs/losses.md").read_text(), re.DOTALL)


def config(changes):
    return schema.validate(Config, merged({"model": {"path": "a/b"}, "data": {"train": "rows"}}, changes))


def own(folder, key, code, **more):
    (folder / "own.py").write_text(code)
    return {f"algorithm.{key}": f"{folder}/own.py:{key}"} | {f"algorithm.{k}": value for k, value in more.items()}


@pytest.mark.parametrize(
    "algorithm",
    [
        *({"loss": loss} for loss in ("gspo", "cispo", "sapo", "dppo")),
        {"average": "constant", "divide_by_std": False, "entropy_coef": 0.001},
        {"token_mask": [0.5, 2], "sequence_mask": [0.99, 1.01]},
    ],
    ids=str,
)
def test_each_loss_learns_and_reports_its_metrics(tmp_path, algorithm):
    changes = {f"algorithm.{key}": value for key, value in algorithm.items()}
    run = ScriptedRun(tmp_path / "run", changes | {"train.steps": 12, "train.lr": 6, "checkpoint.every_steps": 0})
    assert run.attempt()
    first, *rows = run.metrics()
    assert first["eval/reward"] == 0 and rows[-1]["eval/reward"] == 1
    assert rows[0].keys() - {"step"} == {name for name in metrics.names(run.config) if name.startswith("train/")}


def test_the_manuals_loss_and_advantage_learn(tmp_path):
    changes = own(tmp_path, "loss", MANUAL_LOSS + MANUAL_ADVANTAGE, loss_kwargs={"beta": 0.1})
    changes |= {"algorithm.advantage": f"{tmp_path}/own.py:advantage", "train.steps": 12, "train.lr": 6}
    run = ScriptedRun(tmp_path / "run", changes)
    algorithm_code.check(run.config.algorithm)
    assert run.attempt()
    assert run.metrics()[-1]["eval/reward"] == 1 and run.metrics()[1]["train/loss/drift"] > 0


def test_an_entropy_bonus_moves_the_policy_where_no_sample_has_an_advantage(tmp_path):
    run = ScriptedRun(tmp_path / "run", {"algorithm.entropy_coef": 1}, reward=lambda row, reply: 1)
    trainer = run.trainer()
    trainer.learner.policy.table.data[:, 3] = 2
    assert run.attempt(trainer)
    entropies = [row["train/entropy"] for row in run.metrics()[1:]]
    assert entropies[0] < 1.4 and entropies[-1] > 1.55


def test_a_users_loss_sees_every_sample_and_its_metrics_are_means(tmp_path):
    code = """
def loss(logprobs, advantages):
    metrics = {"length": len(logprobs), "kl": logprobs * 0 + 2, "clipped_share": float(advantages[0] == 0)}
    return advantages.zero_(), metrics | ({"long": len(logprobs)} if len(logprobs) == 4 else {})
"""
    run = ScriptedRun(tmp_path / "run", own(tmp_path, "loss", code) | {"train.steps": 1}, reward=lambda row, reply: 1)
    assert run.attempt()
    row = run.metrics()[1]
    assert row["train/loss/length"] == pytest.approx(row["train/response_length"]) and row["train/response_length"] < 4
    assert [row[f"train/loss/{name}"] for name in ("kl", "clipped_share", "long")] == [2, 1, 4]
    assert row["train/grad_norm"] == 0


@pytest.mark.parametrize(
    ("key", "body", "says"),
    [
        ("loss", "return more['logprobs'].mean()", r"returned a tensor of shape \[\] for a sample of \d token"),
        ("loss", "return None", "returned None for a sample"),
        ("loss", "return more['logprobs'], {'a': 'text'}", "a dict of numbers or tensors is expected"),
        ("loss", "return more['reference_logprobs']", "raised KeyError: 'reference_logprobs', at own.py:2; fix the"),
        ("advantage", "return more['rewards'][:1]", "must return one finite number for each reward"),
        ("advantage", "return more['rewards'] / 0", "must return one finite number for each reward"),
        ("advantage", "return 1.0", "returned 1.0 for the rewards"),
        ("advantage", "raise SystemExit(3)", "called sys.exit"),
    ],
)
def test_a_mistake_in_a_users_function_ends_the_run_with_its_place(tmp_path, key, body, says):
    run = ScriptedRun(tmp_path / "run", own(tmp_path, key, f"def {key}(**more):\n    {body}\n"))
    with pytest.raises(UserError, match=f"algorithm.{key}=.*own.py:{key}: .*{says}"):
        run.attempt()


def test_a_users_advantage_gets_penalised_rewards_and_no_failed_ones(tmp_path):
    code = "async def advantage(rewards, lengths, truncated, k):\n    return k * rewards + lengths + truncated / 2\n"
    changes = own(tmp_path, "advantage", code, advantage_kwargs={"k": 100}, overlong_penalty=1, overlong_tokens=2)
    rule = algorithms.from_config(config(changes | {"rollout.max_new_tokens": 4})).advantages
    assert rule([Outcome(1.0, 2, False), Outcome(None, 3, False), Outcome(3.0, 4, True)]) == [102, 0, 204.5]
    assert rule([Outcome(1.0, 2, False), Outcome(None, 3, False)]) == [0, 0]


@pytest.mark.parametrize(
    ("code", "more", "says"),
    [
        ("def los(logprobs): pass", {}, "has no function or class `loss`; did you mean los"),
        ("def loss(:", {}, "is not valid Python"),
        ("class loss: pass", {}, "is a class; name a function"),
        ("async def loss(logprobs): pass", {}, "make it a plain function"),
        ("def loss(log_prob): pass", {}, "needs `log_prob`, but is offered only logprobs, "),
        ("def loss(logprobs, /): pass", {}, "only by position"),
        ("def loss(reference_logprobs): pass", {}, "add algorithm.keep_reference=true"),
        ("def loss(beta=1): pass", {"loss_kwargs": {"betta": 2}}, "betta=2: loss does not take it; did you mean beta"),
        ("def loss(**more): pass", {"loss_kwargs": {"entropy": 2}}, "entropy=2: is filled in for each call"),
    ],
)
def test_a_users_function_is_checked_without_being_run(tmp_path, code, more, says):
    with pytest.raises(UserError, match=re.escape(says)):
        algorithm_code.check(config(own(tmp_path, "loss", f"raise SystemExit\n{code}", **more)).algorithm)


def test_each_loss_brings_its_papers_defaults_and_dapos_clips_stay_with_ppo():
    def changed(**values):
        return AlgorithmConfig(**values).model_dump(exclude_defaults=True, exclude={"name", "loss"})

    assert changed(loss="GSPO") == {"average": "sequence", "clip": 3e-4, "clip_high": 4e-4}
    assert changed(loss="sapo", average="token") == {}
    assert changed(name="dapo", loss="cispo") == {"dynamic_sampling": True, "overlong_penalty": 1.0}
    for loss in ("gspo", "cispo", "sapo", "dppo", "a.py:b"):
        first = config({"algorithm": {"name": "dapo", "loss": loss}})
        assert schema.validate(Config, first.model_dump(mode="json")) == first


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"algorithm.loss": "vanilla"}, "algorithm.loss=vanilla: is not a loss; give ppo, gspo, cispo, sapo, dppo, or"),
        ({"algorithm.advantage": "rloo"}, "choose a built-in rule with algorithm.baseline"),
        ({"algorithm": {"loss": "cispo", "clip": 0.1}}, "clip=0.1: has no effect unless algorithm.loss is ppo or gspo"),
        ({"algorithm.cispo_cap": 3}, "has no effect unless algorithm.loss is cispo"),
        ({"algorithm.keep_reference": True}, "has no effect unless algorithm.loss names a function"),
        ({"algorithm": {"advantage": "a.py:b", "divide_by_std": False}}, "no effect if algorithm.advantage is set"),
        ({"algorithm": {"name": "sft", "loss": "gspo"}}, "loss=gspo: has no effect with algorithm.name=sft"),
        ({"algorithm": {"name": "sft", "entropy_coef": 0.1}}, "has no effect with algorithm.name=sft"),
        ({"algorithm": {"name": "sft", "average": "constant"}}, "divides by the limit on generated tokens"),
        ({"algorithm.token_mask": 2}, "must be a lower and an upper bound"),
        ({"algorithm.sequence_mask": "2,0.5"}, "would mask tokens on which the engines agree"),
        ({"algorithm.sequence_ratio": "product"}, "has no effect unless algorithm.sequence_mask is set"),
        ({"train.min_lr": 1e-7}, "has no effect unless train.schedule is linear or cosine"),
        ({"train": {"min_lr": 0.1, "schedule": "cosine"}}, "train.min_lr=0.1: is above train.lr"),
        ({"rollout.top_k": 1}, "leaves no choice between tokens"),
        ({"rollout.top_p": 0}, "rollout.top_p=0: input should be greater than 0"),
        ({"train.routing_replay": "R2"}, "trainer: has no effect unless algorithm.updates_per_step is above 1"),
        ({"train": {"routing_replay": "vllm", "backend": "fsdp"}}, "use train.backend=megatron"),
        ({"train.routing_replay": "R3", "rollout.vllm.enable_prefix_caching": False}, "routing_replay=vllm needs it"),
        ({"rollout": {"top_k": 5, "vllm": {"logits_processors": ["a:B"]}}}, "vLLM cannot report the tokens"),
    ],
)
def test_a_setting_that_cannot_work_or_would_be_ignored_is_refused(changes, says):
    with pytest.raises(UserError, match=re.escape(says)):
        config(changes)


def test_no_limit_on_top_k_can_be_written_as_in_verl():
    assert not config({"rollout.top_k": "-1"}).rollout.cuts_distribution


def test_the_rate_decays_to_its_floor():
    train = Train(steps=5, warmup_steps=1, lr=3, min_lr=1, schedule="linear")
    assert [learning_rate(train, step) for step in range(1, 6)] == [3, 3, 2.5, 2, 1.5]


def test_two_functions_get_their_own_modules_and_shadow_none_of_the_ranks(tmp_path):
    changes = {}
    for key in ("loss", "advantage"):
        (folder := tmp_path / key).mkdir()
        (folder / "own_helpers.py").write_text(f"FACTOR = {len(key)}")
        changes |= own(folder, key, f"from own_helpers import FACTOR\ndef {key}(rewards): return FACTOR * rewards")
    before = list(sys.path)
    rule = algorithms.from_config(config(changes)).advantages
    assert rule([Outcome(1.0, 1, False), Outcome(2.0, 1, False)]) == [9, 18]
    assert sys.path[: len(before)] == before
