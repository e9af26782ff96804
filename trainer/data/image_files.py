"""Finds and checks the images of a row, which a data file gives as bytes or as paths. Nothing is decoded here."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from trainer.data.messages import Message

PLACEHOLDER = "<image>"
SIGNATURES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|BM|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)


class ImageFile(NamedTuple):
    """An encoded image, or the path of one."""

    where: str  # the setting, the data file and the row, for messages
    source: bytes | Path

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else f"of {len(self.source):,} bytes"


def take(record: dict[str, Any], rest: dict[str, Any], messages: list[Message]) -> tuple[bytes | str, ...]:
    """Remove a row's images from `rest`, its unused columns, and return them.

    Raises ValueError, with the remedy, if they do not match the `<image>` placeholders in `messages`.
    """
    if "images" not in rest and "images" not in record and "image" not in rest:
        return ()
    per_role = {message["role"]: 0 for message in messages}
    for message in messages:
        per_role[message["role"]] += message["content"].count(PLACEHOLDER)
    wanted = sum(per_role.values())
    # In a text data set, `image` may well be a caption or an id.
    single = "images" not in rest and (wanted or isinstance(rest.get("image"), bytes | dict))
    given = rest.pop("image" if single else "images", [])
    images = tuple(map(_source, given if isinstance(given, list) else [given]))
    if wanted != len(images):
        raise ValueError(
            f"has {len(images)} in `images` but {wanted} {PLACEHOLDER} in its text; write one {PLACEHOLDER} per image, "
            "in the text or in data.prompt_template"
        )
    if per_role.get("assistant"):
        raise ValueError(f"has {PLACEHOLDER} in the assistant's turn, which can only be text; move it to the user's")
    return images


def resolve(image: bytes | str, data_file: str) -> bytes | Path:
    """Return the image's bytes, or its path taken relative to the data file's folder."""
    return image if isinstance(image, bytes) else Path(data_file).parent / image


def check(image: ImageFile) -> None:
    """Check from its first bytes that the image has a known format. Raises ValueError with the remedy."""
    if not SIGNATURES.match(read(image, 12)):
        raise ValueError(f"has an image ({image}) that is not PNG, JPEG, GIF, BMP, WebP or TIFF; convert it")


def read(image: ImageFile, size: int | None = None) -> bytes:
    """Return the image's bytes, or the first `size` of them. Raises ValueError with the remedy."""
    if isinstance(image.source, bytes):
        return image.source[:size]
    try:
        with image.source.open("rb") as stream:
            return stream.read(size)
    except OSError as error:
        raise ValueError(
            f"has an image ({image}) that cannot be read ({error.strerror}); give a path relative to the data file"
        ) from None


def _source(given: Any) -> bytes | str:
    found = given
    if isinstance(given, dict):  # as Hugging Face's datasets and verl write it
        for key in sorted(given.keys() - {"bytes", "path", "image", "type"}):
            if given[key] is not None:
                raise ValueError(
                    f"has an image with `{key}`, which is not read; remove it, and set sizes with data.max_pixels"
                )
        found = given.get("bytes") or given.get("path") or given.get("image")
    if isinstance(found, bytes):
        return found
    if not isinstance(found, str) or re.match(r"https?://|data:|$", found):
        raise ValueError(f"has {given!r:.60} in `images`; give an image's bytes, or the path of its file")
    return found.removeprefix("file://")
