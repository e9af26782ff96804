"""Reading a Hugging Face folder, refusing what cannot be honoured, and writing one back."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny
from trainer import pretrained
from trainer.errors import UserError
from trainer.pretrained import Pretrained


@pytest.fixture
def folder(inputs, tmp_path):
    return shutil.copytree(inputs["model"]["path"], tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel is not supported"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type=yarn"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config="),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_size": None}, "has no `hidden_size`"),
        ({"intermediate_size": 128}, "but its config.json implies"),
        ({"num_hidden_layers": 3}, "has no model.layers.2"),
        ({"layer_types": ["full_attention"]}, "transformers refuses its config.json"),
    ],
)
def test_a_model_that_cannot_be_honoured_is_refused(folder, change, says):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=f"^model.path=mine: .*{says}"):
        Pretrained(folder, "mine")


def test_a_cut_off_download_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model.safetensors is damaged"):
        Pretrained(folder, "mine")


def test_an_export_in_shards_replaces_the_last_and_loads_again(folder, tmp_path, monkeypatch):
    base, weights = Pretrained(folder, "mine"), load_file(folder / "model.safetensors")
    dtype = weights["lm_head.weight"].dtype
    base.export(tmp_path / "hf", weights.items(), dtype)
    monkeypatch.setattr(pretrained, "SHARD_BYTES", 100_000)
    base.export(tmp_path / "hf", ((name, -tensor) for name, tensor in weights.items()), dtype)

    assert len(list((tmp_path / "hf").glob("model-*-of-*.safetensors"))) > 2
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").state_dict()
    assert all(loaded[name].equal(-tensor) for name, tensor in weights.items())
    assert Pretrained(tmp_path / "hf", "again").stop_tokens == [tiny.EOS, tiny.END]
