"""vLLM generates from the policy that LoRA trains, and `hf/` keeps its update, in bfloat16."""

import functools
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import reference
from tests.support.bare import respond
from tests.support.harness import record, when_built, wrap
from tests.support.hooks import around_engine
from trainer.models.slices import TensorSlice

HALF = {"model.dtype": "bfloat16", "algorithm.kl_coef": 0, "train.warmup_steps": 0, "train.schedule": "constant"}
PROMPT = [4 + n * n % 41 for n in range(40)]


def kept_share(changes, updates):
    """The projection of the weights' changes on the adapters' products: 1 if the whole update is kept."""
    along = sum((changes[name] * update).sum() for name, update in updates.items())
    return float(along / sum(update.square().sum() for update in updates.values()))


def factors(size, *experts):
    generator = torch.Generator().manual_seed(0)
    weight = 0.02 * torch.randn(*experts, 512, 2048, generator=generator)
    up = size * torch.randn(*experts, 512, 128, generator=generator)
    down = (2 * torch.rand(*experts, 128, 2048, generator=generator) - 1) / math.sqrt(2048)
    return weight.bfloat16(), up.bfloat16(), down.bfloat16()


@pytest.mark.parametrize("size", [1e-5, 1e-4, 3e-4, 1e-3, 1e-1])
def test_a_merge_keeps_an_update_of_any_size_and_stays_beside_the_exact_sum(size):
    from trainer.weights.merging import merge

    weight, up, down = factors(size)
    merged = merge(weight, up, down, 2.0, TensorSlice("w", (0, 0), weight.shape)).double()
    update = 2 * up.double() @ down.double()
    exact = weight.double() + update
    assert kept_share({"w": merged - weight.double()}, {"w": update}) == pytest.approx(1, abs=0.02)
    spacing = torch.ldexp(torch.ones_like(exact), exact.frexp().exponent - 8)
    assert ((merged - exact).abs() <= spacing + 1e-7).all()
    # The rounding neither shrinks nor stretches the weight.
    assert kept_share({"w": merged - exact}, {"w": exact}) == pytest.approx(0, abs=2e-5)


@pytest.mark.parametrize("experts", [(), (3,)])
def test_a_merge_does_not_depend_on_how_the_tensor_is_cut_and_an_empty_adapter_changes_nothing(experts):
    from trainer.weights import merging

    weight, up, down = factors(1e-4, *experts)
    up[..., 1:] = 0  # with one term, no order of summation can differ
    region = TensorSlice("w", (0,) * weight.ndim, weight.shape)
    whole = merging.merge(weight, up, down, 1.0, region)
    part = region.narrow(0, 1, 300).narrow(weight.ndim - 1, 700, 1500)
    index = part.index()
    cut = merging.merge(weight[index], up[index[:-1]], down[*index[:-2], :, index[-1]], 1.0, part, chunk=10_000)
    assert cut.equal(whole[index]) and not cut.equal(weight[index])
    assert merging.merge(weight, 0 * up, down, 1.0, region).equal(weight)


def matrices_in_vllm(model):
    """The matrix that each linear layer and expert applies, adapter included, under the checkpoint's names."""
    packed = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
    found = {}
    for name, module in model.named_modules():
        parent, _, kind = name.rpartition(".")
        if kind.endswith("_proj"):
            base, parts = getattr(module, "base_layer", module), packed.get(kind, [kind])
            matrices = base.weight.double().split(base.output_sizes if kind in packed else len(base.weight))
            for number, (part, matrix) in enumerate(zip(parts, matrices, strict=True)):
                if base is not module:
                    up, down = (each[number][0, 0].double() for each in (module.lora_b_stacked, module.lora_a_stacked))
                    matrix = matrix + up @ down
                found[f"{parent}.{part}.weight"] = matrix
        elif kind == "routed_experts":
            for expert, (inputs, output) in enumerate(zip(module.w13_weight, module.w2_weight, strict=True)):
                for part, matrix in zip(("gate", "up", "down"), (*inputs.chunk(2), output), strict=True):
                    found[f"{parent}.{expert}.{part}_proj.weight"] = matrix.double()
    return {name: matrix.detach().numpy() for name, matrix in found.items()}


def watch_vllms_matrices():
    @when_built
    def _(job):
        def add(original, requests):
            record("matrices", job.host.engine.llm.apply_model(matrices_in_vllm)[0])
            original(requests)

        around_engine(job, add=add)


def products(folder, adapter):
    """Each adapted matrix before training, and what PEFT adds to it, in float64."""
    base = reference.load(folder)
    merged = PeftModel.from_pretrained(reference.load(folder), adapter).merge_and_unload()
    before, after = (reference.as_published(model, model.state_dict()) for model in (base, merged))
    return before, {name: after[name] - before[name] for name in before if not after[name].equal(before[name])}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {}),
        ("qwen3", {"train.backend": "fsdp", "rollout.merge_lora": True}),
        pytest.param("qwen3", {}, marks=pytest.mark.full),
        pytest.param("qwen3", {"train.backend": "fsdp"}, marks=pytest.mark.full),
    ],
)
def test_one_small_step_reaches_generation_and_the_export(new_run, tiny_model, family, changes):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "initializer_range": 0.02}
    folder = tiny_model(family, dtype="bfloat16", **sizes, **{"moe_intermediate_size": 128} if "moe" in family else {})
    step = {"train.steps": 1, "train.lr": 1e-5, "algorithm.updates_per_step": 1, "lora.rank": 32, "lora.alpha": 64}
    run = new_run(HALF | step | changes | {"model.path": folder})
    attempt = run.go(hook=watch_vllms_matrices)
    before, updates = products(folder, run.dir / "adapter")
    exported, generating = load_file(run.dir / "hf/model.safetensors"), attempt.recorded("matrices")[-1]
    for group in ("self_attn", "mlp"):
        own = {name: update for name, update in updates.items() if group in name}
        for where, after in {"generation": generating, "hf": exported}.items():
            share = kept_share({name: torch.as_tensor(after[name]) - before[name] for name in own}, own)
            print(f"{family} {changes} {group}: {where} keeps {share:.3f}")
            assert 0.9 < share < 1.1
        merged = "rollout.merge_lora" in changes or (group, family) == ("mlp", "qwen3_moe")
        exact = all(torch.as_tensor(generating[name]).allclose(before[name] + own[name], 0, 1e-9) for name in own)
        assert exact != merged
    assert "WARNING" not in attempt.log


def answer_after_each_update(job):
    from trainer.batch.samples import Sample
    from trainer.export.gathered import Exporter

    samples = [Sample(n, PROMPT, PROMPT[n : n + 9], [0.0] * 9, False, advantage=n - 1.5) for n in range(4)]
    exporter = Exporter(job.config, job.base, job.policy, job.device, job.world, lambda: None)
    rounds = []
    for number in range(2):
        job.learner.update(samples[job.world.rank :: job.world.size], 0.02)
        exporter.adapter(job.config.run_dir / f"adapter-{number}")
        prompts = dict.fromkeys(range(job.world.rank, 8, job.world.size), PROMPT)
        with job.generating() as engine:
            rounds.append(respond(engine, prompts, 1.0, 6))
    return rounds


full = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("deepseek_v3", 2, {"rollout.tp": 2, "train.pp": 2}),
        full("qwen2", 4, {"rollout.tp": 4, "train.tp": 2}),
        full("llama", 2, {"lora.targets": "v_proj,up_proj", "train.tp": 2}),
        full("llama", 2, {"rollout.tp": 2, "train.backend": "fsdp"}),
        full("qwen3_moe", 2, {"rollout.tp": 2, "rollout.ep": 2}),
        full("glm4_moe", 2, {"rollout.tp": 2, "train.backend": "fsdp", "train.tp": 2}),
        full("glm4_moe_lite", 2, {"rollout.tp": 2, "train.ep": 2}),
        full("qwen3_5_text", 2, {"rollout.tp": 2, "train.tp": 2}),
        full("qwen3_5_text", 2, {"rollout.tp": 2, "lora.targets": "in_proj_z,in_proj_a", "train.backend": "fsdp"}),
        full("qwen3_5_moe_text", 2, {"rollout.tp": 2, "rollout.ep": 2}),
        full("qwen3_5_moe_text", 1, {"lora.targets": "shared_expert_gate", "lora.alpha": 96}),
        full("gemma3", 2, {"rollout.tp": 2}),
        full("gpt_oss", 2, {"rollout.tp": 2}),
        full("qwen2_5_vl", 2, {"rollout.tp": 2}),
        full("qwen3_vl", 2, {"rollout.tp": 2}),
        full("qwen3_5_vl", 1, {"model.vision": "always"}),
        full("mistral", 1, {"train.backend": "fsdp"}),
    ],
)
def test_vllm_samples_as_peft_does_with_the_newest_adapter(new_run, tiny_model, family, ranks, changes):
    # With all experts chosen, rounding cannot change the choice.
    routed = {"deepseek_v3": {"topk_group": 4}, "qwen3_moe": {}, "glm4_moe": {}, "glm4_moe_lite": {}, "gpt_oss": {}}
    routed |= {"qwen3_5_moe_text": {}}
    sizes = routed[family] | {"num_experts_per_tok": 8} if family in routed else {}
    if changes.get("lora.targets") == "shared_expert_gate":  # the gate shows only if its expert's output is large
        sizes |= {"shared_expert_intermediate_size": 2048}
    folder = tiny_model(family, dtype="bfloat16", **sizes)
    run = new_run(HALF | {"model.path": folder, "lora.rank": 3, "lora.alpha": 12} | changes)
    attempt = run.go(ranks, body=answer_after_each_update)
    assert "WARNING" not in attempt.log
    models = [PeftModel.from_pretrained(reference.load(folder), run.dir / f"adapter-{number}") for number in range(2)]
    models.insert(0, reference.load(folder))

    def error(model, samples):
        found = [torch.tensor(each.rollout_logprobs) - reference.logprobs(model, each, 1.0) for each in samples]
        return float(torch.cat(found).detach().abs().mean())

    for number in range(2):
        samples = [sample for rounds in attempt.results() for sample in rounds[number]]
        now, stale = error(models[number + 1], samples), error(models[number], samples)
        assert now < 0.02 and stale > 4 * now, (now, stale)


def test_adapters_cross_to_ranks_that_only_generate(new_run, tiny_model):
    changes = {"model.path": tiny_model("qwen3", dtype="bfloat16"), "lora.rank": 4, "rollout.gpus": 1, "train.steps": 2}
    run = new_run(HALF | changes)
    generating = run.go(2, hook=watch_vllms_matrices).recorded("matrices", rank=1)[-1]
    before, updates = products(changes["model.path"], run.dir / "adapter")
    assert len(updates) == 14
    for name, update in updates.items():
        assert torch.as_tensor(generating[name]).allclose(before[name] + update, 0, 1e-9), name


def rename_an_adapter():
    from vllm.lora.lora_model import LoRAModel

    @wrap(LoRAModel, "from_lora_tensors")
    def _(build, **options):
        tensors = {name.replace("layers.1.", "layers.7."): tensor for name, tensor in options["tensors"].items()}
        return build(**options | {"tensors": tensors})


def test_an_adapter_that_vllm_would_pass_over_stops_the_run(new_run):
    failure = new_run(HALF | {"lora.rank": 2}).go(hook=rename_an_adapter, ends=1).note("failure")
    assert failure["cause"] == "mismatch" and "no layer for the adapter of model.layers.7." in failure["error"]
