"""An episode of several sequences counts once in the loss, against the formula written out."""

import pytest
import torch

from tests.support.scripted import TOKENS, ScriptedRun, one_rank
from trainer.batch.samples import Sample

__all__ = ["one_rank"]  # importing the fixture applies it to every test here

# For each episode its advantage, and for each of its sequences the prompt, the response and the loss mask.
EPISODES = [
    (1.5, [([1, 2], [3, 4, 1, 2], [1, 0, 0, 1]), ([1, 2, 3, 1], [4, 4], [1, 1]), ([2], [3], [1])]),
    (-0.5, [([1, 2], [2, 2, 3], [1, 1, 1])]),
    (0.7, [([1, 3], [1], [1]), ([1, 3], [2, 4], [1, 1])]),
]


def samples():
    made = []
    for id, (advantage, sequences) in enumerate(EPISODES):
        first, *rest = (
            Sample(id, prompt, response, loss_mask=list(map(bool, mask))) for prompt, response, mask in sequences
        )
        first.advantage, first.branches, first.truncated = advantage, rest, id == 2
        made.append(first)
    return made


@pytest.mark.parametrize("mask_truncated", [False, True])
@pytest.mark.parametrize("average", ["token", "sequence", "constant"])
def test_the_gradient_is_that_of_each_episodes_sampled_tokens(tmp_path, average, mask_truncated):
    learner = (
        ScriptedRun(tmp_path / "run", {"algorithm.average": average, "algorithm.mask_truncated": mask_truncated})
        .trainer()
        .learner
    )
    learner.policy.table.data = torch.randn(TOKENS, TOKENS, generator=torch.Generator().manual_seed(0))
    table, terms = learner.policy.table.detach().clone().requires_grad_(), []
    for advantage, sequences in EPISODES[: 2 if mask_truncated else 3]:
        pairs = [
            pair
            for prompt, response, mask in sequences
            for *pair, sampled in zip([prompt[-1], *response], response, mask, strict=False)
            if sampled
        ]
        terms.append(torch.stack([-advantage * table[before].log_softmax(-1)[token] for before, token in pairs]))
    losses = {
        "token": torch.cat(terms).mean(),
        "sequence": torch.stack([each.mean() for each in terms]).mean(),
        "constant": torch.cat(terms).sum() / (len(terms) * 4),
    }
    losses[average].backward()

    learner.compute_old_logprobs(batch := samples())
    assert all(len(each.old_logprobs) == len(each.response) for sample in batch for each in sample.sequences())
    sums = learner.update(batch, 0.0)
    torch.testing.assert_close(learner.policy.table.grad, table.grad)
    assert (sums["samples"], sums["response_tokens"], sums["truncated"]) == (3, 11, 1)
    assert not any(each.old_logprobs or each.advantage for each in batch[0].as_generated().sequences())
