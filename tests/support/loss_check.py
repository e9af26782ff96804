"""Compares each algorithm's loss and gradients with its formula, written out token by token for transformers."""

import math
import random

import pytest
import torch

from tests.support import reference, tiny
from tests.support.bare import each_case, weights_of
from tests.support.gradient_check import assembled
from trainer.batch.kept import KeptSets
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
    "gspo": {"loss": "gspo", "clip": 0.3, "clip_high": 0.1},
    "gspo by token": {"loss": "gspo", "clip": 0.3, "clip_high": 0.1, "average": "token"},
    "cispo": {"loss": "cispo", "cispo_cap": 1.1},
    "sapo": {"loss": "sapo", "sapo_tau_pos": 3.0, "sapo_tau_neg": 5.0},
    "dppo": {"loss": "dppo", "dppo_threshold": 0.003},
    "dr. grpo": {"average": "constant"},
    "entropy": {"entropy_coef": 2.0},
    "token mask": {"token_mask": [0.6, 1.8]},
    "sequence mask": {"sequence_mask": [0.9, 1.25]},
    "product mask": {"sequence_mask": [0.4, 3.0], "sequence_ratio": "product", "importance_cap": 1.5},
    "own": {"loss": "own.py:loss", "loss_kwargs": {"beta": 0.5}, "keep_reference": True},
    "top-k": {"kl_coef": 0.3},
    "gspo, top-k, entropy and a loss mask": {
        "loss": "gspo",
        "clip": 0.3,
        "clip_high": 0.1,
        "entropy_coef": 2.0,
        "token_mask": [0.1, 9.0],
    },
    "own with top-k and a loss mask": {"loss": "own.py:loss", "loss_kwargs": {"beta": 0.5}, "keep_reference": True},
}
NEW_TOKENS = 40
# It depends on a whole sample, and has a gradient where the advantage is 0.
OWN_LOSS = """
def loss(logprobs, old_logprobs, advantages, beta, **more):
    drift = (logprobs - more["reference_logprobs"]).cumsum(0)
    per_token = -advantages * (logprobs - old_logprobs).exp() + beta * drift**2 - more["entropy"]
    return per_token, {"samples": 1, "kl": logprobs * 0 + 2}
"""


def make_samples(name, case):
    """Three share a prompt. vLLM's log-probs are made up, near a uniform guess."""
    draw = random.Random(1)
    prompts = [draw.choices(range(len(tiny.VOCABULARY)), k=k) for k in (9, 4, 6)]
    samples = []
    for id, (prompt, n) in enumerate(zip([0, 0, 0, 1, 2, 2], LENGTHS, strict=True)):
        response, rollout = draw.choices(range(len(tiny.VOCABULARY)), k=n), [draw.uniform(-5, -3) for _ in range(n)]
        samples.append(Sample(id, prompts[prompt], response, rollout, id == 3, advantage=ADVANTAGES[id]))
        if name == "sft":
            samples[-1].rollout_logprobs = None
        if name == "sft" or "loss mask" in case:
            samples[-1].loss_mask = [at % 7 < 4 for at in range(n)]
        if "top-k" in case:
            samples[-1].kept = KeptSets.of([kept_set(token, at) for at, token in enumerate(response)])
    return samples


def kept_set(token, at):
    """From one token to the whole vocabulary. Small sets leave a tensor-parallel rank with none."""
    return sorted({(token + step) % len(tiny.VOCABULARY) for step in range([1, 2, 9, 30, 99][at % 5])})


def second_update(bare):
    """The first moves the policy away from the old one."""
    from trainer import backends
    from trainer.weights.pretrained import Pretrained

    config, model = bare.config, bare.base.architecture
    samples = make_samples(config.algorithm.name, config.name)[bare.world.rank :: bare.world.size]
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


def policy_loss(new, old, entropy, advantage, settings):
    """The loss of each of one sample's trained tokens."""
    ratio, kind = torch.exp(new - old), settings.get("loss", "ppo")
    if kind == "cispo":
        return -ratio.detach().clamp(max=settings["cispo_cap"]) * advantage * new
    if kind == "sapo":
        tau = settings["sapo_tau_pos" if advantage > 0 else "sapo_tau_neg"]
        return -4 / tau / (1 + torch.exp(-tau * (ratio - 1))) * advantage
    if kind == "dppo":
        change, limit = new.exp() - old.exp(), settings["dppo_threshold"]
        return torch.where(change > limit if advantage > 0 else change < -limit, 0, -ratio * advantage)
    if kind.startswith("own"):
        drift = torch.stack([(new - old)[: at + 1].sum() for at in range(len(new))])
        return -advantage * ratio + 0.5 * drift**2 - entropy
    low, high = settings.get("clip", 0.2), settings.get("clip_high", settings.get("clip", 0.2))
    if kind == "gspo":
        low, high = settings.get("clip", 3e-4), settings.get("clip_high", 4e-4)
        of_sample = ratio.prod() ** (1 / len(ratio))
        # As the paper defines it, unless tokens have weights of their own. For those it gives the token form.
        ratio = of_sample.detach() * ratio / ratio.detach() if "token_mask" in settings else of_sample.expand(len(new))
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    if advantage < 0 and "dual_clip" in settings:
        gain = gain.clamp(min=settings["dual_clip"] * advantage)
    return -gain


def mismatch_weights(old, rollout, settings):
    ratios = [math.exp(ours - theirs) for ours, theirs in zip(old.tolist(), rollout, strict=True)]
    weights = [min(ratio, settings["importance_cap"]) if "importance_cap" in settings else 1 for ratio in ratios]
    if bounds := settings.get("token_mask"):
        weights = [ratio if bounds[0] <= ratio <= bounds[1] else 0 for ratio in ratios]
    if bounds := settings.get("sequence_mask"):
        whole = math.prod(ratios) ** (1 if settings.get("sequence_ratio") == "product" else 1 / len(ratios))
        weights = weights if bounds[0] <= whole <= bounds[1] else [0] * len(ratios)
    return torch.tensor(weights, dtype=torch.float64)


def policy_gradient(now, before, sample, trained, settings):
    """The old policy is also the base model."""

    def logprobs(every):
        sets = [kept_set(sample.response[at], at) if sample.kept else slice(None) for at in trained]
        terms = zip(trained, sets, strict=True)
        return torch.stack([every[at, sample.response[at]] - every[at, kept].exp().sum().log() for at, kept in terms])

    new, old, entropy = logprobs(now), logprobs(before), -(now.exp() * now).sum(-1)[trained]
    weights = mismatch_weights(old, [sample.rollout_logprobs[at] for at in trained], settings)
    penalty = settings.get("kl_coef", 0) * (torch.exp(old - new) - (old - new) - 1)
    bonus = settings.get("entropy_coef", 0) * entropy
    return weights * policy_loss(new, old, entropy, sample.advantage, settings) + penalty - bonus


def reverse_kl(student, teacher):
    best = sorted(range(len(student)), key=lambda token: -teacher[token])[:TOP]
    p, q = (logprobs[best].exp() / logprobs[best].exp().sum() for logprobs in (student, teacher))
    return (p * torch.log(p / q)).sum()


def written_out(model, base, teacher, settings, case):
    name, answers = settings.get("name", "grpo"), []
    temperature = 1.0 if name == "sft" else TEMPERATURE
    for sample in make_samples(name, case):
        if sample.truncated and settings.get("mask_truncated"):
            continue
        new = reference.distributions(model, sample, temperature)
        with torch.no_grad():
            other = reference.distributions(teacher if name == "distillation" else base, sample, temperature)
        trained = [at for at in range(len(sample.response)) if not sample.loss_mask or sample.loss_mask[at]]
        if name == "distillation":
            answers.append([reverse_kl(new[at], other[at]) for at in trained])
        elif name == "sft":
            answers.append([-new[at, sample.response[at]] for at in trained])
        else:
            answers.append(policy_gradient(new, other, sample, trained, settings))
    average = settings.get("average", "sequence" if settings.get("loss") in ("gspo", "sapo") else "token")
    if average == "sequence":
        return sum(sum(terms) / len(terms) for terms in answers) / len(answers)
    if average == "constant":
        return sum(map(sum, answers)) / (len(answers) * NEW_TOKENS)
    return sum(map(sum, answers)) / sum(map(len, answers))


def check(tiny_model, folder, ranks, names, layout=None, teacher_family="qwen3", family="qwen3"):
    """Returns each case's sums and one of its gradients."""
    student = tiny_model(family)
    # Deeper and wider, with padding in its vocabulary.
    teacher = tiny_model(
        teacher_family, seed=1, num_hidden_layers=3, hidden_size=96, vocab_size=len(tiny.VOCABULARY) + 9
    )
    cases = []
    (folder / "own.py").write_text(OWN_LOSS)
    for name in names:
        case = COMMON | (layout or {}) | {"name": name, "model.path": student, "algorithm": CHANGES[name]}
        case |= {} if "sft" in name else {"rollout.temperature": TEMPERATURE, "rollout.max_new_tokens": NEW_TOKENS}
        case |= {"algorithm.loss": f"{folder}/own.py:loss"} if name.startswith("own") else {}
        case |= {"rollout.top_k": 99} if "top-k" in name else {}
        cases.append(case | ({"teacher": {"path": teacher, "top_k": TOP}} if "distillation" in name else {}))
    outcomes = {}
    for name, results in zip(names, each_case(folder, ranks, second_update, cases), strict=True):
        model = reference.load(student, results[0]["weights"])
        loss = written_out(model, reference.load(student), reference.load(teacher), CHANGES[name], name)
        loss.backward()
        found, expected = assembled(results), reference.gradients(model)
        errors = {key: reference.relative_error(found[key], expected[key]) for key in expected}
        assert {key: error for key, error in errors.items() if not error < 1e-4} == {}, name
        assert results[0]["sums"]["loss"] == pytest.approx(loss.item(), rel=1e-4), name
        outcomes[name] = results[0]["sums"], expected["lm_head.weight"]
    return outcomes
