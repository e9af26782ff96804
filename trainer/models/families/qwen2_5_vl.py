"""Qwen2.5-VL: Qwen2.5 with positions on three axes (M-RoPE), and a vision tower."""

from collections.abc import Iterator
from dataclasses import replace

from trainer.models import decoder
from trainer.models.architecture import TOWER, Architecture, Tower
from trainer.models.hub_config import HubConfig
from trainer.models.weights import ParamMapping, Weight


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
    attention = decoder.attention(text, theta=1e6, qkv_bias=True)
    if len(sections) != 3 or 2 * sum(sections) != attention.head_size:
        raise config.refuse("mrope_section", list(sections), f"three numbers that sum to {attention.head_size // 2}")
    model = decoder.plain(text, replace(attention, rope=replace(attention.rope, sections=sections)))
    tower = _tower(config, model.hidden)
    mappings = (
        ParamMapping(TOWER + name, (Weight(TOWER + name, shape, 0),)) for name, shape in _tensors(tower, model.hidden)
    )
    return replace(model, tower=tower, mappings=(*model.mappings, *mappings))


def _tower(config: HubConfig, output: int) -> Tower:
    vision = config.inner(config["vision_config"])
    vision.require(hidden_act="silu", in_channels=3, in_chans=3, out_hidden_size=output)
    vision.inner(vision.get("rope_parameters", {})).require(rope_type="axial", rope_theta=10000)
    hidden, heads = vision["hidden_size"], vision.get("num_heads", 16)
    if hidden % (8 * heads) or hidden > 256 * heads:
        raise config.refuse("vision_config.num_heads", heads, "heads whose size is a multiple of 8, up to 256")
    patch, merge = vision.get("patch_size", 14), vision.get("spatial_merge_size", 2)
    return Tower(
        layers=vision.get("depth", 32),
        hidden=hidden,
        width=vision.get("intermediate_size", 3420),
        heads=heads,
        patch=patch,
        frames=vision.get("temporal_patch_size", 2),
        merge=merge,
        window=vision.get("window_size", 112) // merge // patch,
        unwindowed=tuple(vision.get("fullatt_block_indexes", (7, 15, 23, 31))),
        opening_token=config.get("vision_start_token_id", 151652),
        image_token=config.get("image_token_id", 151655),
        closing_token=config.get("vision_end_token_id", 151653),
    )


def _tensors(tower: Tower, output: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, merged = tower.hidden, tower.hidden * tower.merge**2
    yield "patch_embed.proj.weight", (hidden, 3, tower.frames, tower.patch, tower.patch)
    for block in (f"blocks.{index}" for index in range(tower.layers)):
        yield f"{block}.norm1.weight", (hidden,)
        yield f"{block}.norm2.weight", (hidden,)
        yield from _linear(f"{block}.attn.qkv", hidden, 3 * hidden)
        yield from _linear(f"{block}.attn.proj", hidden, hidden)
        yield from _linear(f"{block}.mlp.gate_proj", hidden, tower.width)
        yield from _linear(f"{block}.mlp.up_proj", hidden, tower.width)
        yield from _linear(f"{block}.mlp.down_proj", tower.width, hidden)
    yield "merger.ln_q.weight", (hidden,)
    yield from _linear("merger.mlp.0", merged, merged)
    yield from _linear("merger.mlp.2", merged, output)


def _linear(name: str, inputs: int, outputs: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield f"{name}.weight", (outputs, inputs)
    yield f"{name}.bias", (outputs,)


ARCHITECTURES = {"Qwen2_5_VLForConditionalGeneration": describe}
