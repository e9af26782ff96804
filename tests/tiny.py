"""A tiny random model, prompts and a reward, built offline. Only `make_model` imports torch."""

import json
import string

SPECIAL = ["<bos>", "<eos>", "<end>", "<unk>"]
# `ab` is the one merged token, so that text can be split in two ways.
VOCABULARY = [*SPECIAL, *string.digits, *string.ascii_lowercase, *" +=?.:\n", "ab"]
BOS, EOS, END = 0, 1, 2
TEMPLATE = "<bos>{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}={% endif %}"

REWARD = '''\
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """The share of digits in the answer: about 0.2 by chance."""
    return sum(character.isdigit() for character in solution_str) / max(len(solution_str), 1)
'''

# With these, the mean of REWARD passes 0.9, at temperature 1.0 or 0.6.
LEARNS = {
    "algorithm": {"prompts_per_step": 4, "samples_per_prompt": 8},
    "rollout": {"max_new_tokens": 4},
    "train": {"steps": 16, "lr": 1e-2},
}


def make_tokenizer():
    """One token a character. Like many chat models' it adds a BOS that its template also writes, and pads with EOS."""
    from tokenizers import Tokenizer, decoders, models, processors
    from transformers import PreTrainedTokenizerFast

    ids = {token: index for index, token in enumerate(VOCABULARY)}
    core = Tokenizer(models.BPE(ids, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    core.add_special_tokens(SPECIAL)
    names = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **names)


def make_model(folder, family="qwen3", seed=0, dtype="float32", **config):
    """Write a `llama`, `qwen2` or `qwen3` model with its tokenizer. `config` overrides fields of its config.json."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "initializer_range": 0.05,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    if family == "qwen2":  # it has no `head_dim`
        sizes["hidden_size"] = sizes.pop("head_dim") * sizes["num_attention_heads"]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | config))
        for parameter in model.parameters():
            if parameter.ndim == 1:  # gains of exactly 1 and biases of exactly 0 would hide a mix-up
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.generation_config.eos_token_id = [EOS, END]
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_data(path, rows=16):
    """Write `rows`: a list of JSON objects, or how many different sums to ask."""
    if isinstance(rows, int):
        rows = [{"prompt": f"{n} + {n * n}?", "answer": str(n + n * n)} for n in range(rows)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_reward(path, source=REWARD):
    """Write a reward file, and return the value for `reward:`."""
    path.write_text(source)
    return f"{path}:compute_score"


def overrides(settings, prefix=""):
    """Nested settings, such as LEARNS, as `key=value` arguments."""
    return [
        argument
        for key, value in settings.items()
        for argument in (overrides(value, f"{prefix}{key}.") if isinstance(value, dict) else [f"{prefix}{key}={value}"])
    ]
