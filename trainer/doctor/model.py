"""Creates a random Qwen3 model of 17M parameters and its tokenizer, without using the network."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from trainer import models
from trainer.core import files
from trainer.models import characters

# Every attention back end supports heads of size 128. The model is large enough to show in the driver's memory count.
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": len(characters.VOCABULARY),
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
    "dtype": "bfloat16",
}


def write(folder: Path) -> None:
    """Write the model's config, weights and tokenizer to `folder`."""
    folder.mkdir(exist_ok=True)
    files.write_json(folder / "config.json", CONFIG)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for weight in models.of_config(CONFIG, "doctor").weights:
        # This scale makes the logits vary by about 1. If they were all equal, any two models would agree on every
        # probability.
        drawn = torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5
        tensors[weight.name] = (drawn if drawn.dim() > 1 else torch.ones_like(drawn)).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    characters.write(folder)
