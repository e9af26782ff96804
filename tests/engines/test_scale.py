"""The largest models at full size, on the meta device."""

import collections
import concurrent.futures

import pytest

from benchmarks.shapes import CASES
from tests.support.harness import fork_server

# From the model cards: 235B and 671B. DeepSeek's routers also have a bias that is not trained.
PARAMETERS = {"qwen3": 235_093_634_560, "deepseek": 671_026_404_352 + 58 * 256}
BUCKET = 512 * 2**20
STAGES = {"qwen3-235b": (23, 24, 24, 23), "qwen3-235b-lora": (26, 26, 26, 16)}


def account(name, ranks):
    from benchmarks import handover
    from trainer.models.parallel import RolloutLayout

    case, routes = CASES[name], {}
    for rank in ranks:
        with handover.one_rank(case, rank) as (policy, transfer):
            traffic = handover.sync_weights(policy, transfer)  # it insists on each wanted tensor once, and whole
        model, layout, route = policy.architecture, policy.layout, transfer.route
        routes[rank] = route
        largest = max(2 * weight.region.size for weight in model.weights)
        assert traffic.peak <= 3 * BUCKET + 2 * largest
        busiest = sum(bucket.load for bucket in route.buckets).max()
        assert traffic.collectives == len(route.buckets) < 2 * busiest / BUCKET  # so ranks send at the same time
        assert traffic.received <= 1.001 * sum(
            2 * region.size for regions in route.wanted.values() for region in regions
        )
        received = collections.defaultdict(list)
        for message in (message for bucket in route.buckets for slab in bucket.slabs for message in slab.receives):
            assert not any(message.region.overlap(earlier) for earlier in received[message.region.name])
            received[message.region.name].append(message.region)

    assert layout.stages == STAGES.get(name, (7, 8, 8, 8, 8, 8, 8, 6))
    assert sum(weight.region.size for weight in model.weights) == PARAMETERS[name.partition("-")[0]]
    # One replica of vLLM wants all of every tensor, and only small ones more than once.
    rollout = RolloutLayout(case.gpus, case.rollout["tp"], case.rollout.get("ep", 1), layout.experts)
    for weight in (weight for weight in model.weights if weight.layer in (0, 3, model.num_layers - 1)):
        shares = {region for rank in range(rollout.tp) for region in rollout.shares(weight, rank)}
        assert sum(region.size for region in shares) == weight.region.size, weight.name

    exchanged = 0
    for sender, receiver in ((a, b) for a in ranks for b in ranks if a != b):
        for out, into in zip(routes[sender].buckets, routes[receiver].buckets, strict=True):
            sent = [m[1:] for slab in out.slabs for m in slab.sends if m.peer == receiver]
            assert sent == [m[1:] for slab in into.slabs for m in slab.receives if m.peer == sender]
            exchanged += len(sent)
    return exchanged


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qwen3-235b" else pytest.mark.full) for name in CASES]
)
def test_it_builds_at_full_size_and_hands_over_every_tensor_once(name):
    gpus, stages = CASES[name].gpus, CASES[name].train["pp"]
    with concurrent.futures.ProcessPoolExecutor(1, fork_server()) as process:
        assert process.submit(account, name, [1, gpus - gpus // stages + 1]).result() > 100
