"""Rows with images: what the model is given. These tests load a tokenizer and an image processor."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launcher.commands.preview import print_preview
from tests.support import tiny, tiny_vision
from tests.support.launcher import VISION_RUN, write_vision_task
from trainer import models
from trainer.batch.samples import Sample
from trainer.core.errors import UserError
from trainer.data import open_split
from trainer.prompts import image_processing
from trainer.prompts.chat import Chat
from trainer.prompts.stream import PromptStream


@pytest.fixture(autouse=True)
def ready(user):
    write_vision_task(user)


@pytest.fixture
def tokenizer(user):
    made = tiny.make_tokenizer()
    made.add_tokens(tiny_vision.VISION_TOKENS, special_tokens=True)
    made.save_pretrained(user.folder / "vision")
    config = json.loads((user.folder / "vision/config.json").read_text())
    user.write("vision/config.json", json.dumps(config | {"vocab_size": len(made)}))
    return made


@pytest.fixture
def prompts(user, tokenizer):
    def make(*arguments):
        config, folder = user.settings(*VISION_RUN, *arguments), Path("vision")
        image_processor = image_processing.of(
            config, folder, models.describe(folder / "config.json", "vision"), tokenizer
        )
        return PromptStream(
            open_split(config, "train"), Chat(tokenizer, config.data), 99, None, not config.generates, image_processor
        )

    return make


def test_paths_and_verls_parquet_give_the_same_prompt(user, prompts):
    row = {
        "prompt": [{"role": "user", "content": "<image>?"}],
        "images": [{"bytes": tiny.make_image(8, 12), "path": "elsewhere.png"}],
        "reward_model": {"style": "rule", "ground_truth": "1"},
    }
    pq.write_table(pa.Table.from_pylist([row]), user.folder / "verl.parquet")
    by_path, by_bytes = prompts(), prompts("data.train=verl.parquet")[0]
    first, second = by_path[0], by_path[1]
    assert first.tokens[:9] == [tiny.BOS, tiny_vision.VISION_START, *[tiny_vision.IMAGE] * 6, tiny_vision.VISION_END]
    assert (first.tokens, first.images, first.row.extra_info) == (by_bytes.tokens, by_bytes.images, {})
    assert np.array_equal(first.images[0].pixels, by_bytes.images[0].pixels)
    assert first.tokens == second.tokens and first.images != second.images and by_path.dataset.repeats == 0


def test_the_settings_bound_an_images_pixels(prompts):
    assert prompts("data.max_pixels=32")[0].images[0].tokens == 1
    assert prompts("data.min_pixels=384")[0].images[0].tokens == 24
    with pytest.raises(UserError, match=r"data\.min_pixels=2000: is above data\.max_pixels=1024"):
        prompts("data.min_pixels=2000")


def test_an_image_that_is_cut_short_is_named_when_it_is_drawn(user, prompts):
    (user.folder / "set/b.png").write_bytes(tiny.make_image(8, 12)[:90])
    with pytest.raises(UserError, match=r"rows\.jsonl:2 has an image \(.*b\.png\) that cannot be used"):
        prompts()[1]


def test_a_damaged_image_is_skipped_but_a_deleted_one_stops_the_run(user, prompts, capsys):
    stream = prompts()
    (user.folder / "set/b.png").write_bytes(tiny.make_image(8, 12)[:90])
    assert stream.fits(stream.at(0)) and not stream.fits(stream.at(1))
    assert "rows.jsonl:2 has an image" in capsys.readouterr().out
    (user.folder / "set/a.png").unlink()
    with pytest.raises(UserError, match="cannot be read"):
        stream.at(0)


def test_an_image_must_not_change_under_a_sample(user, prompts):
    from trainer.checkpoints.restore import reload_images

    prompt = prompts()[1]
    record = Sample(0, prompt.tokens, [5], row=1, images=prompt.images).to_record()
    reload_images([sample := Sample.from_record(record, 1)], prompts())
    assert np.array_equal(sample.images[0].pixels, prompt.images[0].pixels)
    (user.folder / "set/b.png").write_bytes(tiny.make_image(8, 12, 7))
    with pytest.raises(UserError, match=r"rows\.jsonl:2 has another image"):
        reload_images([Sample.from_record(record, 1)], prompts())


def test_preview_shows_an_image_as_one_token(tokenizer, capsys):
    print_preview([*VISION_RUN, "reward=math_format"], 1, r"<think>.</think>\boxed{1}")
    shown = capsys.readouterr().out
    assert "a.png: 2 x 3 tokens, shown as one\n<bos><|vision_start|><|image_pad|><|vision_end|>?" in shown
    assert "12 tokens" in shown and "--- reward: 1.0, acc=1.0, format=1.0" in shown
