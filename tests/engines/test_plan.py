"""The plan's figures against the real modules'."""

import concurrent.futures
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.checks.plan import memory
from launcher.checks.plan.sizes import Sizes
from tests.support.bare import each_case
from tests.support.harness import fork_server
from trainer.batch.samples import Sample

TOKENS = 1024
FSDP = {"train.backend": "fsdp"}
STATES = [
    ("qwen2", {"train.tp": 2, "train.pp": 2, "model.dtype": "bfloat16"}),
    ("deepseek_v3", {"train.ep": 2, "train.freeze_router": True, "model.dtype": "bfloat16"}),
    ("qwen3_moe", {"train.ep": 2, "train.tp": 2, "lora.rank": 16}),
    ("qwen3", {"train.backend": "fsdp", "train.tp": 2}),
]


def planned(config, policy, rank, itemsize):
    sizes = Sizes(policy.architecture, config.lora, config.train.freeze_router, False)
    return memory.state(config, sizes, policy.layout, policy.layout.stage(rank), itemsize)


def real(policy):
    fsdp = not hasattr(policy, "shard_map")
    gradients = (
        4 * sum(p.to_local().numel() for p in policy.parameters.values()) if fsdp else policy.gradients.resident_bytes
    )
    optimizer = policy.optimizer_state.resident_bytes
    return {"weights": policy.weights.resident_bytes, "gradients": gradients, "optimizer": optimizer}


def state_of(bare):
    return planned(bare.config, bare.policy, bare.world.rank, bare.device.dtype.itemsize), real(bare.policy)


def test_weights_gradients_and_optimizer_state_are_within_two_percent(tiny_model, tmp_path):
    cases = [changes | {"model.path": tiny_model(family)} for family, changes in STATES]
    for case, ranks in zip(cases, each_case(tmp_path, 4, state_of, cases), strict=True):
        assert [plan for plan, _ in ranks] == [pytest.approx(found, rel=0.02) for _, found in ranks], case


def at_full_size(rank):
    from benchmarks import handover
    from trainer.config import Config

    with handover.one_rank(handover.CASES["qwen3-235b"], rank) as (policy, _):
        return planned(Config(model={"path": "a"}, data={"train": "b"}), policy, rank, 2), real(policy)


@pytest.mark.full
def test_the_same_for_235b_on_the_meta_device():
    with concurrent.futures.ProcessPoolExecutor(1, fork_server()) as process:
        for plan, found in process.map(at_full_size, (0, 20)):
            assert plan == pytest.approx(found, rel=0.02) and found["weights"] > 8 * 2**30


class Live(TorchDispatchMode):
    """The most bytes that were alive at once, of tensors made meanwhile."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "c10d":  # a collective returns the tensor that it was given to fill
            return result
        for returned, tensor in zip(
            operator._schema.returns, result if isinstance(result, tuple) else [result], strict=False
        ):
            if (
                torch.is_tensor(tensor)
                and not returned.alias_info
                and operator is not torch.ops.aten._unsafe_view.default
            ):
                self.hold(size := tensor.untyped_storage().nbytes())
                weakref.finalize(tensor.untyped_storage(), self.hold, -size)
        return result

    def hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def activations_of(bare):
    samples = [
        Sample(n, [n + 4], [4 + (n + at * at) % 40 for at in range(128)], [0.0] * 128, False, advantage=1)
        for n in range(16)  # two micro-batches, so that the second finds the gradients of the first
    ]
    with Live() as live:
        bare.learner.forward_backward(samples if bare.world.rank == 0 else [], lambda _: True)
    policy = bare.policy
    sizes = Sizes(policy.architecture, bare.config.lora, False, False)
    planned = memory.work(bare.config, sizes, policy.layout, 0, TOKENS, 4)
    if bare.config.train.backend == "fsdp":  # whose gradients are made during the pass
        planned += memory.state(bare.config, sizes, policy.layout, 0, 4)["gradients"]
    return planned / live.peak


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (
            1,
            [("llama", {}), ("qwen3", {"train.recompute": True}), ("deepseek_v3", {}), ("gpt_oss", {}), ("gemma3", {})],
        ),
        pytest.param(2, [("qwen3", {"train.tp": 2}), ("qwen3_moe", {"train.tp": 2})], marks=pytest.mark.full),
        pytest.param(1, [("llama", FSDP), ("qwen3", FSDP | {"train.recompute": True})], marks=pytest.mark.full),
    ],
)
def test_activations_are_within_a_quarter_of_the_measured_peak(tiny_model, tmp_path, ranks, cases):
    prompts = {"data.max_prompt_tokens": 1}  # as in the samples, or the plan would count copies of long prompts
    sizes = {"num_hidden_layers": 4, "intermediate_size": 256}
    settings = [changes | prompts | {"model.path": tiny_model(family, **sizes)} for family, changes in cases]
    ratios = [found[0] for found in each_case(tmp_path, ranks, activations_of, settings)]
    print("planned over measured:", ratios)
    assert ratios == [pytest.approx(1, abs=0.25)] * len(cases)
