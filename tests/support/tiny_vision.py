"""The multimodal models of `tiny.make_model`: those that take images, and wrappers of which only the text is used."""

import copy
import json
import re

from tests.support import tiny

GEMMA_WRAPPER = {
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
        "vision_use_head": False,
    },
    "mm_tokens_per_image": 4,
    # Beyond the vocabulary, so that no sampled token is taken for an image.
    "boi_token_index": 1000,
    "eoi_token_index": 1001,
    "image_token_index": 1002,
}
SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA_TOWER = {"image_size": 28, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
IDLE_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 64}
# Multimodal models of which only the text is trained: their text model, and their own fields.
WRAPPERS = {
    "gemma3": ("gemma3_text", GEMMA_WRAPPER),
    "mistral3": ("mistral", {"vision_config": SMALL_TOWER | {"model_type": "pixtral"}, "image_token_index": 1002}),
    "gemma4": ("gemma4_text", {"vision_config": SMALL_TOWER | {"position_embedding_size": 8}}),
    "llama4": ("llama4_text", {"vision_config": SMALL_TOWER | LLAMA_TOWER}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": IDLE_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": IDLE_TOWER}),
}

VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_START, VISION_END, IMAGE, VIDEO = range(len(tiny.VOCABULARY), len(tiny.VOCABULARY) + 4)
TOKEN_IDS = {"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
TOKEN_IDS |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
# A token is 4 x 4 pixels.
TOWER_SIZES = {"hidden_size": 32, "intermediate_size": 45, "num_heads": 2, "patch_size": 2, "initializer_range": 0.1}
TOWER = TOWER_SIZES | {"depth": 2, "window_size": 8, "fullatt_block_indexes": [1]}  # a window is 2 x 2 tokens
# The tests have images with fewer and with more than 5 patches on a side.
QWEN3_5_TOWER = TOWER_SIZES | {"depth": 2, "num_position_embeddings": 25}
QWEN3_TOWER = QWEN3_5_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]}


def _rope(*sections):
    """Without `mrope_interleaved`, which transformers implies and vLLM must be told."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


# The features that are added to the second layer's output reach the text only through a third layer.
QWEN3_TEXT = _rope(8, 5, 3) | {"num_hidden_layers": 3}
QWEN3_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
# Models that take images: their model_type, the fields of their text model, and their tower.
SEEING = {
    "qwen2_5_vl": ("qwen2_5_vl", _rope(4, 6, 6) | {"hidden_size": 128}, TOWER),
    "qwen3_vl": ("qwen3_vl", QWEN3_TEXT, QWEN3_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN3_TEXT | QWEN3_EXPERTS, QWEN3_TOWER),
    "qwen3_5_vl": ("qwen3_5", tiny.FAMILIES["qwen3_5_text"] | _rope(2, 1, 1), QWEN3_5_TOWER),
    "qwen3_5_moe_vl": ("qwen3_5_moe", tiny.FAMILIES["qwen3_5_moe_text"] | _rope(2, 1, 1), QWEN3_5_TOWER),
}
FAMILIES = [*WRAPPERS, *SEEING]


def make_config(family, config):
    """Return the config of one of FAMILIES. `config` overrides fields of its text model."""
    from transformers import AutoConfig

    if family in WRAPPERS:
        text_family, outer = WRAPPERS[family]
        text = tiny.make_config(text_family, config)
        shared = {"tie_word_embeddings": text.tie_word_embeddings, "eos_token_id": text.eos_token_id}
        return AutoConfig.for_model(family, text_config=text, **copy.deepcopy(outer), **shared)
    model_type, fields, tower = SEEING[family]
    text = copy.deepcopy(tiny.SIZES | {"vocab_size": VIDEO + 1} | fields | config)
    tied = text["tie_word_embeddings"]
    if family == "qwen2_5_vl":  # it has no such fields
        del text["head_dim"], text["tie_word_embeddings"]
    vision = tower | {"out_hidden_size": text["hidden_size"]}
    return AutoConfig.for_model(
        model_type, tie_word_embeddings=tied, text_config=text, vision_config=vision, **TOKEN_IDS
    )


def publish(folder, family):
    """Undo what this version of transformers spells differently from the published checkpoints."""
    if family.startswith("qwen3_5"):
        tiny.stack_experts(folder)
    with tiny.rewritten(folder) as (config, tensors):
        if family == "qwen2_5_vl":
            config.update(config.pop("text_config") | config)
            rope = config.pop("rope_parameters")
            config["rope_theta"] = rope["rope_theta"]
            config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        if family == "qwen3_vl_moe":
            text = config["text_config"]
            text["num_experts"] = text.pop("num_local_experts")
            for name in [name for name in tensors if name.endswith("experts.down_proj")]:
                if tensors[name].shape[1] == text["hidden_size"]:  # not yet [experts, inputs, outputs]
                    for stack in (name, name.replace("down_proj", "gate_up_proj")):
                        tensors[stack] = tensors[stack].mT.contiguous()
        if family.startswith("qwen3_5"):
            last = f"model.language_model.layers.{config['text_config']['num_hidden_layers'] - 1}."
            tensors |= {name.replace(last, "mtp.layers.0."): -t for name, t in tensors.items() if name.startswith(last)}
        for name in list(tensors) if family == "gemma3" else ():
            tensors[re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)] = tensors.pop(name)
    if family in SEEING:
        processor = {"patch_size": 2, "temporal_patch_size": 2, "merge_size": 2}
        if family == "qwen2_5_vl":
            processor |= {"min_pixels": 16, "max_pixels": 1024, "processor_class": "Qwen2_5_VLProcessor"}
        else:
            processor |= {"size": {"shortest_edge": 16, "longest_edge": 1024}, "processor_class": "Qwen3VLProcessor"}
            processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
            video = processor | {"video_processor_type": "Qwen3VLVideoProcessor"}
            (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
        kind = "Qwen2VLImageProcessor" if family == "qwen2_5_vl" else "Qwen2VLImageProcessorFast"
        (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"image_processor_type": kind}))
