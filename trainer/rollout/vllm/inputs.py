"""Builds vLLM's inputs as its own preprocessing would, so that it gets exactly the pixels that the trainer reads."""

from typing import Any

import torch
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from trainer.models.architecture import Tower
from trainer.rollout.engine import Request


class Inputs:
    """Converts requests. Those with the same image share its tensors."""

    def __init__(self, tower: Tower | None) -> None:
        self._tower = tower
        self._items: dict[str, Any] = {}

    def __call__(self, request: Request) -> Any:
        if not request.images:
            return tokens_input(request.prompt)
        assert self._tower
        for image in request.images:
            if image.digest not in self._items:
                grid = torch.tensor([[1, image.height * self._tower.merge, image.width * self._tower.merge]])
                tensors: Any = {"pixel_values": torch.from_numpy(image.pixels), "image_grid_thw": grid}
                fields = {
                    "pixel_values": MultiModalFieldConfig.flat_from_sizes("image", grid.prod(1)),
                    "image_grid_thw": MultiModalFieldConfig.batched("image", keep_on_cpu=True),
                }
                self._items[image.digest] = MultiModalKwargsItems.from_hf_inputs(tensors, fields)["image"][0]
        return mm_input(
            request.prompt,
            MultiModalKwargsItems({"image": [self._items[image.digest] for image in request.images]}),
            # They go into the prefix cache's keys, which keeps equal tokens with other images apart.
            {"image": [image.digest for image in request.images]},
            {"image": [PlaceholderRange(offset=image.start, length=image.tokens) for image in request.images]},
        )
