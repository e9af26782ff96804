"""Samples and rows with images, for the tiny models that take them."""

import functools
import hashlib
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import tiny
from tests.support.tiny_vision import IMAGE, VISION_END, VISION_START
from trainer.batch.samples import Image, Sample

ADVANTAGES = [1.5, -0.7, 0.4, -1.1, 0.8, 0.6]
COLOURS = {"digit": (220, 0, 0), "letter": (0, 0, 220)}
SIZES = [(16, 20), (12, 8)]  # both colours come in each, so the tokens tell nothing
REWARD = """\
def compute_score(data_source, solution_str, ground_truth, extra_info):
    wanted = str.isdigit if ground_truth == "digit" else str.isalpha
    return sum(map(wanted, solution_str)) / max(len(solution_str), 1)
"""
SHORT = {"train.steps": 2, "train.warmup_steps": 0, "data.eval": None, "eval": {}}


def make_samples():
    """A shared prompt, its tokens with another image, text alone, and two images with more in a later turn."""
    draw = functools.partial(random.Random(0).choices, range(len(tiny.VOCABULARY)))

    def image(start, height, width, seed):
        pixels = np.random.RandomState(seed).randn(4 * height * width, 24).astype("float32")
        return Image(start, height, width, hashlib.sha256(pixels).hexdigest(), pixels)

    def block(count):
        return [VISION_START, *[IMAGE] * count, VISION_END]

    shared, first = draw(k=2) + block(15) + draw(k=3), (image(3, 3, 5, 0),)
    several = (image(1, 1, 1, 2), image(5, 4, 2, 3), image(19, 2, 3, 4))
    parts = [
        (shared, draw(k=3), first),
        (shared, [5, IMAGE, IMAGE, 6], first),
        (shared, draw(k=2), (image(3, 3, 5, 1),)),
        (draw(k=5), draw(k=50), ()),
        (block(1) + draw(k=1) + block(8) + draw(k=2), draw(k=2) + block(6) + draw(k=4), several),
        (draw(k=3), draw(k=2), ()),
    ]
    return [
        Sample(id, prompt, response, [0.0] * len(response), False, advantage=ADVANTAGES[id], images=images)
        for id, (prompt, response, images) in enumerate(parts)
    ]


def write_colours(path, seeds):
    """In geometry3k's layout. Red asks for digits, and blue for letters."""
    rows = [
        {
            "images": [{"bytes": tiny.make_image(*size, seed, colour), "path": None}],
            "problem": "<image>?",
            "answer": name,
        }
        for seed in seeds
        for size in SIZES
        for name, colour in COLOURS.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def write_mixed(folder):
    """Paths: two images, none, and twice the same tokens, which fill whole blocks of vLLM's prefix cache."""
    for seed, size in enumerate([(20, 28), (20, 28), (12, 4)]):
        (folder / f"{seed}.png").write_bytes(tiny.make_image(*size, seed))
    rows = [("a<image>b<image>?", [2, 0]), ("1 + 1?", []), ("<image>?", [0]), ("<image>?", [1])]
    rows = [{"prompt": text, "images": [f"{n}.png" for n in images], "answer": "digit"} for text, images in rows]
    return tiny.make_data(folder / "rows.jsonl", rows)
