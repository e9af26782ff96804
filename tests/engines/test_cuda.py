"""What only a GPU would run, checked against the installed libraries without one."""

import inspect
import os

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.cuda_config import pretend
from tests.support.harness import wrap
from trainer.core.errors import UserError
from trainer.devices import cuda, numa


def test_a_rank_takes_its_own_gpu_in_bfloat16():
    device, calls = pretend()
    calls["set_device"].assert_called_once_with(torch.device("cuda", 1))
    assert (device.dtype, device.backend) == (torch.bfloat16, "nccl")


def test_a_rank_that_srun_has_not_bound_takes_its_own_share_of_the_cpus(monkeypatch):
    for name, value in {"RL_DIVIDE_CPUS": "yes", "RL_CPUS": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    allowed = os.sched_getaffinity(0)
    (share,) = {frozenset(call.args[1]) for call in pretend()[1]["affinity"].call_args_list}
    assert share < allowed and len(share) <= len(allowed) // 2


def test_float32_is_refused_on_a_gpu():
    with pytest.raises(UserError, match=r"model.dtype=float32: .* use auto or bfloat16"):
        cuda.Cuda(0, "float32")


def test_a_rank_that_cannot_see_its_gpu_says_why(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="local rank 3 sees only 1 GPU"):
        cuda.Cuda(3, "auto")


def calls_fit_the_gpu_worker(job):
    """Each call that reaches the CPU worker in one turn is bound to the GPU worker's signature."""
    from vllm.v1.executor.uniproc_executor import UniProcExecutor
    from vllm.v1.worker.gpu_worker import Worker

    seen = []

    @wrap(UniProcExecutor, "collective_rpc")
    def _(call, executor, method, timeout=None, args=(), kwargs=None, **options):
        if isinstance(method, str):
            bound = inspect.signature(getattr(Worker, method)).bind(None, *args, **kwargs or {})
            seen.append((method, {k: v for k, v in bound.arguments.items() if k in ("level", "tags")}))
        return call(executor, method, timeout, args, kwargs, **options)

    with job.generating():
        pass
    return [call for call in seen if call[0] in ("sleep", "wake_up", "reload_weights")]


def test_a_turn_makes_calls_that_vllms_gpu_worker_takes(new_run):
    assert new_run().go(body=calls_fit_the_gpu_worker).results()[0] == [
        ("wake_up", {"tags": ["weights"]}),
        ("reload_weights", {}),
        ("wake_up", {"tags": ["kv_cache"]}),
        ("sleep", {"level": 2}),
    ]


def pass_over_fake_gpu_tensors(job):
    """Fake tensors refuse to mix devices, and check shapes and strides, as real ones do."""
    from trainer.backends.ops import flash, grouped_mm, head
    from trainer.batch.packed import TokenStats, collate
    from trainer.batch.samples import Sample
    from trainer.learner.objective import micro_batch_loss

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, device="cuda:0", dtype=dtype)

    samples = [Sample(n, [1, 2, 3], [4] * n, [0.0] * n, False, [0.0] * n, [0.0] * n, 1.0) for n in (1, 2)]
    batch = collate(samples, lambda _: 1 / 3)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        batch = batch.to(torch.device("cuda", 0))
        query, key, value = (empty(rows, n, 128) for rows, n in ((4, 8), (7, 2), (7, 2)))
        hidden = flash.attend(query, key, value, batch, 0.1) + flash.attend(query, key, value, batch, 0.1, 4, empty(8))
        hidden = grouped_mm.grouped(hidden.flatten(1), empty(2, 512, 1024).mT, empty(2, dtype=torch.int32))
        rows, alone = hidden.index_select(0, batch.target_rows), torch.distributed.group.WORLD
        found = head.token_stats(rows, empty(50, 512), batch.targets[:, None], alone, temperature=0.7, vocabulary=50)
        stats = TokenStats(found.select(1, 1), found.select(1, 0), found)
        value, _ = micro_batch_loss(stats, batch, job.learner.algorithm.loss)
    return [(tuple(each.shape), str(each.dtype), str(each.device)) for each in (hidden, stats.logprobs, value)]


def test_attention_experts_head_and_loss_run_on_fake_gpu_tensors(new_run):
    assert new_run().go(body=pass_over_fake_gpu_tensors).results()[0] == [
        ((4, 512), "torch.bfloat16", "cuda:0"),
        ((3,), "torch.float32", "cuda:0"),
        ((), "torch.float32", "cuda:0"),
    ]


def test_offload_buffers_are_pinned_host_memory():
    device, _ = pretend()
    with FakeTensorMode():
        like = torch.empty(5, dtype=torch.uint8, device="cuda:0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", lambda shape, **options: (tuple(shape), options))
        assert device.host_buffer(like) == ((5,), {"dtype": torch.uint8, "device": "cpu", "pin_memory": True})


@pytest.fixture
def gb200(tmp_path):
    """Two Grace CPUs, and NUMA nodes without CPUs for the GPUs' memory."""
    for number, cpus in {0: "0-71", 1: "72-100,101-143", 2: "", 10: "", 18: "", 26: ""}.items():
        folder = tmp_path / f"devices/system/node/node{number}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(cpus + "\n")
    for gpu, node in {"near-1": 1, "own-memory": 10, "unknown": -1}.items():
        (tmp_path / "bus/pci/devices" / gpu).mkdir(parents=True)
        (tmp_path / "bus/pci/devices" / gpu / "numa_node").write_text(f"{node}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("gpu", "local_rank", "allowed", "chosen"),
    [
        ("near-1", 0, range(144), range(72, 144)),
        ("own-memory", 1, range(144), range(72)),
        ("own-memory", 2, range(144), range(72, 144)),
        ("unknown", 3, range(144), range(72, 144)),
        ("near-1", 0, range(36), range(36)),  # Slurm has bound the rank elsewhere
        ("near-1", 0, range(40, 76), range(40, 76)),  # too few of its CPUs are near
    ],
)
def test_only_numa_nodes_with_cpus_are_chosen(gb200, gpu, local_rank, allowed, chosen):
    assert numa.choose_cpus(gpu, local_rank, 4, set(allowed), gb200) == set(chosen)


def test_without_a_numa_tree_the_cpus_stay(tmp_path):
    assert numa.choose_cpus("any", 0, 4, {3, 4}, tmp_path) == {3, 4}
