"""vLLM on its CUDA platform, for a made-up H100 and GB200: it needs no nvcc and no network, and reloads in place."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.checks import shapes
from launcher.checks.plan import engine
from launcher.config import overrides, paths, settings
from launcher.jobs import layout
from tests.support import tiny
from tests.support.cuda_config import GIB_BY_MAJOR
from tests.support.harness import TIMEOUT, environment
from trainer import models
from trainer.config.budgets import engine_batch
from trainer.models.footprint import Footprint
from trainer.models.parallel import RolloutLayout

MAJORS = {"h100": 9, "gb200": 10}
# The back ends that are in vLLM's wheel, or that Triton and the CuTe DSL compile.
ATTENTION = {
    "h100": {"plain": ["FLASH_ATTN"], "latent": ["FLASH_ATTN", "FLASH_ATTN_MLA"], "sinks": ["FLASH_ATTN"]},
    "gb200": {"plain": ["FLASH_ATTN"], "latent": ["CUTLASS_MLA", "FLASH_ATTN"], "sinks": ["TRITON_ATTN"]},
}
# With the published head sizes, which decide the attention back end.
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
LATENT = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
FLASH = {"num_attention_heads": 20, "num_key_value_heads": 20, "qk_nope_head_dim": 192, "v_head_dim": 256}
BIAS = "e_score_correction_bias"
# The last part of the name of each parameter that vLLM keeps in float32. GLM's `weight` is its router's.
FLOAT32 = {"deepseek_v3": [BIAS], "kimi_k2": [BIAS], "glm4_moe": [BIAS, "weight"], "glm4_moe_lite": [BIAS, "weight"]}
FLOAT32 |= {family: ["A_log"] for family in ("qwen3_5_text", "qwen3_5_vl", "qwen3_5_moe", "qwen3_5_moe_text")}
DELTA = {"num_attention_heads": 16, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA |= {"rope_parameters": {"rope_type": "default", "mrope_section": [11, 11, 10], "mrope_interleaved": True}}
# Family, its config, how it is published, rollout.tp and rollout.ep. A replica of over 4 ranks spans nodes.
ENGINES = [
    ("llama", HEADS, None, 1, 1),
    ("qwen2", {"hidden_size": 256}, None, 2, 1),
    ("qwen2_5_vl", {}, None, 2, 1),
    ("qwen3_vl", {}, None, 2, 1),
    ("qwen3_vl_moe", {}, None, 2, 2),
    ("qwen3", HEADS, "fp8", 16, 1),
    ("qwen3_moe", HEADS | {"num_experts": 16}, None, 16, 1),
    ("qwen3_moe", HEADS, None, 8, 8),
    ("deepseek_v3", LATENT, "fp8", 16, 1),
    ("deepseek_v3", LATENT, "fp8", 8, 8),
    ("glm4_moe", HEADS, None, 8, 8),
    ("glm4_moe_lite", LATENT | FLASH, None, 4, 1),
    ("kimi_k2", LATENT, "fp8", 16, 1),
    ("gemma3", HEADS, None, 4, 1),
    ("gpt_oss", HEADS | {"head_dim": 64}, "mxfp4", 8, 1),
    ("gpt_oss", HEADS | {"head_dim": 64}, "mxfp4", 4, 4),
    ("qwen3_5_text", DELTA, None, 1, 1),
    ("qwen3_5_vl", DELTA | {"tie_word_embeddings": True}, None, 2, 1),
    ("qwen3_5_moe", DELTA, "fp8", 8, 1),
    ("qwen3_5_moe_text", DELTA, None, 4, 4),
]


def resolve(cluster, configs, **variables):
    command = [sys.executable, "-m", "tests.support.cuda_config", str(MAJORS[cluster]), *configs]
    done = subprocess.run(command, env=environment(**variables), stdout=subprocess.PIPE, timeout=5 * TIMEOUT)
    assert done.returncode == 0, done.stdout.decode()[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["needs_nvcc"], found["network"]) == ([], [])
    return found["engines"]


def expected_of(cluster, model, tp, ep):
    attention = model.attention[0]
    return {
        "device": "cuda",
        "dtype": "torch.bfloat16",
        "logits": ["torch.float32"],
        "sleeps": True,
        "executor": "external_launcher",
        "model": model.name,
        "quantization": None,
        "layout": [tp, 1, ep > 1],
        "fused_all_reduce": False,
        "flashinfer_norms": 0,
        "experts": ["TRITON"] * bool(model.experts),
        "recurrent": ["triton torch.float32"] * bool(model.recurrent),
        "attention": ATTENTION[cluster]["latent" if attention.latent else "sinks" if attention.sinks else "plain"],
    }


def tiny_cases(cluster, new_run, folder):
    """Every family, with weights. Yields each case's name, config file and what vLLM should make of it."""
    for number, (family, config, kind, tp, ep) in enumerate(ENGINES):
        path = tiny.make_model(folder / str(number), family, **config)
        if kind:
            tiny.quantize(path, kind)
        changes = {"model.path": path, "rollout.gpu_memory_utilization": 0.45, "rollout.tp": tp, "rollout.ep": ep}
        changes |= {"model.vision": "always"} if (images := family == "qwen3_5_vl") else {}
        expected = expected_of(cluster, models.describe(path / "config.json", family, images=images), tp, ep) | {
            "graphs": True,
            "utilization": 0.45,
            "unwritten": [],
            "moved": [],
            "float32": FLOAT32.get(family, []),
        }
        yield f"{family} tp={tp} ep={ep}", new_run(changes).write() / "config.yaml", expected


def recipe_cases(cluster, folder):
    """Every shipped recipe that generates, with its model at full size and without weights."""
    for recipe in sorted(set(paths.names("recipes")) - {"grpo", "openmath"}):
        given = settings.compose(overrides.from_arguments([f"recipe={recipe}", f"cluster={cluster}"]))
        if not given.generates:
            continue
        shape, path = shapes.shipped()[given.model.path], folder / recipe
        model = models.of_config(shape, recipe, images=given.model.sees)
        path.mkdir()
        (path / "config.json").write_text(json.dumps(shape))
        if model.tower:  # vLLM wants a tokenizer and a processor
            family = "qwen2_5_vl" if model.tower.window else "qwen3_vl"
            for file in Path(tiny.make_model(folder / "tower", family)).glob("*.json"):
                if file.name != "config.json":
                    file.rename(path / file.name)
        ranks = layout.choose(given, "batch").ranks
        values = given.model_dump(mode="json", exclude_defaults=True, exclude={"cluster"}) | {"gpus": ranks}
        values["model"]["path"] = str(path)
        (path / "run.yaml").write_text(json.dumps(values))
        rollout = RolloutLayout.of(given, model, ranks)
        tokens, sequences = engine_batch(given, rollout.replicas, given.longest(model.max_positions))
        if footprint := Footprint.of(model, rollout, 2):
            sequences = min(sequences, footprint.most_sequences(given.rollout.gpu_memory_utilization * memory(cluster)))
        expected = expected_of(cluster, model, rollout.tp, rollout.ep) | {
            "graphs": not given.rollout.vllm.get("enforce_eager"),
            "utilization": given.rollout.gpu_memory_utilization,
            "lora": given.lora.rank or None,
            # What `plan` counts with.
            "batch": [tokens, sequences],
            "expert_workspace": engine.expert_workspace(model, rollout, tokens),
        }
        expected |= {"largest_decode_graph": sequences} if expected["graphs"] else {}
        yield recipe, path / "run.yaml", expected


def memory(cluster):
    return GIB_BY_MAJOR[MAJORS[cluster]] << 30


def recurrent_case(cluster, new_run, folder):
    """A dense Qwen3.5 of 27B without weights, and more samples than its recurrent states leave room for."""
    path = tiny.make_model(folder / "recurrent", "qwen3_5_text")
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320, "num_hidden_layers": 64}
    sizes |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    sizes |= {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 16, "max_position_embeddings": 262144}
    tiny.edit(path, **DELTA | sizes)
    (path / "model.safetensors").unlink()
    changes = {"model.path": path, "rollout.tp": 2, "rollout.gpu_memory_utilization": 0.6}
    changes |= {"algorithm.prompts_per_step": 4096, "data.max_prompt_tokens": 1000, "rollout.max_new_tokens": 3000}
    model = models.describe(path / "config.json", "27B")
    # Beside its half of 26.9 billion weights, each sequence takes 4 blocks of 832 tokens in 16 layers, at 2 KiB each.
    sequences = int(0.6 * memory(cluster) - 26.9e9) // (4 * 832 * 16 * 2048)
    expected = expected_of(cluster, model, 2, 1) | {
        "batch": [8192, sequences],
        "largest_decode_graph": sequences,
        "prefix_cache": True,
        "block": list(model.cache_block(2, 2)),
        "sequence_bytes": model.cached_bytes(2, 2, 4000),
    }
    return "recurrent", new_run(changes).write() / "config.yaml", expected


def check(cluster, cases, **variables):
    names, files, expected = zip(*cases, strict=True)
    found = resolve(cluster, files, **variables)
    found = [{key: one[key] for key in wanted} for one, wanted in zip(found, expected, strict=True)]
    assert dict(zip(names, found, strict=True)) == dict(zip(names, expected, strict=True))


@pytest.mark.parametrize("cluster", MAJORS)
def test_every_family_and_recipe_gets_kernels_that_a_plain_node_can_run(new_run, tmp_path, cluster):
    recipes = list(recipe_cases(cluster, tmp_path))
    assert len(recipes) >= 15
    cases = [*tiny_cases(cluster, new_run, tmp_path), recurrent_case(cluster, new_run, tmp_path), *recipes]
    check(cluster, cases, CUDA_HOME=str(tmp_path / "no-toolkit"))


@pytest.mark.full
def test_an_nvcc_on_the_node_switches_on_no_unchecked_kernel(new_run, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # with ninja, as in a job
    check("gb200", tiny_cases("gb200", new_run, tmp_path), CUDA_HOME=str(tmp_path), PATH=path)
