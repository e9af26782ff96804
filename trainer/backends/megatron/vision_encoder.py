"""Qwen2.5-VL's vision tower, on packed images. Its parameters have their published names."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.backends.megatron.layers import TensorParallel
from trainer.backends.ops import flash, rope
from trainer.backends.ops.indexing import gather_rows
from trainer.batch.packed import PackedBatch, offsets
from trainer.batch.partition import part
from trainer.batch.samples import Image
from trainer.models.architecture import Rope, Tower

EPSILON = 1e-6
THETA = 10000.0


class VisionTower(nn.Module):
    """The vision tower, replicated on each tensor-parallel rank. The ranks split the images and sum the gradients."""

    def __init__(self, shape: Tower, tp: TensorParallel, device: torch.device) -> None:
        super().__init__()
        self.shape, self.tp, merged = shape, tp, shape.hidden * shape.merge**2
        with torch.device("meta"):
            kernel = (shape.frames, shape.patch, shape.patch)
            self.patch_embed = nn.ModuleDict({"proj": nn.Conv3d(3, shape.hidden, kernel, bias=False)})
            self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
            mlp = nn.Sequential(nn.Linear(merged, merged), nn.GELU(), nn.Linear(merged, tp.config.hidden_size))
            self.merger = nn.ModuleDict({"ln_q": nn.RMSNorm(shape.hidden, EPSILON), "mlp": mlp})
        self.to(tp.config.params_dtype).to_empty(device=device)
        for parameter in self.parameters():
            vars(parameter)["sum_gradients_across_tp_domain"] = True
        # Half of each head is rotated by the patch's row, and half by its column.
        size = shape.hidden // shape.heads
        self._rope = Rope("default", THETA, size, sections=(size // 4, size // 4))
        self._frequencies = rope.frequencies(Rope("default", THETA, size // 2)).repeat(2).to(device)
        pixels = np.zeros((shape.merge**2, 3 * shape.frames * shape.patch**2), np.float32)
        self._blank = Image(0, 1, 1, "", pixels)

    def forward(self, embedded: Tensor, batch: PackedBatch) -> Tensor:
        """Return `embedded` with the embeddings of the image tokens replaced by the images' features. Collective.

        While the tower is trained, a rank without images runs a blank one, so that every rank has every gradient.
        """
        if not batch.images and not (self.training and next(self.parameters()).requires_grad):
            return embedded
        rank, ranks = self.tp.group.rank(), self.tp.group.size()
        own = part(range(len(batch.images)), rank, ranks)
        first, end = (sum(image.tokens for image in batch.images[:stop]) for stop in (own.start, own.stop))
        features = self.features([batch.images[index] for index in own] or [self._blank])
        rows = torch.full_like(batch.tokens, -1) if batch.image_rows is None else batch.image_rows
        placed = gather_rows(features, (rows - first) % len(features))
        placed = placed.where(((rows >= first) & (rows < end))[:, None], 0)
        held = rows.chunk(ranks)[rank] if self.tp.config.sequence_parallel else rows
        return self.tp.collect(placed[:, None]).where(held[:, None, None] >= 0, embedded)

    def features(self, images: Sequence[Image]) -> Tensor:
        """Return [image tokens, hidden size of the text model]: the features of all the images, in order."""
        shape, unit, device = self.shape, self.shape.merge**2, self._frequencies.device
        windows, coordinates = _layout(images, shape)
        order = torch.from_numpy(windows.argsort(kind="stable")).to(device)  # groups the tokens by window

        def by_window(patches: Tensor) -> Tensor:
            return patches.unflatten(0, (-1, unit))[order].flatten(0, 1)

        weight = self.get_parameter("patch_embed.proj.weight").flatten(1)
        pixels = torch.cat([torch.from_numpy(image.pixels).to(device).to(weight.dtype) for image in images])
        hidden = F.linear(by_window(pixels), weight)
        positions = by_window(torch.from_numpy(coordinates).to(device))
        rotate = rope.Rotation(self._rope, self._frequencies, positions, torch.float32)
        windowed, full = (
            (offsets([unit * count for count in counts]).to(device), unit * max(counts))
            for counts in (np.unique(windows, return_counts=True)[1].tolist(), [image.tokens for image in images])
        )
        recompute = self.tp.config.recompute_granularity and hidden.requires_grad
        for index, block in enumerate(self.blocks):
            inputs = (hidden, rotate, *(full if index in shape.unwindowed else windowed))
            hidden = checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
        merged = self.merger["mlp"](self.merger["ln_q"](hidden).view(len(order), -1))
        return gather_rows(merged, order.argsort())


class Block(nn.Module):
    """One transformer layer of the vision tower."""

    def __init__(self, shape: Tower) -> None:
        super().__init__()
        hidden, width, self.heads = shape.hidden, shape.width, shape.heads
        self.norm1, self.norm2 = nn.RMSNorm(hidden, EPSILON), nn.RMSNorm(hidden, EPSILON)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(hidden, 3 * hidden), "proj": nn.Linear(hidden, hidden)})
        inputs = {name: nn.Linear(hidden, width) for name in ("gate_proj", "up_proj")}
        self.mlp = nn.ModuleDict(inputs | {"down_proj": nn.Linear(width, hidden)})

    def forward(self, hidden: Tensor, rotate: rope.Rotation, starts: Tensor, longest: int) -> Tensor:
        query, key, value = self.attn["qkv"](self.norm1(hidden)).unflatten(1, (3, self.heads, -1)).unbind(1)
        query, key = rotate(query).type_as(value), rotate(key).type_as(value)
        hidden = hidden + self.attn["proj"](flash.attend_within(query, key, value, starts, longest).flatten(1))
        normed = self.norm2(hidden)
        return hidden + self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed))


def _layout(images: Sequence[Image], shape: Tower) -> tuple[np.ndarray, np.ndarray]:
    """Return an increasing window id per token, and each patch's row and column. A token's patches are adjacent."""
    windows, coordinates, first = [], [], 0
    within = np.indices((shape.merge, shape.merge)).reshape(2, -1).T
    for image in images:
        cells = image.cells
        windows.append(first + cells[:, 0] // shape.window * image.width + cells[:, 1] // shape.window)
        coordinates.append((cells[:, None] * shape.merge + within).reshape(-1, 2))
        first += image.tokens
    return np.concatenate(windows), np.concatenate(coordinates)
