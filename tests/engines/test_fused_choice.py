"""Which fused kernels a job uses: the setting, the check at start-up, and the agreement between ranks."""

import concurrent.futures
import importlib.metadata
import itertools
import re
import subprocess
import sys
import threading
import types
import typing
from dataclasses import replace

import pytest
import torch

from launcher.checks import shapes
from tests.support import tiny
from tests.support.bare import each_case
from tests.support.gradient_check import gradients_after_an_update, problems, settings_of
from tests.support.harness import ROOT, environment, merged
from trainer import models
from trainer.backends import kernels
from trainer.backends.ops import flash
from trainer.backends.ops.interface import PLAIN
from trainer.config import Config
from trainer.config.engines import KernelName
from trainer.core import schema
from trainer.core.errors import UserError
from trainer.devices import flash4
from trainer.devices.cpu import attention
from trainer.models.architecture import Latent

ONLY_ATTENTION = {"train.disable_kernels": [name for name in kernels.KERNELS if name != "attention"], "train.tp": 8}


def config(settings=None):
    return schema.validate(Config, merged({"model": {"path": "m"}, "data": {"train": "d"}}, settings or {}))


def model(name="Qwen/Qwen3-30B-A3B"):
    return models.of_config(shapes.shipped()[name], name)


def device(load_flash=None, synchronize=lambda: None, major=9):
    """The host, as a device that has fused kernels."""
    attention.install()
    traits = {"torch_device": torch.device("cpu"), "dtype": torch.float32, "description": "Made-up", "fuses": True}
    traits["flash_suits"] = lambda shape: flash4.suits(shape, major)
    return types.SimpleNamespace(load_flash=load_flash, synchronize=synchronize, **traits)


def chosen(on, first_problem=lambda own: own, name="Qwen/Qwen3-30B-A3B"):
    notices = []
    return kernels.choose(config(ONLY_ATTENTION), model(name), on, first_problem, notices.append), notices


def test_the_setting_names_every_kernel_and_refuses_other_names():
    assert typing.get_args(KernelName) == ("all", *kernels.KERNELS)
    with pytest.raises(UserError, match=r"train.disable_kernels.*swiglu"):
        config({"train.disable_kernels": "head,softmax"})


def test_kernels_are_turned_off_by_name_or_all_at_once_and_a_run_can_still_resume():
    some, none = (config({"train.disable_kernels": names}) for names in ("head,rope", "all"))
    assert kernels.wanted(some, model(), device()) == ["swiglu", "permutation", "accumulation", "norm"]
    assert kernels.wanted(none, model(), device()) == []
    assert some.identity() == none.identity() == config().identity()


@pytest.mark.parametrize(("major", "head_size", "used"), [(9, 256, True), (10, 128, True), (10, 256, False)])
def test_flash_attention_4_is_not_tried_for_wide_heads_with_a_window_on_blackwell(major, head_size, used):
    values = shapes.shipped()["google/gemma-3-27b-it"]
    gemma = models.of_config(values | {"head_dim": head_size}, "gemma")
    assert ("attention" in kernels.wanted(config(), gemma, device(flash4.load, major=major))) == used


@pytest.mark.parametrize(
    ("head_size", "value_size", "on_blackwell"),
    [(256, 256, True), (192, 128, True), (192, 192, False), (256, 128, False)],
)
def test_flash_attention_4_takes_any_wide_head_on_hopper_and_only_some_on_blackwell(
    head_size, value_size, on_blackwell
):
    shape = replace(model().attention[0], head_size=head_size, latent=Latent(8, 8, value_size, 1e-6))
    assert (flash4.suits(shape, 9), flash4.suits(shape, 10)) == (True, on_blackwell)


def test_a_recurrent_model_gets_its_kernels_on_both_back_ends_and_swiglu_for_its_gate():
    qwen = model("Qwen/Qwen3.5-9B-Base")
    on_fsdp = kernels.wanted(config({"train.backend": "fsdp"}), qwen, device())
    assert on_fsdp == ["head", "permutation", "convolution", "delta_rule"]
    assert "swiglu" in kernels.wanted(config({"train.megatron": {"bias_activation_fusion": True}}), qwen, device())


def test_another_version_of_flash_linear_attention_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "fla.py").write_text('__version__ = "0.7.0"')
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FLA_DISABLE_BACKEND_DISPATCH", "")  # so that it is restored
    found = kernels.check("delta_rule", kernels.KERNELS["delta_rule"], config(), model(), device())
    (pinned,) = re.findall(r"fla-core==(\S+)", (ROOT / "requirements.lock").read_text())
    assert found == f"ImportError: fla-core 0.7.0 is installed, and the trainer needs {pinned}"
    assert sys.modules["fla"] is None


def operations_and_gradients(bare):
    called = set()

    def noted(name):
        return lambda *arguments: called.add(name) or getattr(PLAIN, name)(*arguments)

    for module in bare.policy._model.model.modules():
        module.slurm_rl_ops = replace(PLAIN, convolve=noted("convolve"), delta_rule=noted("delta_rule"))
    gradients = gradients_after_an_update(bare)
    return sorted(called), [name for name in sys.modules if name.startswith("fla.")], gradients


def test_under_fsdp_qwen3_5_runs_on_our_operations_and_nothing_imports_flash_linear_attention(tiny_model, tmp_path):
    assert importlib.metadata.version("fla-core")
    settings = settings_of(tiny_model, "qwen3_5_text", "tp2 recompute", tmp_path) | {"train.backend": "fsdp"}
    (results,) = each_case(tmp_path, 2, operations_and_gradients, [settings])
    assert [result[:2] for result in results] == [(["convolve", "delta_rule"], [])] * 2
    assert problems(settings, [result[2] for result in results]) == {}
    assert "flash-linear-attention" not in (tmp_path / "log").read_text()


def test_a_name_that_turns_nothing_off_gets_a_notice():
    settings = config({"train.disable_kernels": "all,head,rope"})
    (notice,) = kernels.without_effect(settings, [model("deepseek-ai/DeepSeek-V3")], device())
    assert notice.startswith("train.disable_kernels=rope: has no effect")
    assert kernels.without_effect(settings, [model("deepseek-ai/DeepSeek-V3"), model()], device()) == []


def test_on_the_cpu_the_setting_gets_a_notice(new_run):
    attempt = new_run({"train.disable_kernels": "all"}).go(body=bool)
    assert "train.disable_kernels=all: has no effect, because this run has no such kernel on CPU" in attempt.notices


def test_keeping_weights_gathered_is_refused_on_megatron():
    with pytest.raises(UserError, match=r"train.keep_gathered=True: has no effect unless train.backend is fsdp"):
        config({"train.keep_gathered": True})


def spoiled(change):
    """Return what loads a flash attention whose gradient of the keys has gone through `change`."""

    def backward(*arguments):
        d_query, d_key, d_value = flash.TORCH.backward(*arguments)
        return d_query, change(d_key), d_value

    return lambda: replace(flash.TORCH, backward=backward)


def drifting():
    calls = itertools.count()
    return spoiled(lambda gradient: gradient * (1 + 1e-6 * next(calls)))()


def missing():
    raise ImportError("the first of many lines\nno such module")


@pytest.mark.parametrize(
    ("load", "says"),
    [
        (spoiled(lambda gradient: gradient * 1.01), "the gradient of key for attention 0: a relative error of 0.01"),
        (spoiled(lambda gradient: gradient.index_fill(0, torch.tensor(5), torch.nan)), "a relative error of nan"),
        (drifting, "the gradient of key for attention 0: two runs differ"),
        (missing, "(ImportError: no such module)"),
    ],
)
def test_a_kernel_that_fails_its_check_is_dropped_with_a_notice(load, says):
    ops, (notice,) = chosen(device(load))
    assert ops == PLAIN
    assert says in notice and "train.disable_kernels=attention" in notice


def test_a_kernel_that_passes_is_used_and_the_check_draws_no_global_random_number():
    kernel, state = spoiled(lambda gradient: gradient)(), torch.get_rng_state()
    assert chosen(device(lambda: kernel)) == (replace(PLAIN, fused={"attention"}, flash_kernel=kernel), [])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("other", [missing, None], ids=["it fails there", "that GPU lacks it"])
def test_all_ranks_drop_a_kernel_that_one_of_them_cannot_use(other):
    texts, barrier = ["", ""], threading.Barrier(2, timeout=60)

    def rank(number, load):
        def first_problem(own):
            texts[number] = own
            barrier.wait()
            first = texts[0] or texts[1]
            barrier.wait()
            return first

        return chosen(device(load), first_problem)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, (0, 1), (lambda: flash.TORCH, other))
    assert first == second and first[0] == PLAIN and len(first[1]) == 1


def test_a_check_that_leaves_the_gpu_unusable_ends_the_job_and_names_the_remedy():
    def synchronize():
        raise RuntimeError("an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match=r"left the GPU unusable; set train.disable_kernels=attention"):
        chosen(device(missing, synchronize))


def attention_scores(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, **options):
    """Return the scores and each head's values, from FlashAttention 4's arguments. Masks end at the bottom right."""
    left, right = options["window_size_left"], 0 if causal else options["window_size_right"]
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(*map(itertools.pairwise, (cu_seqlens_q, cu_seqlens_k)), strict=True):
        assert q1 - q0 <= options["max_seqlen_q"] and k1 - k0 <= options["max_seqlen_k"]
        behind = torch.arange(k1 - (q1 - q0), k1)[:, None] - torch.arange(k0, k1)
        seen[q0:q1, k0:k1] = (behind >= -right) & (behind <= (len(key) if left is None else left))
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = (torch.einsum("qhd,khd->hqk", query, key) * softmax_scale).masked_fill(~seen, -torch.inf)
    return scores, value


@pytest.mark.parametrize("name", ["openai/gpt-oss-20b", "deepseek-ai/DeepSeek-V3"])
def test_flash_attention_4_is_asked_for_the_attention_of_the_reference(monkeypatch, name):
    """The real kernels need a GPU, so this runs over a stand-in. It covers windows, sinks and narrow values."""

    def forward(query, key, value, return_lse, **options):
        scores, value = attention_scores(query, key, value, **options)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1), None

    def backward(query, key, value, output, grad, total, deterministic, **options):
        assert deterministic
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        with torch.enable_grad():  # as in the kernel, the probabilities come from the given output and log-sum-exp
            scores, value = attention_scores(*inputs, **options)
            odds = (scores - total[..., None]).exp()
            terms = odds * (torch.einsum("qhd,khd->hqk", grad, value) - (grad * output).sum(-1).T[..., None])
            return torch.autograd.grad(terms.sum(), inputs)

    stand_in = types.SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn.cute.interface", stand_in)
    ops, notices = chosen(device(flash4.load), name=name)
    assert (ops.fused, notices) == ({"attention"}, [])


@pytest.mark.full
def test_a_job_checks_its_kernels_and_trains_with_them_as_it_does_without(new_run, tmp_path):
    rows = [{"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "a"}]} for n in "1234"]
    settings = {"algorithm": {"name": "sft", "prompts_per_step": 2}, "rollout": {}, "eval": {}, "reward": "math"}
    settings |= {"data": {"train": tiny.make_data(tmp_path / "chats.jsonl", rows)}, "train.steps": 3}
    plain, fused = new_run(settings), new_run(settings | {"train.disable_kernels": "norm"})
    plain.go()
    command = [sys.executable, "-m", "trainer", fused.write() / "config.yaml"]
    ended = subprocess.run(command, env=environment(TRITON_INTERPRET="1"), cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "fused kernels: accumulation, head, permutation, rope, swiglu\n" in ended.stdout + ended.stderr
    for key in ("train/loss", "train/grad_norm"):
        found, expected = ([row[key] for row in run.metrics()] for run in (fused, plain))
        assert len(found) == 3 and found == pytest.approx(expected, rel=1e-4)
