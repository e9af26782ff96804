"""Each algorithm's loss and gradients in Megatron, against transformers with the formula written out token by token."""

import itertools
import math
import random

import pytest
import torch

from tests.engines.test_parallel import assembled
from tests.support import reference, tiny
from tests.support.bare import each_case, weights_of
from trainer.batch.samples import Sample

TEMPERATURE, TOP = 0.7, 5
ADVANTAGES = [1.5, -0.7, 0.0, -1.1, 0.8, 0.0]
LENGTHS = [12, 30, 4, 25, 1, 9]
COMMON = {"train.betas": [0, 0.9], "train.max_grad_norm": 0, "train.micro_batch_tokens": 45}
CHANGES = {
    "grpo": {},
    "low clip": {"clip": 0.05, "clip_high": 0.2},
    "high clip": {"clip_high": 0.05},
    "dual clip": {"dual_clip": 1.05},
    "sequence": {"average": "sequence"},
    "kl": {"kl_coef": 0.3},
    "importance": {"importance_cap": 1.2},
    "masked": {"mask_truncated": True},
    "masked sequence": {"mask_truncated": True, "average": "sequence"},
    "dapo": {"name": "dapo", "clip_high": 0.28, "dual_clip": 10.0},
    "sft": {"name": "sft"},
    "sft sequence": {"name": "sft", "average": "sequence"},
    "distillation": {"name": "distillation"},
}


def make_samples(name):
    """Three share a prompt. vLLM's log-probs are made up, near a uniform guess."""
    draw = random.Random(1)
    prompts = [draw.choices(range(len(tiny.VOCABULARY)), k=k) for k in (9, 4, 6)]
    samples = []
    for id, (prompt, n) in enumerate(zip([0, 0, 0, 1, 2, 2], LENGTHS, strict=True)):
        response, rollout = draw.choices(range(len(tiny.VOCABULARY)), k=n), [draw.uniform(-5, -3) for _ in range(n)]
        samples.append(Sample(id, prompts[prompt], response, rollout, id == 3, advantage=ADVANTAGES[id]))
        if name == "sft":
            samples[-1].rollout_logprobs, samples[-1].spoken = None, [at for at in range(n) if at % 7 < 4]
    return samples


def second_update(bare):
    """The first moves the policy away from the old one."""
    from trainer import backends
    from trainer.weights.pretrained import Pretrained

    config, model = bare.config, bare.base.architecture
    samples = make_samples(config.algorithm.name)[bare.world.rank :: bare.world.size]
    if config.teacher.path:
        wiser = Pretrained(bare.base.folder / config.teacher.path, "teacher")
        teacher = backends.teacher(config, wiser, model.vocabulary, bare.world.size, bare.device, lambda: None)
        teacher.weights.restore()
        bare.learner.consult(teacher, samples, 0)
    if config.generates:
        bare.learner.remember_logprobs(samples, 0)
    bare.learner.update(samples, 0, 3e-4)
    sums = bare.learner.update(samples, 0, 0.0)
    moments = [(region, view.clone().numpy()) for kind, region, view in bare.policy.state() if kind == "exp_avg"]
    return {"sums": sums, "moments": moments, "weights": weights_of(bare), "shapes": model.tensors, "peft": {}}


def policy_gradient(new, old, base, rollout, advantage, settings):
    ratio, low = torch.exp(new - old), settings.get("clip", 0.2)
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + settings.get("clip_high", low)) * advantage)
    if advantage < 0 and "dual_clip" in settings:
        gain = gain.clamp(min=settings["dual_clip"] * advantage)
    if "importance_cap" in settings:
        gain = gain * min(math.exp(old - rollout), settings["importance_cap"])
    return -gain + settings.get("kl_coef", 0) * (torch.exp(base - new) - (base - new) - 1)


def reverse_kl(student, teacher):
    best = sorted(range(len(student)), key=lambda token: -teacher[token])[:TOP]
    p, q = (logprobs[best].exp() / logprobs[best].exp().sum() for logprobs in (student, teacher))
    return (p * torch.log(p / q)).sum()


def written_out(model, base, teacher, settings):
    name, answers = settings.get("name", "grpo"), []
    temperature = 1.0 if name == "sft" else TEMPERATURE
    for sample in make_samples(name):
        if sample.truncated and settings.get("mask_truncated"):
            continue
        new = reference.distributions(model, sample, temperature)
        with torch.no_grad():
            other = reference.distributions(teacher if name == "distillation" else base, sample, temperature)
        terms = []
        for at, token in enumerate(sample.response):
            if name == "distillation":
                terms.append(reverse_kl(new[at], other[at]))
            elif name != "sft":
                old, rollout = other[at, token], sample.rollout_logprobs[at]
                terms.append(policy_gradient(new[at, token], old, old, rollout, sample.advantage, settings))
            elif at in sample.spoken:
                terms.append(-new[at, token])
        answers.append(terms)
    if settings.get("average") == "sequence":
        return sum(sum(terms) / len(terms) for terms in answers) / len(answers)
    return sum(map(sum, answers)) / sum(map(len, answers))


def check(tiny_model, folder, ranks, names, layout=None, teacher_family="qwen3", family="qwen3"):
    """Returns each case's sums and one of its gradients."""
    student = tiny_model(family)
    # Deeper and wider, with padding in its vocabulary.
    teacher = tiny_model(
        teacher_family, seed=1, num_hidden_layers=3, hidden_size=96, vocab_size=len(tiny.VOCABULARY) + 9
    )
    cases = []
    for name in names:
        case = COMMON | (layout or {}) | {"model.path": student, "algorithm": CHANGES[name]}
        case |= {} if "sft" in name else {"rollout.temperature": TEMPERATURE}
        cases.append(case | ({"teacher": {"path": teacher, "top_k": TOP}} if name == "distillation" else {}))
    outcomes = {}
    for name, results in zip(names, each_case(folder, ranks, second_update, cases), strict=True):
        model = reference.load(student, results[0]["weights"])
        loss = written_out(model, reference.load(student), reference.load(teacher), CHANGES[name])
        loss.backward()
        found, expected = assembled(results), reference.gradients(model)
        errors = {key: reference.relative_error(found[key], expected[key]) for key in expected}
        assert {key: error for key, error in errors.items() if not error < 1e-4} == {}, name
        assert results[0]["sums"]["loss"] == pytest.approx(loss.item(), rel=1e-4), name
        outcomes[name] = results[0]["sums"], expected["lm_head.weight"]
    return outcomes


def test_each_loss_matches_its_formula_and_each_setting_changes_the_gradient(tiny_model, tmp_path):
    outcomes = check(tiny_model, tmp_path, 2, list(CHANGES))
    for one, other in itertools.combinations(outcomes, 2):
        assert reference.relative_error(outcomes[one][1], outcomes[other][1]) > 0.01, (one, other)
    sums = {name: outcome[0] for name, outcome in outcomes.items()}
    # Answers without a gradient are still measured, but with no backward pass.
    assert [sums[name]["forward_only"] for name in ("grpo", "kl", "masked", "sft")] == [2, 0, 3, 0]
    assert sums["masked"]["response_tokens"] == sum(LENGTHS) and 0 < sums["importance"]["capped_share"] < sum(LENGTHS)
    assert sums["masked"]["prob_error"] == pytest.approx(sums["kl"]["prob_error"])


@pytest.mark.parametrize(
    "layout", [{"train.tp": 2, "train.pp": 2}, pytest.param({"train.tp": 2, "train.cp": 2}, marks=pytest.mark.full)]
)
def test_every_algorithm_inherits_the_parallelism(tiny_model, tmp_path, layout):
    check(tiny_model, tmp_path, 4, ["masked sequence", "sft", "distillation"], layout)


def test_a_dense_student_learns_from_a_teacher_with_parallel_experts(tiny_model, tmp_path):
    check(tiny_model, tmp_path, 2, ["distillation"], {"train.ep": 2, "train.cp": 2}, "qwen3_moe")


@pytest.mark.full
def test_answers_without_a_gradient_are_left_out_under_parallel_experts(tiny_model, tmp_path):
    outcomes = check(tiny_model, tmp_path, 4, ["grpo", "masked"], {"train.ep": 2, "train.pp": 2}, family="qwen3_moe")
    assert [sums["forward_only"] for sums, _ in outcomes.values()] == [2, 3]
