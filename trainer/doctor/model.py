"""A random Qwen3 of 17M parameters and its tokenizer, made without the network."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from trainer import files

END = "<end>"
VOCABULARY = [END, *map(chr, range(1, 128))]
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
# Every attention back end takes heads of 128, and the whole is large enough to show in the driver's count of memory.
HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, HEAD = 512, 2048, 4, 8, 4, 128
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": len(VOCABULARY),
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
    "dtype": "bfloat16",
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
    "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
    "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
    "self_attn.q_norm": (HEAD,),
    "self_attn.k_norm": (HEAD,),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
SHAPES = {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in LAYER.items()} | {
    "model.embed_tokens": (len(VOCABULARY), HIDDEN),
    "model.norm": (HIDDEN,),
    "lm_head": (len(VOCABULARY), HIDDEN),
}


def write(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    files.write_json(folder / "config.json", CONFIG)
    generator = torch.Generator().manual_seed(0)
    # Logits then vary by about 1. Were they all alike, any two models would agree on every probability.
    tensors = {
        name: torch.randn(shape, generator=generator) * shape[1] ** -0.5 if len(shape) > 1 else torch.ones(shape)
        for name, shape in SHAPES.items()
    }
    weights = {f"{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    files.write_json(folder / "tokenizer_config.json", settings)
