"""`loaded.py FOLDER ...` prints what the transformers on the path makes of each model, as one JSON object."""

import json
import sys

TEXT = "ab 12 + 3?"


def loaded(folder):
    """Return the model's logits, its tokenizer's results and its stop tokens."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    kind = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype="auto", attn_implementation="eager")
    with torch.no_grad():
        logits = model(torch.arange(40)[None]).logits[0, -1]
    messages = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "4"}]
    return {
        "logits": logits.tolist(),
        "dtype": str(model.dtype),
        "positions": config.get_text_config().max_position_embeddings,
        "inputs": dict(tokenizer(TEXT)),
        "chat": tokenizer.apply_chat_template(messages, tokenize=False),
        "special": sorted(tokenizer.all_special_tokens),
        "stops": model.generation_config.eos_token_id,
    }


if __name__ == "__main__":
    import transformers

    print(json.dumps({"version": transformers.__version__} | {folder: loaded(folder) for folder in sys.argv[1:]}))
