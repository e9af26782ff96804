"""Reading a Hugging Face folder, and refusing what cannot be honoured."""

import json
import runpy
import shutil

import pytest

from tests.support import tiny
from tests.support.harness import ROOT
from trainer.core.errors import UserError
from trainer.models.families import generic
from trainer.weights.pretrained import Pretrained


@pytest.fixture
def folder(inputs, tmp_path):
    return shutil.copytree(inputs["model"]["path"], tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel has no Megatron mapping"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type=dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "has no `original_max_position_embeddings`"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4, "mscale": 2}}, "mscale=2"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types="),
        ({"num_attention_heads": "four"}, "a malformed field"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config="),
        ({"is_causal": False}, "is_causal=False"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config="),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights=other.safetensors"),
        ({"rope_parameters": tiny.YARN, "original_max_position_embeddings": 9}, "original_max_position_embeddings=9"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_size": None}, "has no `hidden_size`"),
        ({"intermediate_size": 128}, "but its config.json implies"),
        ({"num_hidden_layers": 3, "layer_types": None}, "has no model.layers.2"),
        ({"use_cache": "maybe"}, "transformers refuses its config.json"),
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


@pytest.mark.full
def test_the_list_of_model_types_matches_the_installed_transformers():
    assert runpy.run_path(str(ROOT / "scripts/model_types.py"))["model_types"]() == generic.model_types()
