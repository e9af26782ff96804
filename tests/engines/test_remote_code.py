"""Kimi K2's tokenizer, which is converted, against tiktoken itself."""

import random
import shutil

import pytest
import tiktoken
from transformers import AutoTokenizer

from tests.engines.test_export_files import exported
from tests.support import kimi, tiny
from trainer import models
from trainer.core.errors import UserError
from trainer.data import template
from trainer.models import teacher
from trainer.models.families.kimi_k2 import PIECES
from trainer.prompts import tokenizer


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tiny.make_model(tmp_path_factory.mktemp("kimi"), "kimi_k2", vocab_size=kimi.VOCABULARY)
    kimi.publish(folder)
    return folder


def test_the_tokenizer_and_its_export_give_the_tokens_of_tiktoken(published, tmp_path):
    names = {id: token for token, id in kimi.CONTROL.items()}
    control = {names.get(id, f"<|reserved_token_{id}|>"): id for id in range(len(kimi.RANKS), kimi.VOCABULARY)}
    theirs = tiktoken.Encoding("kimi", pat_str="|".join(PIECES), mergeable_ranks=kimi.RANKS, special_tokens=control)
    export, rng = exported(published, tmp_path / "hf"), random.Random(0)
    parts = [kimi.TEXT[start : start + size] for start in range(len(kimi.TEXT)) for size in (1, 3, 9)]
    parts += [*list(control)[:24], *"\r\t\x00\x85\xa0\xad\u0301\u3000\u3005\u3007ǅあ😀²", "'S", "'LL", "<|"]
    texts = ["", kimi.TEXT, *("".join(rng.choices(parts, k=30)) for _ in range(300))]
    for ours in (tokenizer.load(published, "kimi"), AutoTokenizer.from_pretrained(export, trust_remote_code=False)):
        assert len(ours) == kimi.VOCABULARY and ours.chat_template == template.of_folder(published)
        for text in texts:
            assert (tokens := ours.encode(text)) == theirs.encode(text, allowed_special="all"), text
            assert ours.decode(tokens) == text
        assert ours.decode(ours.encode("<|im_end|><|tool_call_end|>"), skip_special_tokens=True) == "<|tool_call_end|>"
    assert not [*export.glob("*.py"), *export.glob("*.model")]
    assert not any("auto_map" in file.read_text() for file in export.glob("*.json"))

    model = models.describe(published / "config.json", "kimi")
    teacher.check(export, model, published, model)
    with pytest.raises(UserError, match="differ from the student's"):
        teacher.check(tiny.make_model(tmp_path / "other"), model, published, model)


@pytest.mark.parametrize("content", [None, b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_missing_or_damaged_vocabulary_is_named(tmp_path, content):
    kimi.write_tokenizer(tmp_path)
    file = tmp_path / "tiktoken.model"
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(UserError, match=r"tiktoken\.model: the tokenizer's vocabulary cannot be read"):
        tokenizer.load(tmp_path, "kimi")


def test_the_user_is_not_asked_whether_to_run_an_unknown_tokenizers_code(published, tmp_path, monkeypatch):
    folder = shutil.copytree(published, tmp_path / "model")
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("tokenization_kimi", "tokenization_other"))
    asked = []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    with pytest.raises(UserError, match="its tokenizer does not load"):
        tokenizer.load(folder, "other")
    assert not asked
