"""How the results and errors of users' code become text."""

import dataclasses
import os

import numpy
import pytest
from PIL import Image

from trainer.environments.results import MAX_CHARACTERS, ShapeError, error_text, text_of


@dataclasses.dataclass
class Position:
    x: int


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"é": [1, None], (1, 2): {"b", "a"}}, '{"é": [1, null], "[1, 2]": ["a", "b"]}'),
        (numpy.eye(2, dtype=int), "[[1, 0], [0, 1]]"),
        (numpy.str_("word"), "word"),
        (Position(3), '{"x": 3}'),
        ({"type": "image", "name": "a.png"}, '{"type": "image", "name": "a.png"}'),
        (2.5, "2.5"),
        (object(), "<object object>"),
        (b"a\xff", "a\ufffd"),
        ("a\ud800", "a?"),
    ],
)
def test_an_observation_becomes_plain_text(value, text):
    assert text_of(value) == text and type(text_of(value)) is str


@pytest.mark.parametrize(
    "value", [Image.new("RGB", (2, 2)), [{"type": "image", "image": "a.png"}], {"a": numpy.zeros((64, 64, 3), "uint8")}]
)
def test_an_image_is_refused(value):
    with pytest.raises(ShapeError, match="image"):
        text_of(value)


def test_a_long_observation_loses_its_middle():
    text = text_of("start" + "x" * 2 * MAX_CHARACTERS + "end")
    assert text.startswith("start") and text.endswith("end") and MAX_CHARACTERS - 10 < len(text) <= MAX_CHARACTERS


def test_an_error_keeps_only_what_is_the_same_in_every_run():
    error = OSError(f"{object()} in '/tmp/tmp8f/a.py', pid=123, worker {os.getpid()}; 1/2/3 is not in /own/file")
    expected = "OSError: <object object> in '<path>', pid=<id>, worker <id>; 1/2/3 is not in /own/file"
    assert error_text(error, "{'path': '/own/file'}") == expected
