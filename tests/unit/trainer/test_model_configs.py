"""What is made of a config.json, and what the refusal of one says about the other back end."""

import pytest

from tests.support import tiny
from trainer import models
from trainer.core.errors import UserError

OLMO = tiny.SIZES | {"architectures": ["Olmo2ForCausalLM"], "model_type": "olmo2"}
QWEN = tiny.SIZES | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
FLASH = tiny.SIZES | tiny.FAMILIES["glm4_moe_lite"] | {"n_shared_experts": 1, "num_hidden_layers": 3, "head_dim": None}
FLASH |= {"architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite"}
AWQ = {"quantization_config": {"quant_method": "awq"}}
WILL, WILL_NOT = "; or set train.backend=fsdp, which will run it", r"\. train.backend=fsdp will not run it either, "


def refusal(config, backend="megatron"):
    with pytest.raises(UserError) as caught:
        models.of_config(config, "model.path=m", backend)
    return caught


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (OLMO, f"Olmo2ForCausalLM has no Megatron mapping.*{WILL}$"),
        (QWEN | {"attention_bias": True}, f"attention_bias=True.*{WILL}$"),
        ({"architectures": ["Wrapper"], "text_config": OLMO}, f"{WILL} without its other modalities$"),
        (OLMO | {"model_type": "future"}, "fsdp, although only the job can tell .* does not know model_type=future"),
    ],
)
def test_a_refusal_offers_fsdp_for_a_model_that_it_accepts(config, says):
    refusal(config).match(says)
    assert not models.of_config(config, "model.path=m", "fsdp").has_family


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (OLMO | {"architectures": ["BertModel"]}, "because it is not a causal text model$"),
        (OLMO | {"model_type": "t5"}, "because transformers has no causal text model for its model_type=t5$"),
        (OLMO | {"model_type": "hrm_text"}, "because transformers splits or transposes"),
        (OLMO | AWQ, "because its config.json has quantization_config=.*awq.* not supported$"),
        (OLMO | {"is_causal": False}, "because its config.json has is_causal=False"),
        (QWEN | AWQ, "for the same reason$"),
    ],
)
def test_a_refusal_says_why_fsdp_will_not_help(config, says):
    refusal(config).match(WILL_NOT + says)
    refusal(config, "fsdp")


def test_glm_flash_has_the_dense_layers_that_transformers_gives_it():
    model = models.of_config(FLASH | {"mlp_layer_types": ["dense", "dense", "sparse"]}, "m")
    assert [layer.mlp is model.experts for layer in model.layers] == [False, False, True]
    assert model.vllm_fields == {"first_k_dense_replace": 2}
    refusal(FLASH | {"first_k_dense_replace": 2}).match("use a model with first_k_dense_replace=1")
    refusal(FLASH | {"mlp_layer_types": ["dense", "sparse", "dense"]}).match("mlp_layer_types=dense and then sparse")


def test_latent_attention_with_full_rank_queries_is_refused_as_unsupported():
    refusal(FLASH | {"q_lora_rank": None}).match(f"has q_lora_rank=null, which is not supported; use a model .*{WILL}$")
