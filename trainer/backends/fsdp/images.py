"""Gives transformers' text model the features of a batch's images, and their positions on three axes."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from trainer.backends.ops import rope
from trainer.backends.tower import image_rows
from trainer.batch.packed import PackedBatch
from trainer.models import Architecture


class ImageInputs:
    """The inputs of a model that has a `VisionTower` as `visual`.

    The tower belongs to FSDP's root module, so the ranks run the same collectives whichever of them have images.
    """

    def __init__(self, model: Any, architecture: Architecture) -> None:
        """Call it after the layers have been sharded, so that the features are added outside FSDP's hooks."""
        assert architecture.tower
        self._model, self._rope = model, architecture.attention[0].rope
        self._frequencies = rope.frequencies(self._rope)
        self._added: Sequence[Tensor] = ()
        model.base_model.rotary_emb.forward = self._angles
        for index in range(len(architecture.tower.deepstack)):
            model.base_model.layers[index].register_forward_hook(functools.partial(self._after_layer, index))

    def __call__(self, batch: PackedBatch) -> dict[str, Tensor]:
        """Return the model's arguments for a batch."""
        tower, embedded = self._model.visual, self._model.get_input_embeddings()(batch.tokens[None])
        self._positions, self._added = batch.positions, ()
        if tower.is_needed(batch):
            features, *self._added = tower(batch)[None].split(embedded.shape[-1], -1)
            embedded = features.where(image_rows(batch)[:, None] >= 0, embedded)
        return {"inputs_embeds": embedded}

    def _angles(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        turn = rope.Rotation(self._rope, self._frequencies.to(hidden.device), self._positions, hidden.dtype)
        return turn.cos.transpose(0, 1).repeat(1, 1, 2), turn.sin.transpose(0, 1).repeat(1, 1, 2)

    def _after_layer(self, index: int, layer: nn.Module, _: Any, hidden: Tensor) -> Tensor:
        return hidden + self._added[index] if self._added else hidden
