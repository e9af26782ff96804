"""Building blocks for families with a vision tower: its sizes, its tensors, and the text model's three axes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainer.models.architecture import TOWER, Architecture, Attention, Tower
from trainer.models.hub_config import HubConfig
from trainer.models.weights import ParamMapping, Weight

Shapes = Iterator[tuple[str, tuple[int, ...]]]
TOKENS = {"vision_start_token_id": 151652, "image_token_id": 151655, "vision_end_token_id": 151653}


def describe(config: HubConfig, vision: HubConfig, tokens: dict[str, int] = TOKENS, **traits: Any) -> Tower:
    """Return the tower whose sizes are in `vision`, which is the `vision_config` with the family's defaults.

    `tokens` has the family's defaults for the image tokens, and `traits` are further fields of `Tower`.
    """
    vision.require(in_channels=3, in_chans=3)
    vision.inner(vision.get("rope_parameters", {})).require(rope_type="axial", rope_theta=10000)
    hidden, heads = vision["hidden_size"], vision.get("num_heads", 16)
    if hidden % (8 * heads) or hidden > 256 * heads:
        raise config.refuse("vision_config.num_heads", heads, "heads whose size is a multiple of 8, up to 256")
    opening, image, closing = (config.get(key, tokens[key]) for key in TOKENS)
    return Tower(
        layers=vision["depth"],
        hidden=hidden,
        width=vision["intermediate_size"],
        heads=heads,
        patch=vision["patch_size"],
        frames=vision.get("temporal_patch_size", 2),
        merge=vision.get("spatial_merge_size", 2),
        opening_token=opening,
        image_token=image,
        closing_token=closing,
        **traits,
    )


def section(config: HubConfig, **defaults: Any) -> HubConfig:
    """Return the `vision_config`, with `defaults` for the fields that it lacks."""
    return config.inner(defaults | {key: value for key, value in config["vision_config"].items() if value is not None})


def joined(
    config: HubConfig, text: Architecture, tower: Tower, sections: Sequence[int], alternating: bool = False
) -> Architecture:
    """Return the text model with the tower's tensors, and with positions on three axes as `Rope` describes them."""

    def on_three_axes(attention: Attention) -> Attention:
        pairs = attention.rope.size // 2
        if len(sections) != 3 or sum(sections) != pairs:
            raise config.refuse("mrope_section", list(sections), f"three numbers that sum to {pairs}")
        return replace(attention, rope=replace(attention.rope, sections=tuple(sections), alternating=alternating))

    layers = (
        replace(layer, mixer=on_three_axes(layer.mixer)) if isinstance(layer.mixer, Attention) else layer
        for layer in text.layers
    )
    weights = (Weight(TOWER + name, shape, 0) for name, shape in _tensors(tower, text.hidden))
    mappings = (*text.mappings, *(ParamMapping(weight.name, (weight,)) for weight in weights))
    return replace(text, name=config["architectures"][0], layers=tuple(layers), tower=tower, mappings=mappings)


def _tensors(tower: Tower, output: int) -> Shapes:
    hidden, merged = tower.hidden, tower.hidden * tower.merge**2

    def norm(name: str, size: int) -> Shapes:
        return ((f"{name}.{kind}", (size,)) for kind in (("weight", "bias") if tower.layer_norm else ("weight",)))

    def merger(name: str, normalised: int) -> Shapes:
        its_norm, first, second = (f"{name}.{part}" for part in tower.merger_names)
        yield from norm(its_norm, normalised)
        yield from _linear(first, merged, merged)
        yield from _linear(second, merged, output)

    yield "patch_embed.proj.weight", (hidden, 3, tower.frames, tower.patch, tower.patch)
    if tower.patch_bias:
        yield "patch_embed.proj.bias", (hidden,)
    if tower.position_grid:
        yield "pos_embed.weight", (tower.position_grid**2, hidden)
    for block in (f"blocks.{index}" for index in range(tower.layers)):
        yield from norm(f"{block}.norm1", hidden)
        yield from norm(f"{block}.norm2", hidden)
        yield from _linear(f"{block}.attn.qkv", hidden, 3 * hidden)
        yield from _linear(f"{block}.attn.proj", hidden, hidden)
        for name in tower.mlp_names[:-1]:
            yield from _linear(f"{block}.mlp.{name}", hidden, tower.width)
        yield from _linear(f"{block}.mlp.{tower.mlp_names[-1]}", tower.width, hidden)
    yield from merger("merger", hidden)
    for index in range(len(tower.deepstack)):
        yield from merger(f"deepstack_merger_list.{index}", merged)


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    yield f"{name}.bias", (outputs,)
