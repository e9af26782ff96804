"""Turns a row's images into tokens and pixels, with the model's own image processor."""

import hashlib
import io
from pathlib import Path
from typing import Any

from trainer.batch.samples import Image
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data import image_files
from trainer.data.rendering import RowError
from trainer.data.rows import Row
from trainer.models import Architecture, vision
from trainer.models.architecture import Tower


class DamagedImageError(UserError):
    """An image could be read, but not decoded or resized."""


def of(config: Config, folder: Path, model: Architecture, tokenizer: Any) -> "ImageProcessor | None":
    """Return the model's image processor, or None if the model has no vision encoder."""
    vision.check_settings(config, model)
    return ImageProcessor(config, folder, model.tower, tokenizer) if model.tower else None


class ImageProcessor:
    """Resizes a row's images, and gives each as many image tokens in the prompt as the vision encoder produces."""

    def __init__(self, config: Config, folder: Path, tower: Tower, tokenizer: Any) -> None:
        # The PIL version of the processor needs no torch, and gives the same pixels with any number of threads.
        from transformers import Qwen2VLImageProcessorPil

        self._tower, setting = tower, f"model.path={config.model.path}"
        try:
            self._processor: Any = Qwen2VLImageProcessorPil.from_pretrained(folder)
        except (OSError, ValueError):
            raise UserError(f"{setting}: has no readable preprocessor_config.json; add it") from None
        found = (self._processor.patch_size, self._processor.temporal_patch_size, self._processor.merge_size)
        if found != tower.patch_sizes:
            raise UserError(
                f"{setting}: its image processor has patch, temporal patch and merge sizes of {found}, but its "
                f"config.json has {tower.patch_sizes}; make the two files agree"
            )
        self._size = vision.pixels(config, folder)
        names = tokenizer.convert_ids_to_tokens([tower.opening_token, tower.image_token, tower.closing_token])
        if None in names:
            raise UserError(
                f"{setting}: its tokenizer lacks the image tokens of its config.json; use the model's own tokenizer"
            )
        self._mark = "".join(names)

    def marked(self, row: Row) -> Row:
        """Return the row with each `<image>` replaced by the model's image tokens, as its chat template writes them."""
        messages = [m | {"content": m["content"].replace(image_files.PLACEHOLDER, self._mark)} for m in row.messages]
        return row._replace(messages=messages)

    def check_count(self, row: Row, tokens: list[int]) -> None:
        """Check that the tokens of a marked row have one image token for each of its images."""
        if (count := tokens.count(self._tower.image_token)) != len(row.images):
            raise RowError(
                f"the row has {len(row.images)} image(s), but {count} image token(s) after the chat template; write "
                f"only {image_files.PLACEHOLDER}, in a message that the template keeps"
            )

    def expand(self, row: Row, tokens: list[int]) -> tuple[list[int], tuple[Image, ...]]:
        """Process the row's images, and repeat each image token as often as its image needs.

        Returns, for each position of the expanded prompt, the index in `tokens` that it copies, and then the images.
        """
        indices: list[int] = []
        images: list[Image] = []
        for index, token in enumerate(tokens):
            if token == self._tower.image_token:
                images.append(self._image(row.images[len(images)], len(indices)))
                indices += [index] * images[-1].tokens
            else:
                indices.append(index)
        return indices, tuple(images)

    def _image(self, file: image_files.ImageFile, start: int) -> Image:
        import PIL.Image
        import PIL.ImageOps

        try:
            content = image_files.read(file)
        except ValueError as error:
            raise UserError(f"{file.where} {error}") from None
        try:
            upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content)))
            made = self._processor(upright, size=self._size, return_tensors="np")
        except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise DamagedImageError(
                f"{file.where} has an image ({file}) that cannot be used ({error}); replace it, or remove the row"
            ) from None
        height, width = (int(patches) // self._tower.merge for patches in made["image_grid_thw"][0, 1:])
        return Image(start, height, width, hashlib.sha256(content).hexdigest(), made["pixel_values"])
