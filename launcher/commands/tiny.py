"""`--tiny`: any recipe, with a tiny random model of the same family, on two CPU ranks. Imports no torch."""

import hashlib
import json
import random
import shutil
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher import console
from launcher.checks import fetch, hub_cache, shapes
from launcher.config import overrides
from launcher.config.settings import Training
from trainer import models
from trainer.core import files, schema
from trainer.core.errors import UserError
from trainer.models import characters

# Each replaces a field that the model's config has. The head sizes are some that vLLM's caches take.
SIZES: dict[str, Any] = {
    **{"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "vocab_size": len(characters.VOCABULARY)},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 8},
    **{"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 8, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 32, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2},
    **{"q_lora_rank": 32, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "v_head_dim": 32, "num_nextn_predict_layers": 0},
}
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 128}
PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}


def shrunk(arguments: Sequence[str]) -> list[str]:
    """`arguments`, with the overrides that they do not give themselves."""
    given = schema.flatten(overrides.from_arguments(arguments))
    settings = fetch.training(arguments)
    changes = {f"{name}.path": model(settings, name) for name in hub_cache.models(settings)} | _overrides(settings)
    changes = {key: value for key, value in changes.items() if key not in given or key.endswith(".path")}
    console.notice(
        "--tiny takes a random model, built-in sums and a made-up reward: it tries the recipe, and learns nothing"
    )
    kept = [word for word in arguments if word.partition("=")[0] not in changes]
    return [*kept, *(f"{key}={'null' if value is None else value}" for key, value in changes.items())]


def _overrides(settings: Training) -> dict[str, Any]:
    algorithm, train, apart = settings.algorithm, settings.train, bool(settings.generators)
    changes: dict[str, Any] = {"cluster.device": "cpu", "gpus": 2 + apart, "gates": "[]", "train.steps": 2}
    changes |= {"train.warmup_steps": min(train.warmup_steps, 1), "data.train": "builtin:addition"}
    changes |= {"data.eval": "builtin:addition", "eval.every_steps": 2 if settings.evaluates else 0}
    changes |= {"algorithm.prompts_per_step": 4, "algorithm.updates_per_step": min(algorithm.updates_per_step, 2)}
    changes |= dict.fromkeys(f"data.{key}" for key in ("prompt_column", "answer_column", "response_column"))
    changes |= dict.fromkeys(
        ["data.chat_template", "model.revision", "teacher.revision", "algorithm.prompts_per_round"]
    )
    changes |= dict.fromkeys(["train.first_stage_layers", "train.last_stage_layers", "algorithm.overlong_tokens"])
    # Two ranks have room for one way of cutting the dense layers.
    cut = next((key for key in ("pp", "cp", "tp") if getattr(train, key) > 1), "")
    changes |= {f"train.{key}": 1 + (key == cut) for key in ("pp", "cp", "tp")} | {"train.sequence_parallel": None}
    changes["train.ep"] = 1 if cut == "pp" else min(train.ep, 2)
    if settings.generates:
        tp = 1 if apart else min(settings.rollout.tp, 2)
        changes |= {"rollout.gpus": int(apart), "rollout.tp": tp, "rollout.ep": min(settings.rollout.ep, tp)}
        changes |= {"rollout.max_new_tokens": 8, "algorithm.samples_per_prompt": min(algorithm.samples_per_prompt, 4)}
        changes |= {"eval.samples_per_prompt": min(settings.eval.samples_per_prompt, 2), "eval.max_new_tokens": None}
        changes |= {"rollout.gpu_memory_utilization": 0.6} | dict.fromkeys(
            f"rollout.vllm.{k}" for k in settings.rollout.vllm
        )
    if settings.scores:
        changes["reward"] = Path(__file__).parent / "doctor/reward.py"
    return changes


def model(settings: Training, section: str) -> Path:
    """Made once for each config. The nodes must see it, so it lies with the runs."""
    config, setting = (
        _config(shapes.config_of(settings, section)),
        f"{section}.path={hub_cache.models(settings)[section].path}",
    )
    try:
        weights = models.of_config(config, setting).weights
    except UserError as error:
        raise UserError(f"--tiny needs a family that Megatron trains, but {error}") from None
    digest = hashlib.sha256(json.dumps([config, section, characters.TEMPLATE]).encode()).hexdigest()[:12]
    folder = Path(settings.runs_dir) / ".tiny" / f"{config['model_type']}-{digest}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft, chance = Path(tempfile.mkdtemp(dir=folder.parent)), random.Random(section)
    header, values = {}, array("f")
    for weight in weights:
        start, mean = 4 * len(values), float("norm" in weight.name or "ln_" in weight.name)
        values.extend(mean + 0.2 * (chance.random() - 0.5) for _ in range(weight.box.size))
        header[weight.name] = {"dtype": "F32", "shape": weight.shape, "data_offsets": [start, 4 * len(values)]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    (draft / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + values.tobytes())
    files.write_json(draft / "config.json", config)
    characters.write(draft)
    if "vision_config" in config:
        files.write_json(draft / "preprocessor_config.json", PROCESSOR | {"min_pixels": 3136, "max_pixels": 12544})
    shutil.copymode(folder.parent, draft)
    try:
        draft.rename(folder)
    except OSError:  # another command has just made it
        shutil.rmtree(draft)
    return folder


def _config(config: dict[str, Any]) -> dict[str, Any]:
    if config["architectures"] == ["Gemma3ForConditionalGeneration"]:
        config = config["text_config"] | {"architectures": ["Gemma3ForCausalLM"], "head_dim": 32, "vocab_size": 1}
    config = config | config.get("text_config", {}) | {key: config[key] for key in ("architectures", "model_type")}
    dropped = ("text_config", "quantization_config", "layer_types", "auto_map", "dtype", "torch_dtype")
    small = {key: SIZES.get(key, value) if value else value for key, value in config.items() if key not in dropped}
    small = {key: value for key, value in small.items() if not key.endswith("_token_id")}
    small |= {"eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "vision_config" in small:
        tokens = {f"{name}_token_id": id for id, name in enumerate(("vision_start", "vision_end", "image", "video"), 1)}
        small |= tokens | {"vision_config": TOWER | {"fullatt_block_indexes": [1]}}
        small |= {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    return small
