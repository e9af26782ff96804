"""Compares each algorithm's loss and gradients with its formula, written out token by token for transformers."""

import math
import random

import pytest
import torch

from tests.support import reference, tiny
from tests.support.bare import each_case, weights_of
from tests.support.gradient_check import assembled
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
    # Every per-token column is in play, and must be masked alike.
    "loss mask": {"kl_coef": 0.3, "importance_cap": 1.2, "average": "sequence"},
    "distillation with a loss mask": {"name": "distillation"},
}


def make_samples(name, masked):
    """Three share a prompt. vLLM's log-probs are made up, near a uniform guess."""
    draw = random.Random(1)
    prompts = [draw.choices(range(len(tiny.VOCABULARY)), k=k) for k in (9, 4, 6)]
    samples = []
    for id, (prompt, n) in enumerate(zip([0, 0, 0, 1, 2, 2], LENGTHS, strict=True)):
        response, rollout = draw.choices(range(len(tiny.VOCABULARY)), k=n), [draw.uniform(-5, -3) for _ in range(n)]
        samples.append(Sample(id, prompts[prompt], response, rollout, id == 3, advantage=ADVANTAGES[id]))
        if name == "sft":
            samples[-1].rollout_logprobs = None
        if name == "sft" or masked:
            samples[-1].loss_mask = [at % 7 < 4 for at in range(n)]
    return samples


def second_update(bare):
    """The first moves the policy away from the old one."""
    from trainer import backends
    from trainer.weights.pretrained import Pretrained

    config, model = bare.config, bare.base.architecture
    samples = make_samples(config.algorithm.name, "loss mask" in config.name)[bare.world.rank :: bare.world.size]
    if config.teacher.path:
        pretrained = Pretrained(bare.base.folder / config.teacher.path, "teacher")
        teacher = backends.teacher(config, pretrained, model.vocabulary, bare.world.size, bare.device, lambda: None)
        teacher.weights.restore()
        bare.learner.teacher_forward(teacher, samples)
    if config.generates:
        bare.learner.compute_old_logprobs(samples)
    bare.learner.update(samples, 3e-4)
    sums = bare.learner.update(samples, 0.0)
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


def written_out(model, base, teacher, settings, masked):
    name, answers = settings.get("name", "grpo"), []
    temperature = 1.0 if name == "sft" else TEMPERATURE
    for sample in make_samples(name, masked):
        if sample.truncated and settings.get("mask_truncated"):
            continue
        new = reference.distributions(model, sample, temperature)
        with torch.no_grad():
            other = reference.distributions(teacher if name == "distillation" else base, sample, temperature)
        terms = []
        for at, token in enumerate(sample.response):
            if sample.loss_mask and not sample.loss_mask[at]:
                continue
            if name == "distillation":
                terms.append(reverse_kl(new[at], other[at]))
            elif name != "sft":
                old, rollout = other[at, token], sample.rollout_logprobs[at]
                terms.append(policy_gradient(new[at, token], old, old, rollout, sample.advantage, settings))
            else:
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
        case = COMMON | (layout or {}) | {"name": name, "model.path": student, "algorithm": CHANGES[name]}
        case |= {} if "sft" in name else {"rollout.temperature": TEMPERATURE}
        cases.append(case | ({"teacher": {"path": teacher, "top_k": TOP}} if "distillation" in name else {}))
    outcomes = {}
    for name, results in zip(names, each_case(folder, ranks, second_update, cases), strict=True):
        model = reference.load(student, results[0]["weights"])
        loss = written_out(model, reference.load(student), reference.load(teacher), CHANGES[name], "loss mask" in name)
        loss.backward()
        found, expected = assembled(results), reference.gradients(model)
        errors = {key: reference.relative_error(found[key], expected[key]) for key in expected}
        assert {key: error for key, error in errors.items() if not error < 1e-4} == {}, name
        assert results[0]["sums"]["loss"] == pytest.approx(loss.item(), rel=1e-4), name
        outcomes[name] = results[0]["sums"], expected["lm_head.weight"]
    return outcomes
