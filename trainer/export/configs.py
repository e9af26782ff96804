"""The content of an export's config.json and generation_config.json, spelled so that transformers 4 and 5 agree."""

from typing import Any

import torch

from trainer.core.files import read_json
from trainer.models import remote_code
from trainer.weights.pretrained import Pretrained

Values = dict[str, Any]
LENGTHS = ("max_position_embeddings", "max_seq_len")
# The types whose RoPE differs between layers, and for which transformers 5 still reads the older fields.
TWO_ROPES = ("gemma3_text", "gemma3n_text", "olmo3")
# By type, further fields that transformers 4 reads, and the name of each in transformers 5.
NEOX = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
RENAMED = {"qwen3_moe": {"num_experts": "num_local_experts"}, "gpt_neox": NEOX, "gpt_neox_japanese": NEOX}


def model(base: Pretrained, dtype: torch.dtype, positions: int | None) -> Values:
    """Return config.json for unquantised weights of this precision, and for a context of `positions` if given."""
    name = str(dtype).removeprefix("torch.")
    changes: Values = {"dtype": name, "torch_dtype": name, "tie_word_embeddings": base.architecture.tied}
    dropped = {"quantization_config", "transformers_weights"}
    if not any(base.folder.glob("*.py")):  # it names remote code, which is not downloaded from the hub
        dropped.add("auto_map")

    def exported(values: Values) -> Values:
        values = {key: value for key, value in values.items() if key not in dropped} | changes
        values |= _older_rope(values)
        renamed = RENAMED.get(values.get("model_type", ""), {})
        values |= {old: values[new] for old, new in renamed.items() if new in values}
        lengths = [key for key in LENGTHS if key in values]
        if values.get("text_config"):
            values["text_config"] = exported(values["text_config"])
        elif not lengths:
            lengths = [LENGTHS[0]]
        return values | dict.fromkeys(lengths if positions else [], positions)

    return exported(remote_code.native_config(read_json(base.folder / "config.json")))


def generation(base: Pretrained) -> Values:
    """Return generation_config.json: the base model's, with every token that ended a response in training."""
    config = read_json(base.folder / "config.json")
    config = (config.get("text_config") or {}) | {key: value for key, value in config.items() if value is not None}
    implied = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    values = read_json(base.folder / "generation_config.json") or implied
    given = values.get("eos_token_id")
    listed = given if isinstance(given, list) else [] if given is None else [given]
    if missing := [token for token in base.stop_tokens if token not in listed]:
        values.pop("_from_model_config", None)  # with it, transformers may go back to config.json's tokens
        values["eos_token_id"] = listed + missing
    return values


def _older_rope(values: Values) -> Values:
    """Return `rope_parameters` as the fields that transformers 4 reads. It would silently use its defaults instead."""
    rope, local = dict(values.get("rope_parameters") or {}), {}
    if values.get("rope_scaling") or not rope:  # transformers 5 then reads the older fields too
        return {}
    if any(isinstance(each, dict) for each in rope.values()):
        if values.get("model_type") not in TWO_ROPES:
            return {}
        if theta := (rope.get("sliding_attention") or {}).get("rope_theta"):
            local = {"rope_local_base_freq": theta}
        rope = dict(rope.get("full_attention") or {})
    lifted = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaled = rope.keys() - {"rope_type", "type"}
    return local | lifted | {"rope_scaling": rope if scaled else None}
