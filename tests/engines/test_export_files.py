"""The files beside an export's weights give the same model in transformers 4 and 5."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from tests.support import tiny
from tests.support.harness import ROOT, environment, merged, tensors_in
from tests.support.loaded import loaded
from trainer.config import Config
from trainer.core import schema
from trainer.export.__main__ import SingleRank
from trainer.export.writer import Writer
from trainer.prompts.chat import Chat
from trainer.weights.pretrained import Pretrained

OTHER_TEMPLATE = "{% for m in messages %}{{ m.content }}<unk>{% endfor %}"
ROPE = {"rope_type": "default", "rope_theta": 50.0}
# Each has fields that transformers 5 saves under other names than transformers 4 reads.
MODELS = {
    "llama": {"rope_parameters": tiny.LLAMA3},
    "qwen3": {"rope_parameters": ROPE},
    "qwen3_moe": {"rope_parameters": tiny.YARN | {"rope_theta": 50.0}},
    "deepseek_v3": {},
    "gpt_oss": {},
    "gemma3": {
        "rope_parameters": {"full_attention": ROPE | {"rope_type": "linear", "factor": 8.0}, "sliding_attention": ROPE}
    },
    "mistral3": {"rope_parameters": ROPE},
    "glm4_moe": {"rope_parameters": ROPE | {"partial_rotary_factor": 0.25}},
    "qwen2_5_vl": {},
    "qwen3_vl_moe": {},
}
# transformers 4 does not know this one. As published, it gives the rotated share of a head among the RoPE's fields.
NEWER = {"qwen3_5": {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}}}


class Untrained(Writer):
    """Exports the base model's own weights, and adapters of zeros."""

    def _stream(self, weights, writer):
        known = self.base.architecture.tensors
        return ((w.name, self.base.stored.read(w.region) if w.name in known else torch.zeros(w.shape)) for w in weights)


def exported(folder, target, changes=None):
    settings = {"model": {"path": str(folder)}, "data": {"train": "unused"}}
    config = schema.validate(Config, merged(settings, changes or {}))
    base = Pretrained(Path(folder), "mine", backend="fsdp")
    base.stop_also(Chat(base.tokenizer, config.data).stop_tokens)
    writer = Untrained(config, base, torch.float32, SingleRank(), lambda: None)
    writer.adapter(target) if config.lora.rank else writer.model(target)
    return target


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def change(folder, name, **fields):
    (folder / f"{name}.json").write_text(json.dumps(read(folder, name) | fields))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """By family: a model that transformers 5 saved, and its export."""
    root, folders = tmp_path_factory.mktemp("exports"), {}
    for family, fields in (MODELS | NEWER).items():
        folder = tiny.make_model(root / family, family, **fields)
        if family == "qwen2_5_vl":  # with its text model's fields in `text_config`
            AutoConfig.from_pretrained(folder).save_pretrained(folder)
        if family == "qwen3_moe":
            tiny.edit(folder, without=["num_experts"], num_local_experts=8)
        if family == "qwen3":
            tiny.edit(folder, tie_word_embeddings=True)  # although it stores a head
        if family == "llama":
            tokenizer = tiny.make_tokenizer()
            tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
            tokenizer.save_pretrained(folder)
        folders[family] = folder, exported(folder, root / f"{family}-hf", {"model.max_positions": 1000})
    return folders


@pytest.mark.parametrize("family", MODELS | NEWER)
def test_transformers_5_loads_the_model_that_went_in(exports, family):
    source, export = exports[family]
    assert loaded(export) == loaded(source) | {"positions": 1000}
    before, after = (Pretrained(folder, "mine", backend="fsdp").architecture for folder in (source, export))
    assert (after.layers, after.tensors) == (before.layers, before.tensors)


def test_the_files_have_the_fields_that_transformers_4_reads(exports):
    configs = {family: read(export, "config") for family, (_, export) in exports.items()}
    assert (configs["qwen3"]["rope_theta"], configs["qwen3"]["rope_scaling"]) == (50, None)
    assert configs["qwen3"]["tie_word_embeddings"] is False and configs["qwen3"]["torch_dtype"] == "float32"
    assert configs["llama"]["rope_scaling"] | {"rope_theta": configs["llama"]["rope_theta"]} == tiny.LLAMA3
    assert configs["qwen3_moe"]["num_experts"] == 8 and configs["glm4_moe"]["partial_rotary_factor"] == 0.25
    gemma = configs["gemma3"]["text_config"]
    assert (gemma["rope_theta"], gemma["rope_local_base_freq"], gemma["rope_scaling"]["factor"]) == (50, 50, 8)
    assert configs["qwen2_5_vl"]["text_config"]["rope_scaling"]["mrope_section"] == [4, 6, 6]
    tokenizer = read(exports["llama"][1], "tokenizer_config")
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast" and tokenizer["add_bos_token"]
    assert tokenizer["additional_special_tokens"] == ["<end>"] and "extra_special_tokens" not in tokenizer


def test_a_published_tokenizers_files_are_kept_as_they_are(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "add_bos_token": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text('{"pad_token": "<unk>"}')
    (folder / "merges.txt").write_text("a b\n")
    change(folder, "config", auto_map={"AutoModelForCausalLM": "absent.Model"})
    export = exported(folder, tmp_path / "hf")
    assert read(export, "tokenizer_config") == settings and "auto_map" not in read(export, "config")
    for name in ("tokenizer.json", "special_tokens_map.json", "merges.txt", "chat_template.jinja"):
        assert (export / name).read_bytes() == (folder / name).read_bytes()
    (folder / "absent.py").write_text("class Model: ...\n")
    export = exported(folder, tmp_path / "hf")
    assert "auto_map" in read(export, "config") and (export / "absent.py").exists()


@pytest.mark.parametrize("rank", [0, 2], ids=["model", "adapter"])
def test_the_runs_template_and_stop_tokens_replace_every_copy_of_the_models_own(tiny_model, tmp_path, rank):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    for name in ("chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    change(folder, "tokenizer_config", chat_template=tiny.TEMPLATE, eos_token="<end>", model_max_length=512)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    (template := tmp_path / "other.jinja").write_text(OTHER_TEMPLATE)
    changes = {"data.chat_template": str(template), "lora.rank": rank, "model.max_positions": 1000}
    export = exported(folder, tmp_path / "export", changes)
    tokenizer = AutoTokenizer.from_pretrained(export)
    assert tokenizer.chat_template == read(export, "tokenizer_config")["chat_template"] == OTHER_TEMPLATE
    assert tokenizer.model_max_length == 1000 and not (export / "chat_template.json").exists()
    generation = read(export, "generation_config")
    assert (generation["bos_token_id"], generation["eos_token_id"]) == (tiny.BOS, [tiny.EOS, tiny.END, 3])


def test_a_length_that_is_part_of_the_model_is_not_changed(tiny_model, tmp_path):
    export = exported(tiny_model("gpt2"), tmp_path / "hf", {"model.max_positions": 100})
    assert AutoConfig.from_pretrained(export).n_positions == len(tensors_in(export)["transformer.wpe.weight"]) == 512


@pytest.mark.full
def test_transformers_4_loads_the_same(exports, tmp_path):
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", tmp_path, "transformers==4.57.6"]
    subprocess.run(install, check=True)
    folders = [str(export) for family, (_, export) in exports.items() if family in MODELS]
    command = [sys.executable, "-P", ROOT / "tests/support/loaded.py", *folders]
    found = json.loads(subprocess.check_output(command, env=environment(PYTHONPATH=str(tmp_path))))
    assert found["version"] == "4.57.6"
    for folder in folders:
        expected = loaded(folder)
        assert found[folder] == expected | {"logits": pytest.approx(expected["logits"], abs=1e-5)}, folder
