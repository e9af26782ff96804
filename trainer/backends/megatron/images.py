"""Brings the features of a batch's images into the first pipeline stage: at its input, and after its first layers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backends.megatron.layers import TensorParallel
from trainer.backends.ops.indexing import with_backward
from trainer.backends.tower import VisionTower, image_rows
from trainer.batch.packed import PackedBatch
from trainer.models.architecture import Tower


def build(shape: Tower, tp: TensorParallel, layers: Sequence[nn.Module], device: torch.device) -> VisionTower:
    """Return the tower, and make the stage's `layers` add its deepstack features.

    It is replicated on each tensor-parallel rank. The ranks split the images and sum the gradients.
    """
    config = tp.config
    tower = VisionTower(shape, config.hidden_size, config.params_dtype, bool(config.recompute_granularity))
    for parameter in tower.to_empty(device=device).parameters():
        vars(parameter)["sum_gradients_across_tp_domain"] = True
    for index in range(len(shape.deepstack)):
        layers[index].register_forward_hook(functools.partial(_after_layer, index), with_kwargs=True)
    return tower


def embed(
    tower: VisionTower, tp: TensorParallel, embedded: Tensor, batch: PackedBatch
) -> tuple[Tensor, "Deepstack | None"]:
    """Return `embedded` with the images' features in place of their tokens, and what the layers add. Collective."""
    if not tower.is_needed(batch):
        return embedded, None
    rank, ranks, rows = tp.group.rank(), tp.group.size(), image_rows(batch)
    features = tp.collect(tower(batch, rank, ranks)[:, None])
    deepstack = Deepstack(features, embedded.shape[-1]) if tower.shape.deepstack else None
    held = rows.chunk(ranks)[rank] if tp.config.sequence_parallel else rows
    return (deepstack.embeddings(features) if deepstack else features).where(
        held[:, None, None] >= 0, embedded
    ), deepstack


class Deepstack:
    """The features that one micro-batch adds to the outputs of the first layers.

    Megatron gives each recomputed layer a backward pass of its own, which must not run on into the tower. So the
    layers add detached features and leave their gradients here, and the embeddings, whose gradient is the last to be
    known, take all of them to the tower.
    """

    def __init__(self, features: Tensor, hidden: int) -> None:
        self._hidden, self._trained = hidden, features.requires_grad
        self._added = features.detach().split(hidden, -1)[1:]
        self._gradients: dict[int, Tensor] = {}

    def embeddings(self, features: Tensor) -> Tensor:
        """Return the part of the features that replaces the image tokens' embeddings."""

        def joined(gradient: Tensor) -> Tensor:
            return torch.cat([gradient, *map(self._gradients.pop, range(len(self._added)))], -1)

        return with_backward(features, lambda values: values[..., : self._hidden].clone(), joined)

    def add(self, index: int, hidden: Tensor) -> Tensor:
        """Return the output of layer `index` with its features added."""

        def kept(gradient: Tensor) -> Tensor:
            self._gradients[index] = gradient.clone()  # the layer's backward pass may add to it in place
            return gradient

        if not self._trained:
            return hidden + self._added[index]
        return with_backward(hidden, lambda values: values + self._added[index], kept)


def _after_layer(index: int, layer: nn.Module, _: Any, arguments: dict[str, Any], output: tuple[Tensor, Any]) -> Any:
    deepstack = arguments["packed_seq_params"].deepstack
    return (deepstack.add(index, output[0]), output[1]) if deepstack else output
