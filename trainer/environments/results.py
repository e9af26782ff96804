"""Converts what a user's code returns or raises into plain text and numbers."""

import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from trainer.data.messages import ROLES, Message

MAX_CHARACTERS, MAX_ERROR_CHARACTERS = 1_000_000, 10_000
GAP = "\n[...]\n"
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
PATH = re.compile(r"(?<![\w./:)\]<])(?:/[\w.@+~=-]+){2,}/?")
PROCESS = re.compile(r"\b(pid|process)(\W{1,3})\d+", re.IGNORECASE)
IMAGE_PARTS = ("image", "image_url", "input_image", "video")
HAS_IMAGE = "returned an image, but an observation can only be text; describe it in text"


class ShapeError(Exception):
    """A user's function has returned what it must not. The message goes on from the function's name."""


def wrong(result: Any, expected: str) -> ShapeError:
    return ShapeError(f"returned {ADDRESS.sub('', repr(result)):.80}, but must return {expected}")


def text_of(value: Any) -> str:
    """Return an observation as valid Unicode of limited length. Dicts and lists become JSON."""
    plain = _plain(value)
    text = json.dumps(plain, ensure_ascii=False) if isinstance(plain, dict | list) else str(plain)
    return _shortened(text, MAX_CHARACTERS)


def messages_of(value: Any, expected: str) -> list[Message]:
    """Return chat messages that hold only plain values."""
    messages = _plain(value)
    if not (isinstance(messages, list) and all(isinstance(m, dict) and m.get("role") in ROLES for m in messages)):
        raise wrong(value, expected)
    return [each | {"content": _content(each.get("content"))} for each in messages]


def reward_of(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    raise ShapeError(f"returned the reward {value!r:.80}, but a reward must be a finite number")


def error_text(error: BaseException, quoted: str) -> str:
    """Describe an exception to the model, without what differs between runs: addresses, paths and process ids.

    A path stays if it is in `quoted`, the arguments that the model wrote.
    """
    text = ADDRESS.sub("", _shortened(str(error), MAX_ERROR_CHARACTERS))
    text = PATH.sub(lambda path: path[0] if path[0] in quoted else "<path>", text)
    text = PROCESS.sub(lambda process: f"{process[1]}{process[2]}<id>", text)
    if str(os.getpid()) not in quoted:
        text = re.sub(rf"\b{os.getpid()}\b", "<id>", text)
    return type(error).__name__ + (f": {text}" if text else "")


def _shortened(text: str, limit: int) -> str:
    if len(text) > limit:
        half = (limit - len(GAP)) // 2
        text = text[:half] + GAP + text[-half:]
    return text.encode(errors="replace").decode()


def _content(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        value = "".join(str(part["text"]) for part in value)
    return "" if value is None else text_of(value)


def _plain(value: Any) -> Any:
    """Return a value in JSON's own types, which the rank can unpickle without the user's files."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if _is_image(value):
        raise ShapeError(HAS_IMAGE)
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    for method in ("tolist", "model_dump"):  # of arrays, and of pydantic's models
        if hasattr(type(value), method):
            return _plain(getattr(value, method)())
    return _plain(ADDRESS.sub("", str(value)))


def _is_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        kind = value.get("type")
        return isinstance(kind, str) and kind in IMAGE_PARTS and bool(value.keys() & {*IMAGE_PARTS, "url", "data"})
    if getattr(value, "ndim", None) == 3 and str(getattr(value, "dtype", "")) == "uint8":
        return value.shape[2] in (1, 3, 4) and min(value.shape[:2]) >= 32  # a smaller array is a board
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)
