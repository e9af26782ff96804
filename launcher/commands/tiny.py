"""`--tiny`: runs any recipe on two CPU ranks, with a tiny random model of the same family.

The model is written without torch.
"""

import hashlib
import json
import math
import random
import shutil
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from launcher import console
from launcher.checks import fetch, hub_cache, shapes, trackers
from launcher.config import overrides
from launcher.config.settings import Training
from trainer import models, rewards
from trainer.config.entries import PLACEHOLDER
from trainer.config.mixture import SETTINGS
from trainer.core import files, schema
from trainer.core.errors import UserError
from trainer.environments import columns
from trainer.models import characters
from trainer.models.architecture import Tower
from trainer.settings import DATA

# Each value replaces a field only if the model's config has it. The head sizes are ones that vLLM's KV caches support.
SIZES: dict[str, Any] = {
    **{"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "vocab_size": len(characters.VOCABULARY)},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 8},
    **{"num_experts": 4, "num_local_experts": 4, "n_routed_experts": 8, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 32, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2},
    **{"q_lora_rank": 32, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "v_head_dim": 32, "num_nextn_predict_layers": 0},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **{"full_attention_interval": 2, "shared_expert_intermediate_size": 32},
}
VISION_ENCODER = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 128}
IMAGE_TOKENS = {f"{name}_token_id": id for id, name in enumerate(("vision_start", "vision_end", "image", "video"), 1)}


def tiny_arguments(arguments: Sequence[str]) -> list[str]:
    """Return `arguments` with the overrides that make the run tiny.

    The user's values win, except for model paths and the lengths that `plan.*` assumes.
    """
    given = schema.flatten(overrides.from_arguments(arguments))
    settings = fetch.training_settings(arguments)
    changes: dict[str, Any] = {f"{name}.path": model(settings, name) for name in hub_cache.models(settings)}
    changes |= {f"plan.{name}": None for name in ("prompt_tokens", "response_tokens") if getattr(settings.plan, name)}
    wanted = _overrides(settings) | trackers.tiny_overrides(settings, given)
    wanted = {key: value for key, value in wanted.items() if key not in settings.plan.chosen}  # for the tiny model
    changes |= {key: value for key, value in wanted.items() if not _is_given(key, given)}
    task = "the recipe's rows" if all(map(_needs_own_rows, settings.views)) else "the built-in addition task"
    console.notice(
        f"--tiny uses a random model, {task} and a made-up reward: it tests that the recipe runs, and learns nothing"
    )
    for name in (name for name, service in settings.services.items() if service.gpus):
        console.notice(f"--tiny does not start services.{name}, which needs GPUs")
        changes[f"services.{name}"] = None
        arguments = [word for word in arguments if not word.startswith(f"services.{name}.")]
    kept = [word for word in arguments if word.partition("=")[0] not in changes]
    return [*kept, *(f"{key}={'null' if value is None else value}" for key, value in changes.items())]


def _is_given(key: str, given: dict[str, Any]) -> bool:
    """Return whether the user has set a key, or has given the whole list of sources that it would change."""
    return key in given or ".".join(key.split(".")[:2]) in given.keys() & DATA


def _needs_own_rows(settings: Training) -> bool:
    """Return whether the environment or the agent may read columns that the addition task lacks."""
    taken = columns.taken(settings)
    given = {"messages", "base_url", "api_key", "model"} if settings.agent else set()
    return taken.everything or bool(taken.names - given - {"seed", "prompt"})


def _overrides(settings: Training) -> dict[str, Any]:
    algorithm, train, disaggregated = settings.algorithm, settings.train, bool(settings.generators)
    changes: dict[str, Any] = {"cluster.device": "cpu", "gpus": 2 + disaggregated, "gates": "[]", "train.steps": 2}
    changes |= {"train.warmup_steps": min(train.warmup_steps, 1)}
    changes |= _of_sources(settings)
    changes |= {"eval.every_steps": 2 if settings.evaluates else 0}
    changes |= {"algorithm.prompts_per_step": 4, "algorithm.updates_per_step": min(algorithm.updates_per_step, 2)}
    changes |= dict.fromkeys(
        ["data.chat_template", "model.revision", "teacher.revision", "algorithm.prompts_per_round"]
    )
    changes |= dict.fromkeys(["train.first_stage_layers", "train.last_stage_layers", "algorithm.overlong_tokens"])
    # Two ranks allow only one kind of parallelism in the dense layers.
    parallel_key = next((key for key in ("pp", "cp", "tp") if getattr(train, key) > 1), "")
    changes |= {f"train.{key}": 1 + (key == parallel_key) for key in ("pp", "cp", "tp")} | {
        "train.sequence_parallel": None
    }
    changes["train.ep"] = 1 if parallel_key == "pp" else min(train.ep, 2)
    if settings.generates:
        tp = 1 if disaggregated else min(settings.rollout.tp, 2)
        changes |= {"rollout.gpus": int(disaggregated), "rollout.tp": tp, "rollout.ep": min(settings.rollout.ep, tp)}
        changes |= {"algorithm.samples_per_prompt": min(algorithm.samples_per_prompt, 4)}
        changes |= {"eval.samples_per_prompt": min(settings.eval.samples_per_prompt, 2), "eval.max_new_tokens": None}
        changes |= {"rollout.gpu_memory_utilization": 0.6} | dict.fromkeys(
            f"rollout.vllm.{k}" for k in settings.rollout.vllm
        )
    if settings.multi_turn:
        changes |= {"rollout.max_observation_tokens": 64, "rollout.tool_parser": None, "data.tools_in_prompt": None}
        changes |= {"rollout.concurrent_episodes": None} if settings.rollout.partial else {}
    if train.freeze_vision or settings.data.min_pixels or settings.data.max_pixels:
        changes["model.vision"] = "always"  # these need the tower, although the addition task has no images
    return changes | {"scoring.calls_per_minute": None}


def _of_sources(settings: Training) -> dict[str, Any]:
    """Return the overrides of the sources' rows, limits and rewards. Each changes the key that a source reads."""
    changes: dict[str, Any] = {}
    names = {setting: name for name, setting in SETTINGS.items()}
    for view in settings.views:
        origin, own = view.origin, _of_source(view)
        if "data.chat_template_kwargs" in origin.owners:  # the tiny model's template reads none
            own["data.chat_template_kwargs"] = None
        if not _needs_own_rows(view):
            own |= dict.fromkeys(f"data.{part}_column" for part in ("prompt", "answer", "response"))
            if set(PLACEHOLDER.findall(view.data.prompt_template or "")) - {"prompt"}:
                own["data.prompt_template"] = "{{ prompt }}"
            if origin.name:
                changes |= {f"{origin.key}.{name}": None for name in ("rows", "generator_kwargs")}
            splits = [origin.split] if origin.split else ["train", "eval"]
            changes |= {
                f"{origin.key}.path" if origin.name else f"data.{split}": "builtin:addition" for split in splits
            }
        for setting, value in own.items():
            changes[f"{origin.owners[setting]}.{names[setting]}" if setting in origin.owners else setting] = value
    # Without data.eval, the evaluation's sources follow from those of the training.
    return {key: value for key, value in changes.items() if settings.data.eval or not key.startswith("data.eval.")}


def _of_source(view: Training) -> dict[str, Any]:
    changes: dict[str, Any] = {"rollout.max_new_tokens": 8} if view.generates else {}
    if view.multi_turn:
        changes |= {"rollout.max_turns": min(view.rollout.max_turns, 3), "rollout.max_episode_tokens": None}
        # Each character is a token, also in the tools' descriptions.
        changes["data.max_prompt_tokens"] = 4 * max(view.data.max_prompt_tokens, 1024)
    if view.scores:
        signature = rewards.parsed_signature(view.reward)
        made_up = "doctor/reward.py" if signature and not signature.is_async else "tiny_reward.py"
        changes["reward"] = Path(__file__).parent / made_up
    return changes


def model(settings: Training, section: str) -> Path:
    """Return the folder of a tiny random model for config section `section`, and write it if it does not exist.

    It is stored under runs_dir, because the compute nodes must see it.
    """
    config, setting = (
        _config(shapes.config_of(settings, section)),
        f"{section}.path={hub_cache.models(settings)[section].path}",
    )
    try:
        described = models.of_config(config, setting, images=True)  # a checkpoint has its tower, even if it is unused
    except UserError as error:
        raise UserError(f"--tiny needs a family that Megatron trains, but {error}") from None
    # A variable that the template never reads is an error, and an override cannot remove one of the run's own.
    variables = filter(str.isidentifier, settings.data.chat_template_kwargs)
    template = "".join(f"{{% if {name} %}}{{% endif %}}" for name in variables) + characters.TEMPLATE
    digest = hashlib.sha256(json.dumps([config, section, template]).encode()).hexdigest()[:12]
    folder = Path(settings.runs_dir) / ".tiny" / f"{config['model_type']}-{digest}"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft, rng = Path(tempfile.mkdtemp(dir=folder.parent)), random.Random(section)
    header, values = {}, array("f")
    for weight in described.weights:
        start, mean = 4 * len(values), float("norm" in weight.name or "ln_" in weight.name)
        values.extend(mean + 0.2 * (rng.random() - 0.5) for _ in range(math.prod(weight.shape)))
        entry = {"dtype": "F32", "shape": weight.shape, "data_offsets": [start, 4 * len(values)]}
        header[described.published(weight.name)] = entry
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    (draft / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + values.tobytes())
    files.write_json(draft / "config.json", config)
    characters.write(draft, template)
    if described.tower:
        files.write_json(draft / "preprocessor_config.json", _processor(described.tower))
    shutil.copymode(folder.parent, draft)
    try:
        draft.rename(folder)
    except OSError:  # another command has just made it
        shutil.rmtree(draft)
    return folder


def _config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a model's config.json with tiny sizes."""
    if config["architectures"] == ["Gemma3ForConditionalGeneration"]:
        config = config["text_config"] | {"architectures": ["Gemma3ForCausalLM"], "head_dim": 32, "vocab_size": 1}
    if config["model_type"].startswith(("qwen3_vl", "qwen3_5")) and "text_config" in config:
        return _wrapper_config(config)
    config = config | config.get("text_config", {}) | {key: config[key] for key in ("architectures", "model_type")}
    dropped = ("text_config", "quantization_config", "layer_types", "auto_map", "dtype", "torch_dtype")
    small = {key: SIZES.get(key, value) if value else value for key, value in config.items() if key not in dropped}
    small = {key: value for key, value in small.items() if not key.endswith("_token_id")}
    small |= {"eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
        small = {
            key: value for key, value in small.items() if key not in ("head_dim", "qk_head_dim", "mlp_layer_types")
        }
    if "vision_config" in small:
        small |= IMAGE_TOKENS | {"vision_config": VISION_ENCODER | {"fullatt_block_indexes": [1]}}
        small |= {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    if "linear_num_key_heads" in small:
        small["full_attention_interval"] = SIZES["full_attention_interval"]
        small = _with_axes(small, [2, 1, 1])  # Qwen3.5 rotates a quarter of each head
    return small


def _with_axes(text: dict[str, Any], sections: list[int]) -> dict[str, Any]:
    """Return a text model's config with a RoPE whose three axes have these numbers of pairs, which must fill it."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    return {key: value for key, value in text.items() if not key.startswith("rope_")} | {"rope_parameters": rope}


def _wrapper_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the tiny config.json of Qwen3-VL or Qwen3.5, which keep the text model's fields in `text_config`."""
    outer = {key: config[key] for key in ("architectures", "model_type", "tie_word_embeddings") if key in config}
    text = _config({"model_type": f"{config['model_type']}_text"} | config["text_config"] | {"architectures": None})
    recurrent = "linear_num_key_heads" in text  # Qwen3.5 has no deepstack
    text = text if recurrent else _with_axes(text, [6, 5, 5])
    tower = VISION_ENCODER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [] if recurrent else [0]}
    return outer | IMAGE_TOKENS | {"text_config": text, "vision_config": tower}


def _processor(tower: Tower) -> dict[str, Any]:
    """Return a preprocessor_config.json that makes from 4 to 16 tokens of an image."""
    pixels = (tower.patch * tower.merge) ** 2
    return {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor" if tower.window else "Qwen3VLProcessor",
        "patch_size": tower.patch,
        "min_pixels": 4 * pixels,
        "max_pixels": 16 * pixels,
    }
