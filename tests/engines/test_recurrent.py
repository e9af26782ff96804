"""Recurrent layers: the delta rule against its formula, and packed samples that must not see each other."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

from tests.support import reference, tiny
from tests.support.bare import each_case
from trainer.backends.ops import recurrent
from trainer.batch.packed import offsets
from trainer.batch.recurrence import Sequences
from trainer.batch.samples import Sample

LENGTHS = (1, 70, 5)  # one is longer than a chunk


def token_by_token(query, key, value, decay, rate, states):
    """Equation 10 of "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, 2024)."""
    query, key = (F.normalize(each, dim=-1).repeat_interleave(2, 1) for each in (query, key))
    outputs, last_states = [], []
    for state, rows in zip(states, torch.arange(len(query)).split(LENGTHS), strict=True):
        for row in rows:
            state = state * decay[row].exp()[:, None, None]
            error = value[row] - torch.einsum("hk,hkv->hv", key[row], state)
            state = state + torch.einsum("h,hk,hv->hkv", rate[row], key[row], error)
            outputs.append(torch.einsum("hk,hkv->hv", query[row], state) * query.shape[-1] ** -0.5)
        last_states.append(state)
    return torch.stack(outputs), torch.stack(last_states)


def test_the_delta_rule_and_its_gradients_follow_the_formula():
    generator, tokens = torch.Generator().manual_seed(0), sum(LENGTHS)
    normal, uniform = (functools.partial(draw, generator=generator) for draw in (torch.randn, torch.rand))
    inputs = [normal(tokens, 2, 8), normal(tokens, 2, 8), normal(tokens, 4, 6), -uniform(tokens, 4) / 9]
    inputs += [uniform(tokens, 4), normal(len(LENGTHS), 4, 8, 6)]
    ours, exact = (
        [each.to(dtype, copy=True).requires_grad_() for each in inputs] for dtype in (torch.float, torch.double)
    )
    found = recurrent.delta_rule(*ours[:5], Sequences(LENGTHS, offsets(LENGTHS)), ours[5])
    expected = token_by_token(*exact)
    grads = [normal(each.shape) for each in found]
    found += torch.autograd.grad(found, ours, grads)
    expected += torch.autograd.grad(expected, exact, [grad.double() for grad in grads])
    assert max(reference.relative_error(a.detach(), b.detach()) for a, b in zip(found, expected, strict=True)) < 1e-5


def awkward_samples():
    """Prompts and responses that are shorter than the convolution, and a prompt whose first response adds no token."""
    draw = functools.partial(random.Random(1).choices, range(len(tiny.VOCABULARY)))
    groups = [(draw(k=prompt), lengths) for prompt, lengths in [(1, [4, 2]), (2, [1, 6, 1, 3]), (9, [2]), (67, [5, 8])]]
    pairs = [(prompt, draw(k=length)) for prompt, lengths in groups for length in lengths]
    return [Sample(id, prompt, response, [0.0] * len(response), False) for id, (prompt, response) in enumerate(pairs)]


def logprobs_of_awkward_samples(bare):
    samples = awkward_samples()[bare.world.rank :: bare.world.size]
    bare.learner.compute_old_logprobs(samples)
    return {sample.id: sample.old_logprobs for sample in samples}


def test_packed_samples_have_the_logprobs_that_they_have_alone(tiny_model, tmp_path):
    """With two tensor-parallel ranks, the micro-batch is padded too."""
    folder = tiny_model("qwen3_5_text", num_hidden_layers=3)
    cases = [{"model.path": folder, "train.tp": 2, "train.micro_batch_tokens": tokens} for tokens in (1, 4096)]
    model = reference.load(folder)
    expected = {sample.id: reference.logprobs(model, sample, 1.0).detach() for sample in awkward_samples()}
    for first, second in each_case(tmp_path, 2, logprobs_of_awkward_samples, cases):
        assert first | second == {id: pytest.approx(values.tolist(), abs=1e-5) for id, values in expected.items()}
