"""`plan`'s estimate of a step's time responds to each cause, and its margin and its proposals are real."""

import itertools
import json
from pathlib import Path

import pytest

from benchmarks import plan as benchmark
from launcher.checks import shapes
from launcher.checks.plan import search
from launcher.checks.plan.layer_costs import ModelCosts
from launcher.checks.plan.step_time import GENERATION_TERMS, SYNC_TERMS, TRAINING_TERMS, Timer
from tests.support.launcher import no_network, plan
from trainer import models
from trainer.core.errors import UserError
from trainer.models.flops import Flops

__all__ = ["no_network"]  # importing the fixture applies it to every test here

EIGHT = "recipe=grpo cluster=h100 gpus=16 model.path=Qwen/Qwen3-8B rollout.max_new_tokens=4096 train.tp=2"


def step(arguments=""):
    fit = benchmark.fit_of(f"{EIGHT} {arguments}")
    return Timer(fit, fit.layout).step(fit.settings)


def test_it_needs_no_data_and_prints_what_it_assumes(user):
    found, shown = plan(user, *EIGHT.split(), "train.steps=50"), user("plan", *EIGHT.split()).stdout
    assert found["seconds_per_step"] == pytest.approx(sum(found["step_seconds"].values()))
    assert found["gpu_hours"] == pytest.approx(50 * 16 * found["seconds_per_step"] / 3600)
    assert found["limited_by"] == max(found["step_seconds"], key=found["step_seconds"].get)
    assert f"about {found['seconds_per_step']:.0f} s, by estimate" in shown and "GPU-hours" in shown
    assert "responses of 2,048 tokens (plan.response_tokens)" in shown and "data.train is not set" in shown
    assert plan(user, *EIGHT.split(), "train.epochs=1")["gpu_hours"] is None


@pytest.mark.parametrize(
    ("before", "after", "term"),
    [
        ("", "plan.response_tokens=3000", "decode"),
        ("", "plan.prompt_tokens=1000", "prefill"),
        ("", "cluster.rates.memory_gb_per_second=1000", "decode"),
        ("cluster=gb200", "", "compute"),
        ("", "rollout.gpu_memory_utilization=0.3", "cache_waves"),
        ("plan.response_tokens=4096", "", "tail"),
        ("rollout.partial=true plan.response_tokens=500", "plan.response_tokens=500", "tail"),
        ("", "rollout.partial=true", "prefill"),
        ("rollout.tp=8", "rollout.tp=16", "decode"),
        ("", "train.tp=8", "communication"),
        ("cluster=gb200 train.tp=8", "cluster=gb200 train.tp=8 cluster.segment=0", "communication"),
        ("train.pp=2", "train.pp=8", "bubbles"),
        ("", "train.recompute=true", "recompute"),
        ("", "train.optimizer_on_host=true", "optimizer"),
        ("train.optimizer_on_host=true", "", "offload"),
        ("lora.rank=8", "", "compute"),
        ("", "algorithm.kl_coef=0.01", "logprobs"),
        (
            "algorithm.name=distillation teacher.path=Qwen/Qwen3-4B",
            "algorithm.name=distillation teacher.path=Qwen/Qwen3-32B",
            "logprobs",
        ),
    ],
)
def test_each_cause_raises_its_term(user, before, after, term):
    assert step(after).terms[term] > 1.2 * step(before).terms[term]


def test_dynamic_sampling_repeats_only_the_generation(user):
    plain, dynamic, more = step(), step("algorithm.dynamic_sampling=true"), step("algorithm.name=dapo plan.rounds=3")
    assert dynamic.part(GENERATION_TERMS) == pytest.approx(2 * plain.part(GENERATION_TERMS))
    assert more.terms["tail"] == pytest.approx(3 * plain.terms["tail"])
    assert dynamic.part(TRAINING_TERMS) == plain.part(TRAINING_TERMS)


def test_one_step_off_waits_only_for_the_slower_side(user):
    for generators, slower in ((2, GENERATION_TERMS), (14, TRAINING_TERMS)):
        time = step(f"rollout.gpus={generators}")
        assert time.seconds == pytest.approx(time.part(slower) + time.part(SYNC_TERMS)) and time.limit in slower


@pytest.mark.parametrize(
    "name",
    [
        "Qwen/Qwen3-8B",
        "deepseek-ai/DeepSeek-V3",
        "openai/gpt-oss-20b",
        "Qwen/Qwen3.5-35B-A3B-Base",
        "zai-org/GLM-4.5-Air",
    ],
)
def test_it_counts_the_flops_that_the_trainer_counts(name):
    config = shapes.shipped()[name]
    fewer = config.get("text_config", config) | {"num_hidden_layers": 4}
    model = models.of_config(config | {"text_config": fewer} if "text_config" in config else fewer, name)
    costs = ModelCosts(model)
    ours = sum(2 * (layer.dense + layer.active) + layer.mixer.flops(1) for layer in costs.layers) + 2 * costs.head
    assert ours == pytest.approx(Flops(model).forward([(1, 1)], 1))


def test_no_layout_of_a_grid_beats_the_search(user):
    fit = benchmark.fit_of(f"{EIGHT} train.micro_batch_tokens=4096 train.optimizer_on_host=false gpus=8")
    keys = ("train.tp", "train.pp", "train.recompute", "rollout.tp", "rollout.gpu_memory_utilization")
    timer, times = Timer(fit, fit.layout), []
    for values in itertools.product((1, 2, 4, 8), (1, 2, 4), (False, True), (1, 2, 8), (0.6, 0.85)):
        candidate = fit.settings.changed(dict(zip(keys, values, strict=True)))
        try:
            memory = fit.estimator.whole(candidate, 8)
        except UserError:
            continue
        if fit.holds(memory.phases["train"], search.WIDE_MARGIN) and not fit.problems(memory):
            times.append(timer.step(candidate).seconds)
    assert len(times) > 50 and search.fastest(fit, keys).time.seconds <= min(times) + 1e-6 < max(times) / 1.2


def test_a_slow_layout_gets_a_faster_one_and_that_gets_none(user):
    slow = (*EIGHT.split(), "train.tp=8", "train.recompute=true")
    found = plan(user, *slow)
    assert found["fits"] and found["proposal"] is None and "train.recompute=false" in found["faster"]
    assert f"faster        {' '.join(found['faster'])}" in user("plan", *slow).stdout
    better = plan(user, *slow, *found["faster"])
    assert better["fits"] and better["faster"] is None
    assert better["seconds_per_step"] == pytest.approx(found["proposed_seconds_per_step"])


def test_a_margin_of_two_percent_is_not_a_fit(user):
    given = (*EIGHT.split(), "train.tp=1", "rollout.max_new_tokens=1024")
    needed = sum(plan(user, *given)["phases_gib"]["train"].values())
    tight = plan(user, *given, f"cluster.gpu_memory_gib={needed * 1.02}")
    assert not tight["fits"] and "leaves less than the margin" in tight["problems"][0] and tight["proposal"]
    assert plan(user, *given, f"cluster.gpu_memory_gib={needed * 1.1}")["fits"]


def test_kept_sets_and_routes_take_host_memory(user):
    moe = shapes.shipped()["Qwen/Qwen3-30B-A3B"] | {"num_hidden_layers": 2, "num_experts": 8}
    user.write("model/config.json", json.dumps(moe))

    def host(arguments=""):
        return benchmark.fit_of(f"recipe=r.yaml cluster=h100 {arguments}").memory.host

    tokens = 2 * (512 // 8) * 2048  # those that a rank owns, and those that it trains on
    assert host("rollout.top_k=50") - host() == tokens * (50 + 1) * 4
    assert host("train.routing_replay=vllm") - host() == tokens * 2 * 8


def test_the_adapters_of_a_model_without_a_family_are_counted(user):
    llama = shapes.shipped()["meta-llama/Llama-3.1-8B"]
    given, counts = ("recipe=r.yaml", "cluster=h100", "train.backend=fsdp", "lora.rank=8"), []
    for config in (llama, llama | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}):
        user.write("model/config.json", json.dumps(config))
        counts.append(plan(user, *given)["trained_parameters"])
    assert counts[0] == counts[1] and "21M trained" in user("plan", *given).stdout


@pytest.mark.full
def test_the_manual_has_the_current_comparison_with_published_speeds(user, capsys):
    benchmark.published()
    table = capsys.readouterr().out.partition("\n\n")[0]
    assert table in (Path(__file__).parents[3] / "docs/planning.md").read_text(), "run python -m benchmarks.plan"
