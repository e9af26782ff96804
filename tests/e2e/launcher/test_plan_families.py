"""`plan` and `parallelism=auto` for models with recurrent layers or a vision tower."""

import pytest

from benchmarks import plan as benchmark
from launcher.checks.plan.generation_time import Replica
from launcher.checks.plan.layer_costs import ModelCosts
from launcher.checks.plan.step_time import Timer
from tests.support.launcher import no_network, plan

__all__ = ["no_network"]  # importing the fixture applies it to every test here

NINE = "recipe=grpo cluster=h100 gpus=8 model.path=Qwen/Qwen3.5-9B-Base"
EIGHT = "recipe=grpo cluster=h100 gpus=8 model.path=Qwen/Qwen3-8B"
SEEING = "recipe=grpo cluster=h100 gpus=8 model.path=Qwen/Qwen3-VL-8B-Instruct train.tp=2"


def step(arguments):
    fit = benchmark.fit_of(arguments)
    return Timer(fit, fit.layout).step(fit.settings).terms


def decoding(arguments, context):
    fit = benchmark.fit_of(arguments)
    engine, hardware = fit.estimator.engine(fit.settings, 8), Timer(fit, fit.layout).hardware
    return Replica(fit.settings, ModelCosts(fit.sizes.model), hardware, engine, 2).decode_step(64, context)


@pytest.mark.full
def test_a_trillion_parameters_are_written_without_an_exponent(user):
    said = user("plan", "recipe=kimi-k2", "cluster=h100").stdout
    assert "1.03T parameters, 1.03T trained" in said and "e+" not in said


def test_a_recurrent_state_costs_more_than_a_short_context_and_less_than_a_long_one(user):
    assert decoding(NINE, 100) > 1.2 * decoding(EIGHT, 100)
    assert decoding(NINE, 30_000) < decoding(EIGHT, 30_000) / 3


def test_responses_share_only_whole_blocks_of_a_prompt_with_recurrent_layers(user):
    def prefill(model, tokens):
        return step(f"{model} plan.prompt_tokens={tokens}")["prefill"]

    assert benchmark.fit_of(NINE).sizes.model.cache_block(1, 2)[0] == 576
    assert prefill(NINE, 570) > 2 * prefill(NINE, 580) and prefill(EIGHT, 570) < prefill(EIGHT, 580)


def test_long_sequences_get_neither_context_parallelism_nor_more_ranks_than_heads(user):
    """The same job gets `train.cp` for a model that has only attention."""
    long = ("gpus=32", "rollout.max_new_tokens=196608", "model.max_positions=197632")
    assert any(word.startswith("train.cp=") for word in plan(user, *EIGHT.split(), *long)["proposal"])
    given = (*NINE.split(), *long)
    proposal, chosen = plan(user, *given)["proposal"], plan(user, *given, "parallelism=auto")["chosen"]
    assert "train.tp=4" in proposal and not any(word.startswith("train.cp=") for word in proposal)
    assert {"train.tp=4", "train.cp=1"} <= set(chosen) and plan(user, *given, *proposal)["fits"]


def test_every_size_of_a_range_gets_a_layout_that_is_accepted(user):
    given = ("recipe=qwen3.5-35b-a3b", "cluster=h100", "rollout.max_new_tokens=16384")
    said = user("plan", *given, "gpus=16..32", "parallelism=auto").stderr
    lines = [line.split() for line in said.splitlines() if line.startswith("  gpus=")]
    assert len(lines) > 1 and all(user.script(*given, *line) and "train.cp=1" in line for line in lines)


def test_under_fsdp_each_sample_of_a_recurrent_model_goes_alone(user):
    fsdp = f"{NINE} train.backend=fsdp"
    usual, larger = (benchmark.fit_of(f"{fsdp} {more}").memory for more in ("", "train.micro_batch_tokens=32768"))
    assert usual.phases == larger.phases and step(fsdp) == step(f"{fsdp} train.micro_batch_tokens=32768")
    assert "train.micro_batch_tokens=null" in plan(user, *fsdp.split(), "parallelism=auto")["chosen"]


def test_an_optional_tower_counts_only_in_a_run_that_uses_it(user):
    text, images = (plan(user, *NINE.split(), "train.tp=4", *more) for more in ((), ("model.vision=always",)))
    assert images["parameters"] - text["parameters"] == 456_010_480
    for phase, part in (("train", "weights"), ("hand-over", "vLLM")):
        more = images["phases_gib"][phase][part] - text["phases_gib"][phase][part]
        assert more == pytest.approx(2 * 456_010_480 / 2**30)
    said = user("plan", *NINE.split(), "plan.image_share=0.5", code=2).stderr
    assert "plan.image_share=0.5: has no effect" in said and "model.vision=always" in said


def test_the_towers_activations_are_counted_for_the_given_share_of_images(user):
    def activations(more=""):
        return benchmark.fit_of(f"{SEEING} {more}").memory.phases["train"]["activations"]

    assert activations("plan.image_share=1") > activations("plan.image_share=0.1") + 2**30 > activations() + 2**31
    assert activations("plan.image_share=1 train.freeze_vision=true") < activations("plan.image_share=0.1")
    assert "activations are not counted; to count them, set plan.image_share" in user("plan", *SEEING.split()).stdout
    assert "counted for 50% of" in user("plan", *SEEING.split(), "plan.image_share=0.5").stdout
