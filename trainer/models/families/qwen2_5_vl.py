"""Qwen2.5-VL: Qwen2.5 with positions on three axes (M-RoPE), and a vision tower that attends within windows."""

from dataclasses import replace

from trainer.models import decoder, towers
from trainer.models.architecture import Architecture, Tower
from trainer.models.hub_config import HubConfig


def describe(config: HubConfig) -> Architecture:
    """Return the architecture. The text model's fields are at the top level or, in newer configs, in `text_config`."""
    text = config.inner({"rms_norm_eps": 1e-5} | config.values | config.get("text_config", {}))
    options = dict(text.get("rope_scaling", None) or text.get("rope_parameters", {}))
    if (kind := options.pop("rope_type", options.pop("type", "default"))) not in ("default", "mrope"):
        raise config.refuse("rope_type", kind, "default or mrope")
    sections = tuple(options.pop("mrope_section", (16, 24, 24)))
    tied = config.get("tie_word_embeddings", False) or text.get("tie_word_embeddings", False)
    plain = {"rope_scaling": None, "rope_parameters": options, "tie_word_embeddings": tied}
    plain["pad_token_id"] = config.get("text_config", config.values).get("pad_token_id")
    text = text.inner(text.values | plain | {"architectures": config["architectures"]})
    model = decoder.plain(text, decoder.attention(text, theta=1e6, qkv_bias=True))
    return towers.joined(config, model, _tower(config, model.hidden), sections)


def _tower(config: HubConfig, output: int) -> Tower:
    vision = towers.section(config, depth=32, intermediate_size=3420, patch_size=14)
    vision.require(hidden_act="silu", out_hidden_size=output)
    tower = towers.describe(config, vision, gated=True, merger_names=("ln_q", "mlp.0", "mlp.2"))
    return replace(
        tower,
        window=vision.get("window_size", 112) // tower.merge // tower.patch,
        unwindowed=tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31))),
    )


ARCHITECTURES = {"Qwen2_5_VLForConditionalGeneration": describe}
