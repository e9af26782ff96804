"""Stage 1: the loss and every gradient of tiny models, against transformers in float64 on the host."""

import functools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from gpu_kit import policies
from gpu_kit.machine import Machine
from tests.support import reference, tiny, tiny_vision
from trainer.backends.base import Policy
from trainer.batch.samples import Image, Sample
from trainer.weights.pretrained import Pretrained

TOLERANCE = 0.06  # of each tensor's norm, as in the trainer's own tests in bfloat16
LOGPROB_TOLERANCE = 0.02  # of the mean absolute difference
TEMPERATURE = 0.7


def _rope(*sections: int) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


QWEN3_5 = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128} | _rope(11, 11, 10)
# Head sizes are the published ones, since they select the attention kernel. A sum over more than two experts depends
# on its order.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 128, "tie_word_embeddings": True},
    "qwen2": {},
    "qwen2_5_vl": {},
    "qwen3": {"head_dim": 128},
    "qwen3_vl": {"head_dim": 128} | _rope(24, 20, 20),
    "qwen3_moe": {"head_dim": 128, "num_experts": 16, "num_experts_per_tok": 4},
    "deepseek_v3": {"qk_nope_head_dim": 128, "v_head_dim": 128, "num_experts_per_tok": 4, "topk_group": 4},
    "glm4_moe": {"head_dim": 128, "num_experts_per_tok": 4},
    "glm4_moe_lite": {"qk_nope_head_dim": 192, "v_head_dim": 256, "num_experts_per_tok": 4},
    "gemma3_text": {"head_dim": 128},
    "gpt_oss": {"head_dim": 64, "num_experts_per_tok": 4},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | {"num_experts": 16, "num_experts_per_tok": 4},
}
ROUTERS = ("mlp.gate.weight", "mlp.router.weight")


def make_model(folder: Path, family: str) -> Path:
    """Write a tiny model. With experts, each token's embedding chooses them, by a margin that rounding cannot cross."""
    tiny.make_model(folder, family, dtype="bfloat16", **MODELS[family])
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if routers := [tensor for name, tensor in tensors.items() if name.endswith(ROUTERS)]:
        experts, draw = len(routers[0]), random.Random(0)
        for row in tensors["model.embed_tokens.weight"]:
            row[draw.sample(range(experts), MODELS[family]["num_experts_per_tok"])] += 2
        for router in routers:
            router.mul_(0.1).diagonal().add_(0.5)
        for name, tensor in tensors.items():
            if name.endswith(("e_score_correction_bias", "router.bias")):
                tensor.mul_(0.1)
            elif name.endswith(("o_proj.weight", "out_proj.weight")):  # mixers must not disturb what the routers read
                tensor[:experts] = 0
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def make_samples(with_image: bool) -> list[Sample]:
    """Return three responses to one prompt and one to another. Some are longer than a window or a kernel's tile."""
    draw = functools.partial(random.Random(0).choices, range(len(tiny.VOCABULARY)))
    shared, images = draw(k=37), tuple[Image, ...]()
    if with_image:
        shared[2:19] = [tiny_vision.VISION_START, *[tiny_vision.IMAGE] * 15, tiny_vision.VISION_END]
        images = (Image(3, 3, 5, "0", np.random.RandomState(0).randn(4 * 15, 24).astype("float32")),)
    answers = [(shared, 1, 1.5), (shared, 20, -0.7), (shared, 300, 0.8), (draw(k=5), 70, 0.4)]
    return [
        Sample(id, prompt, draw(k=length), None, False, advantage=advantage, images=images if prompt is shared else ())
        for id, (prompt, length, advantage) in enumerate(answers)
    ]


def of_empty_experts(found: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[Tensor]:
    """Yield our gradient for each tensor of an expert to which transformers sent no token."""
    for name in (name for name in expected if ".experts." in name):
        stacked = not name.endswith(".weight")  # gpt-oss has all experts in one tensor
        pairs = zip(found[name], expected[name], strict=True) if stacked else [(found[name], expected[name])]
        yield from (ours for ours, theirs in pairs if not theirs.any())


def compare(machine: Machine, policy: Policy, folder: Path, groups: list[list[Sample]]) -> dict[str, Any]:
    """Train on one micro-batch for each group of samples, and return how far the result is from transformers'."""
    samples = [sample for group in groups for sample in group]
    tokens, model = sum(len(sample.response) for sample in samples), reference.load(folder)
    logprobs = [reference.logprobs(model, sample, TEMPERATURE) for sample in samples]
    terms = [sample.advantage * each.sum() for sample, each in zip(samples, logprobs, strict=True)]
    loss = -torch.stack(terms).sum() / tokens
    loss.backward()
    expected = reference.gradients(model)

    batches = [policies.packed(group, tokens) for group in groups]
    found_logprobs = torch.cat(policy.logprobs([batch for batch in batches if batch.sample_ids])).cpu()
    machine.poison_free_memory()
    found_loss = policy.run(batches, policies.loss, True)["loss"]
    found = {name: torch.full(gradient.shape, torch.nan) for name, gradient in expected.items()}
    for region, values in policies.gradients(policy):
        found[region.name][region.index()] = values.cpu()

    errors = {name: policies.relative_error(found[name], expected[name]) for name in expected}
    empty = list(of_empty_experts(found, expected))
    return {
        "tensors": len(errors),
        "loss_error": abs(found_loss / loss.item() - 1),
        "logprob_error": (found_logprobs - torch.cat(logprobs).detach()).abs().mean().item(),
        "gradient_error": max(errors.values()),
        "worst_tensors": dict(sorted(errors.items(), key=lambda item: -item[1])[:3]),
        "empty_expert_tensors": len(empty),
        "of_them_not_zero": sum(bool(gradient.ne(0).any()) for gradient in empty),
    }


def run(machine: Machine, family: str, **train: Any) -> dict[str, Any]:
    """Compare one family with transformers. With experts, also check unused experts and repeatability."""
    folder = make_model(machine.new_folder(), family)
    base = Pretrained(folder, family, backend=train.get("backend", "megatron"))
    samples = make_samples(bool(base.architecture.tower))
    sections = {"train": train, "rollout": {"temperature": TEMPERATURE}}
    with policies.policy_of(machine, base, **sections) as (_, policy):
        # The empty group becomes the padding batch of one token, which a rank without samples runs.
        groups = [samples] if policy.packs else [[sample] for sample in samples]
        metrics = compare(machine, policy, folder, [*groups, []])
        metrics["fused"] = sorted(policy.ops.fused)
        failures = {
            "the loss differs": not metrics["loss_error"] < LOGPROB_TOLERANCE,
            "the log-probs differ": not metrics["logprob_error"] < LOGPROB_TOLERANCE,
            "a gradient differs": not metrics["gradient_error"] < TOLERANCE,
        }
        if base.architecture.experts:
            one_token = Sample(0, [5], [6], None, False, advantage=1.0)
            sparse = compare(machine, policy, folder, [[one_token], []])
            passes = [torch.cat(policy.logprobs([policies.packed(samples)])) for _ in range(4)]
            metrics |= {key: sparse[key] for key in ("empty_expert_tensors", "of_them_not_zero")}
            metrics["repeatable"] = all(torch.equal(passes[0], each) for each in passes[1:])
            failures |= {
                "no expert was left without a token": not sparse["empty_expert_tensors"],
                "an expert without tokens has a gradient": sparse["of_them_not_zero"],
                "the same forward pass gave different log-probs": not metrics["repeatable"],
            }
    return metrics | policies.problems(failures)


CASES: dict[str, Callable[[Machine], dict[str, Any]]] = {
    **{family: functools.partial(run, family=family) for family in MODELS},
    "qwen3_moe-allgather": functools.partial(run, family="qwen3_moe", dispatcher="allgather"),
    "deepseek_v3-recompute": functools.partial(run, family="deepseek_v3", recompute=True),
    "qwen3_5_text-plain": functools.partial(run, family="qwen3_5_text", disable_kernels=["all"]),
    **{
        f"{name}-fsdp": functools.partial(run, family=name, backend="fsdp")
        for name in ("qwen3", "qwen3_moe", "gpt_oss", "qwen3_5_text")
    },
}
