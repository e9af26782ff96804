"""Reading a Hugging Face folder, and refusing what cannot be honoured."""

import json
import shutil

import pytest

from trainer.core.errors import UserError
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
