"""Compares the gradients of an update, under any layout, with those of transformers and PEFT."""

import functools
import random

import numpy as np
import torch
from peft import PeftModel, get_peft_model_state_dict

from tests.support import reference, tiny
from tests.support.bare import weights_of
from trainer.batch.samples import Sample

ADVANTAGES = [1.5, -0.7, 0.4, -1.1, 0.8]
LENGTHS = [3, 1, 20, 27, 70]  # above and below the windows; the last is above the budget
TEMPERATURE, CLIP, KL = 0.7, 0.9, 0.3
# With no momentum and no clipping, Adam's first moment is the gradient that reached the optimizer.
SETTINGS = {
    "rollout.temperature": TEMPERATURE,
    "rollout.bucket_mib": 0.02,
    "algorithm.clip": CLIP,
    "algorithm.kl_coef": KL,
    "train.betas": [0, 0.9],
    "train.max_grad_norm": 0,
    "train.micro_batch_tokens": 45,
    "train.chunk_logits": 16 * len(tiny.VOCABULARY),  # several chunks, as with a real vocabulary
}
DENSE = ["llama", "qwen2", "qwen3", "gemma3", "qwen3_5_text"]
ROUTED = ["qwen3_moe", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "kimi_k2", "gpt_oss", "qwen3_5_moe"]
RECURRENT = ["qwen3_5_text", "qwen3_5_moe"]
WORDS = {
    "nosp": {"train.sequence_parallel": False},
    "recompute": {"train.recompute": True},
    "allgather": {"train.dispatcher": "allgather"},
    "frozen": {"train.freeze_router": True},
    "host": {"train.optimizer_on_host": True},
    "overlap": {"train.megatron": {"overlap_grad_reduce": True, "bucket_size": 10000}},
    "gathered": {"train.keep_gathered": True},
    "last2": {"train.last_stage_layers": 2},
    "lora": {"lora.rank": 3, "lora.alpha": 5},
    "some": {"lora.targets": "q_proj,v_proj,down_proj"},
    "experts": {"lora.targets": "experts"},
    "bf16": {"model.dtype": "bfloat16"},
}


def settings_of(tiny_model, family, layout, folder):
    settings = SETTINGS | {"runs_dir": str(folder), "name": f"{family} {layout}"}
    for word in layout.split():
        settings |= WORDS.get(word) or ({} if word.startswith("dp") else {f"train.{word[:2]}": int(word[2:])})
    layers = {1: 2, 2: 3, 4: 6}[settings.get("train.pp", 1)]  # they never divide
    sizes = {"num_hidden_layers": layers, "dtype": settings.get("model.dtype", "float32")}
    if "bf16" in layout and family in ROUTED:  # with all experts chosen, rounding cannot change the choice
        sizes |= {"num_experts_per_tok": 8} | ({"topk_group": 4} if family == "deepseek_v3" else {})
    if "bf16" in layout and family in RECURRENT:
        # The decay has one number for each head. With four, transformers' own gradient is 10% off in bfloat16.
        # A first token whose query is orthogonal to its key has an output near 0, whose rounding the norm magnifies.
        sizes |= {"linear_num_key_heads": 8, "linear_num_value_heads": 32, "rms_norm_eps": 1e-3}
    tied = {"tie_word_embeddings": True} if family in ("llama", "qwen2", "qwen3_5_text") else {}
    return settings | {"model.path": tiny_model(family, **sizes, **tied)}


def make_samples():
    draw = functools.partial(random.Random(0).choices, range(len(tiny.VOCABULARY)))
    shared = draw(k=11)  # longer than the windows
    prompts = [shared, shared, shared, draw(k=5), draw(k=6)]
    return [
        Sample(id, prompts[id], draw(k=n), [0.0] * n, False, advantage=ADVANTAGES[id]) for id, n in enumerate(LENGTHS)
    ]


def gradients_after_an_update(bare, make_samples=make_samples):
    """The update moves the policy away from the old and the reference one, and the adapters away from zero."""
    from trainer.export import peft

    samples = make_samples()[bare.world.rank :: bare.world.size]
    bare.learner.compute_old_logprobs(samples)
    adapted = 4e-3 if bare.config.lora.targets == ["experts"] else 2e-3  # a token meets only a few experts' adapters
    bare.learner.update(samples, adapted if bare.policy.adapters else 1e-4)
    sums = bare.learner.update(samples, 0.0)
    state = [(kind, region, view.clone()) for kind, region, view in bare.policy.state()]
    assert {view.dtype for _, _, view in state} <= {torch.float32}
    bare.config.run_dir.mkdir(exist_ok=True)
    if bare.policy.adapters:
        bare.exporter.adapter(bare.config.run_dir / "adapter")
    model, adapters = bare.base.architecture, bare.policy.adapters
    return {
        "sums": sums,
        "moments": [(region, view.numpy()) for kind, region, view in state if kind == "exp_avg"],
        "weights": weights_of(bare),
        "shapes": model.tensors | {weight.name: weight.shape for a in adapters for weight in (a.down, a.up)},
        "peft": {ours: theirs for adapter in adapters for ours, theirs in peft.names(model, adapter).items()},
    }


def assembled(results):
    """Whole gradients from the ranks' boxes, which must hold each element once."""
    from trainer.export import peft

    shapes, names, found = results[0]["shapes"], results[0]["peft"], {}
    for region, values in (moment for result in results for moment in result["moments"]):
        whole = found.setdefault(region.name, np.full(shapes[region.name], np.nan))
        assert np.isnan(whole[region.index()]).all(), region
        whole[region.index()] = values
    if names:
        return {names[name]: peft.folded(name, torch.as_tensor(values)) for name, values in found.items()}
    return found


def problems(settings, results, make_samples=make_samples):
    """By name, whatever is further from transformers than the tolerance."""
    tolerance = 0.06 if "model.dtype" in settings else 1e-4
    folder, samples, weights = settings["model.path"], make_samples(), results[0]["weights"]
    assert all(np.array_equal(result["weights"][name], weights[name]) for result in results for name in weights)
    base, model = reference.load(folder), reference.load(folder, weights)
    errors = {}
    if "lora.rank" in settings:
        merged, adapter = model, f"{settings['runs_dir']}/{settings['name']}/adapter"
        model = PeftModel.from_pretrained(reference.load(folder), adapter, is_trainable=True)
        logprobs = [reference.logprobs(each, samples[-1], 1.0).detach() for each in (merged, model)]
        errors["merged weights"] = reference.relative_error(*logprobs)
    if "train.freeze_router" in settings:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.rpartition(".")[0].endswith(("mlp.gate", "mlp.router")))
    if "train.freeze_vision" in settings:
        model.model.visual.requires_grad_(False)
    loss, _ = reference.loss(model, base, base, samples, [each.advantage for each in samples], TEMPERATURE, CLIP, KL)
    loss.backward()
    if "lora.rank" in settings:
        expected = get_peft_model_state_dict(model, {name: p.grad for name, p in model.named_parameters()})
    else:
        expected = reference.gradients(model)
    found, sums = assembled(results), results[0]["sums"]
    assert found.keys() == expected.keys()
    assert all(result["sums"] == sums for result in results)
    assert sums["kl"] > 1e-3
    errors |= {name: reference.relative_error(found[name], expected[name]) for name in expected}
    every = torch.cat([reference.distributions(model, sample, TEMPERATURE) for sample in samples]).detach()
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    for name, value in {"loss": loss.detach(), "entropy": -(every.exp() * every).sum(), "grad_norm": norm}.items():
        errors[name] = reference.relative_error(sums[name], value)
    worst = max(errors, key=errors.get)
    print(f"{settings['name']}: worst relative error {errors[worst]:.1e}, in {worst}")
    return {f"{settings['name']}: {name}": error for name, error in errors.items() if not error < tolerance}
