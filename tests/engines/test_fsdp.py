"""The FSDP2 back end against transformers and against Megatron, with and without a family of ours."""

import collections
import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForImageTextToText

from tests.support import loss_check, reference, tiny, tiny_vision
from tests.support.bare import each_case, weights_of
from tests.support.gradient_check import TEMPERATURE, gradients_after_an_update, make_samples, problems, settings_of
from tests.support.harness import copy_checkpoints, tensors_in
from tests.support.hooks import at, signal_self
from trainer import models
from trainer.batch.packed import collate
from trainer.core.attempt import EXIT_STOPPED
from trainer.core.errors import UserError
from trainer.runtime.distributed import TIMEOUT

FSDP = {"train.backend": "fsdp"}
EVERYDAY = [
    ("qwen3", "tp2 dp2 recompute"),
    ("llama", "tp2 dp2 lora"),
    ("qwen3_moe", "dp4"),
    ("olmo2", "tp2 dp2"),  # norms over all heads
    ("gemma2", "dp4"),  # capped attention and logits, so one sample at a time
    ("qwen2", "tp2 dp2 bf16"),
    ("qwen2_moe", "dp4"),  # a window that is only in the mask
    ("glm4_moe", "tp2 dp2 recompute"),  # a router in float32, and norms of heads that transformers' plan leaves out
    ("qwen3_5_moe", "dp4"),  # recurrent layers, stacked experts and a wrapper
]
FURTHER = [("gpt_oss", "dp4"), ("deepseek_v3", "dp4"), ("gemma3", "tp2 dp2 recompute lora"), ("olmo2", "tp2 dp2 lora")]
FURTHER += [("qwen3_moe", "dp4 gathered"), ("llama", "tp2 dp2 recompute lora gathered")]
FURTHER += [("glm4_moe", "tp2 dp2 lora"), ("glm4_moe_lite", "dp4"), ("glm4_moe_lite", "dp4 lora"), ("kimi_k2", "dp4")]
FURTHER += [("qwen3_5_text", "tp2 dp2 recompute"), ("qwen3_5_text", "dp4 bf16"), ("qwen3_5_moe_text", "dp4 lora")]


def gradients_of_ranks_that_disagree(bare):
    """On a GPU, tensor-parallel ranks round the gradient of an uncut parameter differently. Here it is by half."""
    policy, step = bare.policy, bare.policy.step
    assert {group._get_backend(torch.device("cpu")).options._timeout for group in (policy.dp, policy.tp)} == {TIMEOUT}

    def skewed(lr):
        if policy.layout.tp == 2 and not policy.adapters:
            policy.parameters["model.norm.weight"].grad.mul_(0.5 + policy.tp.rank())
        return step(lr)

    policy.step = skewed
    return gradients_after_an_update(bare)


@pytest.mark.parametrize(
    "cases", [EVERYDAY, pytest.param(FURTHER, marks=pytest.mark.full)], ids=["everyday", "further"]
)
def test_gradients_equal_transformers(tiny_model, tmp_path, cases):
    cases = [settings_of(tiny_model, family, layout, tmp_path) | FSDP for family, layout in cases]
    results = each_case(tmp_path, 4, gradients_of_ranks_that_disagree, cases)
    found = [problems(settings, result) for settings, result in zip(cases, results, strict=True)]
    assert {name: error for each in found for name, error in each.items()} == {}


def logprobs_and_export(bare):
    """After an update."""
    samples, folder = make_samples()[bare.world.rank :: bare.world.size], bare.config.run_dir
    bare.learner.compute_old_logprobs(samples)
    bare.learner.update(samples, 1e-3)
    bare.learner.compute_old_logprobs(samples)
    folder.mkdir(exist_ok=True)
    bare.exporter.model(folder / "hf")
    if bare.policy.adapters:
        bare.exporter.adapter(folder / "adapter")
    return {sample.id: sample.old_logprobs for sample in samples}


def assert_same_logprobs(model, results, name):
    found = {id: logprobs for result in results for id, logprobs in result.items()}
    for sample in make_samples():
        expected = reference.logprobs(model, sample, TEMPERATURE).detach()
        assert reference.relative_error(found[sample.id], expected) < 1e-5, name


@pytest.mark.full
def test_a_wrappers_text_model_is_trained_and_the_rest_is_carried(tiny_model, tmp_path):
    layouts = [(family, layout) for family in tiny_vision.WRAPPERS for layout in ("dp2 recompute", "dp2 lora")]
    cases = [settings_of(tiny_model, family, layout, tmp_path) | FSDP for family, layout in layouts]
    for case, results in zip(cases, each_case(tmp_path, 2, logprobs_and_export, cases), strict=True):
        base, run = case["model.path"], tmp_path / case["name"]
        before, after = tensors_in(base), tensors_in(run / "hf")
        moved = {name for name in before if not after[name].equal(before[name])}
        assert after.keys() == before.keys() and moved
        assert all("language_model" in name or name == "lm_head.weight" for name in moved)
        assert_same_logprobs(AutoModelForImageTextToText.from_pretrained(run / "hf"), results, case["name"])
        if "lora.rank" in case:
            adapted = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), run / "adapter")
            assert_same_logprobs(adapted, results, case["name"])


@pytest.mark.full
def test_packing_keeps_a_window_that_is_only_in_the_mask_and_is_left_where_it_cannot_work(tiny_model, tmp_path):
    """Doge's mask is learned, and Gemma 4 has heads that are too wide for flash attention."""
    cases = [settings_of(tiny_model, family, "dp1", tmp_path) | FSDP for family in ("phimoe", "doge")]
    cases.append(cases[0] | {"name": "wide", "model.path": tiny_model("gemma4_text", global_head_dim=512)})
    for case, results in zip(cases, each_case(tmp_path, 1, logprobs_and_export, cases), strict=True):
        assert_same_logprobs(reference.load(tmp_path / case["name"] / "hf"), results, case["name"])
    assert (tmp_path / "notices").read_text().count("train.micro_batch_tokens=45 has no effect") == 2


@pytest.mark.full
def test_a_stored_copy_of_a_tied_head_is_not_exported_stale(tiny_model, tmp_path):
    folder = tiny.make_model(tmp_path / "tied", "olmo2", tie_word_embeddings=True)
    tensors = tensors_in(folder)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    case = settings_of(tiny_model, "olmo2", "dp1", tmp_path) | FSDP | {"model.path": str(folder)}
    (results,) = each_case(tmp_path, 1, logprobs_and_export, [case])
    assert_same_logprobs(reference.load(tmp_path / case["name"] / "hf"), results, case["name"])


BIAS, ROUTER = "e_score_correction_bias", "gate.weight"


def biases_in_use(bare):
    """As the forward pass sees them, and as the weight sync gives them."""
    seen = []
    for module in bare.policy._model.modules():
        if hasattr(module, BIAS):
            module.register_forward_hook(lambda module, *_: seen.append(getattr(module, BIAS).clone().numpy()))
    logprobs_and_export(bare)
    return seen, weights_of(bare)


@pytest.mark.full
def test_bfloat16_leaves_float32_tensors_unrounded(tmp_path):
    folders = [
        tiny.narrow(tiny.make_model(tmp_path / family, family), BIAS, ROUTER)
        for family in ("ernie4_5_moe", "minimax_m2")
    ] + [tiny.make_model(tmp_path / "deepseek_v3", "deepseek_v3")]
    common = FSDP | {"model.dtype": "bfloat16", "runs_dir": str(tmp_path)}
    cases = [common | {"model.path": str(folder), "lora.rank": rank} for folder in folders[:2] for rank in (0, 2)]
    cases += [common | {"model.path": str(folders[2])}]
    cases = [case | {"name": str(number)} for number, case in enumerate(cases)]
    for case, results in zip(cases, each_case(tmp_path, 2, biases_in_use, cases), strict=True):
        before, after = tensors_in(case["model.path"]), tensors_in(tmp_path / case["name"] / "hf")
        biases = {name: tensor for name, tensor in before.items() if name.endswith(BIAS)}
        assert biases and all(after[name].equal(bias) for name, bias in biases.items())
        for seen, handed in results:
            assert {bias.tobytes() for bias in seen} == {bias.numpy().tobytes() for bias in biases.values()}
            assert all((handed[name] == bias.numpy()).all() for name, bias in biases.items())
        if case is not cases[-1]:
            assert all(after[name].dtype == tensor.dtype for name, tensor in before.items())
            routers = [name for name in before if name.endswith(ROUTER)]
            assert {after[name].equal(before[name]) for name in routers} == {bool(case["lora.rank"])}


def test_every_algorithm_runs_on_it(tiny_model, tmp_path):
    loss_check.check(tiny_model, tmp_path, 2, ["dapo", "sft", "distillation"], FSDP)


def test_both_back_ends_train_the_same_and_a_stop_changes_nothing(new_run, unbroken):
    whole, broken, megatron = new_run(FSDP), new_run(FSDP), unbroken(2)
    whole.go(2)
    broken.go(2, hook=at("train", 3, signal_self), ends=EXIT_STOPPED)
    other = new_run(FSDP | {"train.tp": 2, "rollout.tp": 2})
    copy_checkpoints(broken, other, "step-000002+3")
    other.go(2)
    broken.go(2)
    broken.assert_equals(whole)

    base = tensors_in(whole.settings["model"]["path"])
    for run in (whole, other):
        assert [row.get("train/lr") for row in run.metrics()] == [row.get("train/lr") for row in megatron.metrics()]
        assert run.metrics() == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in megatron.metrics()]
        weights = run.weights()
        for name, expected in megatron.weights().items():
            assert reference.relative_error(weights[name] - base[name], expected - base[name]) < 1e-3, name


@pytest.mark.parametrize(
    "family",
    [
        "olmo2",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("gpt2", "mixtral", "mistral3", "gemma4", "llama4")),
    ],
)
def test_an_architecture_without_a_mapping_learns(new_run, tiny_model, family):
    folder = tiny_model(family)
    slow = {"train.steps": 24} if family == "gemma4" else {}
    run = new_run(tiny.LEARNS | FSDP | {"model.path": folder, "eval.every_steps": 100, "train.lr": 5e-3} | slow)
    run.go(2)
    first, *rows = run.metrics()
    assert (
        rows[0]["train/reward"] < 0.4
        and rows[-1]["train/reward"] > 0.9
        and rows[-1]["eval/reward"] > first["eval/reward"]
    )
    assert all(1 <= row["train/prob_error"] < 1.001 for row in rows)
    assert run.weights().keys() == tensors_in(folder).keys()


def test_the_refusal_of_an_architecture_points_to_it(tmp_path):
    config = {"architectures": ["NewForCausalLM"], "n_embd": 8, "n_layer": 3, "vocab_size": 9}
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"NewForCausalLM has no Megatron mapping.*or set train.backend=fsdp"):
        models.describe(file, "new")
    assert models.describe(file, "new", backend="fsdp").num_layers == 3
    file.write_text(json.dumps(config | {"architectures": ["BertModel"]}))
    with pytest.raises(UserError, match="is not a causal text model"):
        models.describe(file, "new", backend="fsdp")


def gathers_in_three_micro_batches(bare):
    batches, calls = [collate(make_samples()[:1], lambda _: 1.0)] * 3, collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls["allgather" in operator.__name__] += 1
            return operator(*args, **kwargs or {})

    with Counting():
        bare.policy.run(batches, lambda stats, _: (stats.logprobs.sum(), {}), True)
    return calls[True]


def test_weights_are_gathered_no_more_often_than_they_must_be(tiny_model, tmp_path):
    settings = settings_of(tiny_model, "qwen3", "dp2", tmp_path) | FSDP
    found = each_case(tmp_path, 2, gathers_in_three_micro_batches, [settings, settings | {"train.keep_gathered": True}])
    # Of the two layers, the first is gathered for each pass and the last for each micro-batch. The root stays.
    assert found == [(3 * (2 + 1) + 1,) * 2, (3, 3)]
