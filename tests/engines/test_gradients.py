"""Megatron's gradients and updates against transformers', for every parameter."""

import functools
import random

import numpy as np
import pytest
import torch

from tests.support import reference, tiny
from tests.support.bare import weights_of
from trainer.batch.samples import Sample

ADVANTAGES = [1.5, -0.7, 0.4, -1.1]
TEMPERATURE, CLIP, KL = 0.7, 0.15, 0.3
BUDGETS = [1, 215, 4096]  # four, two and one micro-batches on one rank
# Which samples each rank keeps. Some layouts leave a rank with one short sample, or with none.
LAYOUTS = {1: [[[0, 1, 2, 3]]], 2: [[[0, 3], [1, 2]], [[1, 2, 3], [0]], [[], [0, 1, 2, 3]]]}
SETTINGS = {"rollout.temperature": TEMPERATURE, "algorithm.clip": CLIP, "algorithm.kl_coef": KL}
# With no momentum and no clipping, Adam's first moment is the gradient that reached the optimizer.
BARE = SETTINGS | {"train.betas": [0, 0.9], "train.max_grad_norm": 0, "train.micro_batch_tokens": None}
BARE["train.chunk_logits"] = 64 * len(tiny.VOCABULARY)  # several chunks, as with a real vocabulary


def make_samples():
    draw = functools.partial(random.Random(0).choices, range(len(tiny.VOCABULARY)))
    return [
        Sample(id, draw(k=5 + id), draw(k=n), [0.0] * n, False, advantage=ADVANTAGES[id])
        for id, n in enumerate([1, 3, 50, 200])
    ]


def own(job, samples, layout):
    return [samples[id] for id in layout[job.world.rank]]


def gradients_after_an_update(job):
    """The update moves the policy away from the old and the reference one, so that clipping and KL both act."""
    from trainer.learner import Learner

    samples, layouts = make_samples(), LAYOUTS[job.world.size]
    job.learner.compute_old_logprobs(own(job, samples, layouts[0]))
    for logprobs in job.world.all_gather({s.id: s.old_logprobs for s in samples if s.old_logprobs}):
        for id, values in logprobs.items():
            samples[id].old_logprobs = values
    job.learner.update(own(job, samples, layouts[0]), 3e-4)
    cases = []
    for layout in layouts:
        for budget in BUDGETS:
            learner = Learner(job.config, job.learner.algorithm, job.policy, job.world, budget)
            sums = learner.update(own(job, samples, layout), 0.0)
            moments = [(region, view.clone().numpy()) for kind, region, view in job.policy.state() if kind == "exp_avg"]
            cases.append((sums, moments))
    return weights_of(job), cases


def check_gradients(run, ranks, tolerance):
    results = run.go(ranks, body=gradients_after_an_update).results()
    folder, samples = run.settings["model"]["path"], make_samples()
    base, model = reference.load(folder), reference.load(folder, results[0][0])
    clip = run.settings["algorithm"]["clip"]
    loss, clipped = reference.loss(model, base, base, samples, ADVANTAGES, TEMPERATURE, clip, KL)
    loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    every = torch.cat([reference.distributions(model, sample, TEMPERATURE) for sample in samples]).detach()

    cases = list(zip(*(cases for _, cases in results), strict=True))
    assert len(cases) == len(LAYOUTS[ranks]) * len(BUDGETS)
    for case in cases:
        found = {name: np.full(gradient.shape, np.nan) for name, gradient in expected.items()}
        for region, values in (moment for _, moments in case for moment in moments):
            found[region.name][region.index()] = values
        errors = {name: reference.relative_error(found[name], expected[name]) for name in expected}
        assert {name: error for name, error in errors.items() if not error < tolerance} == {}
        sums = case[0][0]
        assert sums["response_tokens"] == 254
        assert sums["loss"] == pytest.approx(loss.item(), rel=tolerance)
        assert sums["entropy"] == pytest.approx(-(every.exp() * every).sum().item(), rel=tolerance)
        norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
        assert sums["grad_norm"] == pytest.approx(norm.item(), rel=tolerance)
    return clipped, sums


MODELS = {"llama": ("llama", {}), "llama3": ("llama", {"rope_parameters": tiny.LLAMA3})}
MODELS |= {"qwen2": ("qwen2", {}), "qwen3": ("qwen3", {})}
EVERYDAY = [("llama3", False, 1, False), ("qwen2", True, 2, True)]
EVERY = [(m, t, r, c) for m in MODELS for t in (False, True) for r in (1, 2) for c in (False, True)]


@pytest.mark.parametrize(
    ("model", "tied", "ranks", "recompute"),
    [pytest.param(*case, marks=() if case in EVERYDAY else pytest.mark.full) for case in EVERY],
)
def test_gradients_equal_transformers_however_samples_are_shared_out(new_run, tmp_path, model, tied, ranks, recompute):
    family, config = MODELS[model]
    folder = tiny.make_model(tmp_path / "model", family, tie_word_embeddings=tied, **config)
    clipped, sums = check_gradients(new_run(BARE | {"model.path": folder, "train.recompute": recompute}), ranks, 2e-5)
    assert 0.02 < clipped < 0.98
    assert sums["clipped_share"] == round(clipped * 254)
    assert sums["kl"] / 254 > 1e-3


@pytest.mark.full
def test_overlapping_the_reduction_leaves_gradients_unchanged(new_run, tmp_path):
    folder = tiny.make_model(tmp_path / "model", tie_word_embeddings=True)
    megatron = {"overlap_grad_reduce": True, "bucket_size": 10000}
    check_gradients(new_run(BARE | {"model.path": folder, "train.megatron": megatron}), 2, 2e-5)


@pytest.mark.full
def test_bfloat16_gradients_are_near_transformers(new_run, tmp_path):
    # Rounding would move tokens across the edge of the clipping range, so the range is wide.
    folder = tiny.make_model(tmp_path / "model", dtype="bfloat16", tie_word_embeddings=True)
    check_gradients(new_run(BARE | {"model.path": folder, "model.dtype": "bfloat16", "algorithm.clip": 0.99}), 2, 0.05)


RATES = [1e-3, 2e-3, 5e-4]
ADAMW = {"betas": (0.8, 0.95), "eps": 1e-5, "weight_decay": 0.5}


def three_updates(job):
    samples = own(job, make_samples(), LAYOUTS[job.world.size][0])
    norms = [job.learner.update(samples, lr)["grad_norm"] for lr in RATES]
    return norms, weights_of(job)


@pytest.mark.parametrize("ranks", [1, 2])
def test_updates_equal_torchs_adamw_with_clipping_and_decay(new_run, tmp_path, ranks):
    folder = tiny.make_model(tmp_path / "model", "qwen2", tie_word_embeddings=ranks == 2)
    train = {f"train.{key}": value for key, value in (ADAMW | {"max_grad_norm": 0.5}).items()}
    results = new_run(SETTINGS | train | {"model.path": folder}).go(ranks, body=three_updates).results()

    base, model = reference.load(folder), reference.load(folder)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **ADAMW)
    norms = []
    for lr in RATES:
        optimizer.zero_grad()
        reference.loss(model, model, base, make_samples(), ADVANTAGES, TEMPERATURE, CLIP, KL)[0].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    assert max(norms) > 0.5
    for found_norms, weights in results:
        assert found_norms == pytest.approx(norms, rel=2e-5)
        for (name, after), before in zip(model.named_parameters(), base.parameters(), strict=True):
            change = torch.as_tensor(weights[name]) - before.detach()
            assert reference.relative_error(change, (after - before).detach()) < 2e-4, name


def update_with_an_infinite_advantage(job):
    before = [view.clone() for _, _, view in job.policy.state()]
    samples = make_samples()
    samples[0].advantage = float("inf")
    sums = job.learner.update(samples, 1e-2)
    unchanged = all(torch.equal(old, new) for old, (_, _, new) in zip(before, job.policy.state(), strict=True))
    return sums["skipped_updates"], unchanged, job.learner.update(make_samples(), 1e-2)


def test_an_update_with_a_non_finite_gradient_is_skipped(new_run):
    ((skipped, unchanged, following),) = new_run().go(body=update_with_an_infinite_advantage).results()
    assert (skipped, unchanged) == (1, True)
    assert following["skipped_updates"] == 0
    assert following["grad_norm"] > 0
