"""The vision tower of either back end, on packed images. Its parameters have their published names."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.backends.ops import flash, rope
from trainer.backends.ops.indexing import gather_rows
from trainer.batch.packed import PackedBatch, offsets
from trainer.batch.partition import part
from trainer.batch.samples import Image
from trainer.models.architecture import Rope, Tower

EPSILON = 1e-6
THETA = 10000.0


class VisionTower(nn.Module):
    """The whole tower. It is built on the meta device, for a text model whose hidden size is `output`."""

    def __init__(self, shape: Tower, output: int, dtype: torch.dtype, recompute: bool = False) -> None:
        super().__init__()
        self.shape, self.recompute = shape, recompute
        with torch.device("meta"):
            kernel = (shape.frames, shape.patch, shape.patch)
            self.patch_embed = nn.ModuleDict({"proj": nn.Conv3d(3, shape.hidden, kernel, bias=shape.patch_bias)})
            self.pos_embed = nn.Embedding(shape.position_grid**2, shape.hidden) if shape.position_grid else None
            self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
            self.merger = Merger(shape, shape.hidden, output)
            merged = shape.hidden * shape.merge**2
            self.deepstack_merger_list = nn.ModuleList(Merger(shape, merged, output) for _ in shape.deepstack)
        self.to(dtype)
        # Half of each head is rotated by the patch's row, and half by its column.
        size = shape.hidden // shape.heads
        self._rope = Rope("default", THETA, size, sections=(size // 4, size // 4))
        self._frequencies = rope.frequencies(Rope("default", THETA, size // 2)).repeat(2)
        pixels = np.zeros((shape.merge**2, 3 * shape.frames * shape.patch**2), np.float32)
        self._blank = Image(0, 1, 1, "", pixels)

    def is_needed(self, batch: PackedBatch) -> bool:
        """Return whether to run on a batch. While the tower is trained, every batch must give it a gradient."""
        return bool(batch.images) or (torch.is_grad_enabled() and next(self.parameters()).requires_grad)

    def forward(self, batch: PackedBatch, rank: int = 0, ranks: int = 1) -> Tensor:
        """Return `features` for each of the batch's tokens, which are 0 for text.

        If `ranks` split the images, they are 0 for the others' images too. A rank without any runs a blank one.
        """
        own = part(range(len(batch.images)), rank, ranks)
        first, end = (sum(image.tokens for image in batch.images[:stop]) for stop in (own.start, own.stop))
        features = self.features([batch.images[index] for index in own] or [self._blank])
        rows = image_rows(batch)
        placed = gather_rows(features, (rows - first) % len(features))
        return placed.where(((rows >= first) & (rows < end))[:, None], 0)

    def features(self, images: Sequence[Image]) -> Tensor:
        """Return a row for each token of the images, in order.

        A row has the token's embedding, followed by what is added to each of the text model's first layers.
        """
        shape, unit, embedding = self.shape, self.shape.merge**2, self.patch_embed["proj"]
        assert isinstance(embedding, nn.Conv3d)
        device, dtype = embedding.weight.device, embedding.weight.dtype
        windows, coordinates = _layout(images, shape)
        order = torch.from_numpy(windows.argsort(kind="stable")).to(device)  # groups the tokens by window

        def by_window(patches: Tensor) -> Tensor:
            return patches.unflatten(0, (-1, unit))[order].flatten(0, 1) if shape.window else patches

        pixels = torch.cat([torch.from_numpy(image.pixels).to(device).to(dtype) for image in images])
        hidden = F.linear(by_window(pixels), embedding.weight.flatten(1), embedding.bias)
        if self.pos_embed is not None:
            grid = self.pos_embed.weight.float().unflatten(0, (shape.position_grid, -1))
            hidden = hidden + by_window(torch.cat([_resized(grid, image, shape.merge).to(dtype) for image in images]))
        positions = by_window(torch.from_numpy(coordinates).to(device))
        rotate = rope.Rotation(self._rope, self._frequencies.to(device), positions, torch.float32)
        windowed, full = (
            (offsets([unit * count for count in counts]).to(device), unit * max(counts))
            for counts in (np.unique(windows, return_counts=True)[1].tolist(), [image.tokens for image in images])
        )
        recompute, deep = self.recompute and hidden.requires_grad, list[Tensor]()
        for index, block in enumerate(self.blocks):
            inputs = (hidden, rotate, *(full if index in shape.unwindowed else windowed))
            hidden = checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
            if index in shape.deepstack:
                deep.append(self.deepstack_merger_list[len(deep)](hidden))
        merged = torch.cat([self.merger(hidden), *deep], 1)
        return gather_rows(merged, order.argsort()) if shape.window else merged


class Block(nn.Module):
    """One transformer layer of the vision tower."""

    def __init__(self, shape: Tower) -> None:
        super().__init__()
        hidden, width, self.heads = shape.hidden, shape.width, shape.heads
        self.norm1, self.norm2 = _norm(shape, hidden), _norm(shape, hidden)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(hidden, 3 * hidden), "proj": nn.Linear(hidden, hidden)})
        inputs = {name: nn.Linear(hidden, width) for name in shape.mlp_names[:-1]}
        self.mlp = nn.ModuleDict(inputs | {shape.mlp_names[-1]: nn.Linear(width, hidden)})
        self._activation = _swiglu if shape.gated else functools.partial(F.gelu, approximate="tanh")

    def forward(self, hidden: Tensor, rotate: rope.Rotation, starts: Tensor, longest: int) -> Tensor:
        query, key, value = self.attn["qkv"](self.norm1(hidden)).unflatten(1, (3, self.heads, -1)).unbind(1)
        query, key = rotate(query).type_as(value), rotate(key).type_as(value)
        hidden = hidden + self.attn["proj"](flash.attend_within(query, key, value, starts, longest).flatten(1))
        normed, (*inputs, output) = self.norm2(hidden), self.mlp.values()
        return hidden + output(self._activation(*(linear(normed) for linear in inputs)))


class Merger(nn.Module):
    """Turns the patches of each token into one row. Its norm spans `normalised` channels: a patch's, or a token's."""

    def __init__(self, shape: Tower, normalised: int, output: int) -> None:
        super().__init__()
        self._names, self._normalised, self._merged = shape.merger_names, normalised, shape.hidden * shape.merge**2
        parts = (_norm(shape, normalised), nn.Linear(self._merged, self._merged), nn.Linear(self._merged, output))
        for name, module in zip(self._names, parts, strict=True):
            if (parent := name.rpartition(".")[0]) and not hasattr(self, parent):
                self.add_module(parent, nn.Module())
            self.set_submodule(name, module)

    def forward(self, patches: Tensor) -> Tensor:
        norm, first, second = map(self.get_submodule, self._names)
        return second(F.gelu(first(norm(patches.view(-1, self._normalised)).view(-1, self._merged))))


def image_rows(batch: PackedBatch) -> Tensor:
    """Return for each token which of the images' tokens it is, or -1, also in a batch without images."""
    return torch.full_like(batch.tokens, -1) if batch.image_rows is None else batch.image_rows


def _norm(shape: Tower, size: int) -> nn.Module:
    return nn.LayerNorm(size, EPSILON) if shape.layer_norm else nn.RMSNorm(size, EPSILON)


def _swiglu(gate: Tensor, value: Tensor) -> Tensor:
    return F.silu(gate) * value


def _resized(grid: Tensor, image: Image, merge: int) -> Tensor:
    """Interpolate [side, side, channels] bilinearly to a row for each of an image's patches, with aligned corners.

    Two matrix products do it, because the backward pass of `F.interpolate` adds in a changing order on a GPU.
    """

    def weights(tokens: int) -> Tensor:
        places = torch.linspace(0, len(grid) - 1, tokens * merge, device=grid.device)
        return (1 - (places[:, None] - torch.arange(len(grid), device=grid.device)).abs()).clamp(min=0)

    resized = weights(image.width) @ (weights(image.height) @ grid.flatten(1)).unflatten(1, grid.shape[1:])
    return resized.view(image.height, merge, image.width, merge, -1).transpose(1, 2).flatten(0, 3)


def _layout(images: Sequence[Image], shape: Tower) -> tuple[np.ndarray, np.ndarray]:
    """Return an increasing window id per token, and each patch's row and column. A token's patches are adjacent."""
    windows, coordinates, first = [], [], 0
    within = np.indices((shape.merge, shape.merge)).reshape(2, -1).T
    for image in images:
        cells, side = image.cells, shape.window or image.tokens
        windows.append(first + cells[:, 0] // side * image.width + cells[:, 1] // side)
        coordinates.append((cells[:, None] * shape.merge + within).reshape(-1, 2))
        first += image.tokens
    return np.concatenate(windows), np.concatenate(coordinates)
