"""A tiny random model, prompts and a reward, built offline. Only what writes a model imports torch."""

import contextlib
import copy
import json
import re
import string
from pathlib import Path

SPECIAL = ["<bos>", "<eos>", "<end>", "<unk>"]
# `ab` is the one merged token, so that text can be split in two ways.
VOCABULARY = [*SPECIAL, *string.digits, *string.ascii_lowercase, *" +=?.:\n", "ab"]
BOS, EOS, END = 0, 1, 2
# The assistant's turn opens with `=`, and ends with `<end>`.
TEMPLATE = (
    "<bos>{% for m in messages %}{{ '=' + m.content + '<end>' if m.role == 'assistant' else m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}={% endif %}"
)

REWARD = '''\
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """The share of digits in the answer: about 0.2 by chance."""
    return sum(character.isdigit() for character in solution_str) / max(len(solution_str), 1)
'''

# Depending on the prompt's number, its responses are all right, all wrong, or mixed.
MIXED_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return [1, -1, sum(map(ord, solution_str)) % 3 - 1][extra_info["n"] % 3]
"""

# With these, the mean of REWARD passes 0.9, at temperature 1.0 or 0.6.
LEARNS = {
    "algorithm": {"prompts_per_step": 4, "samples_per_prompt": 8},
    "rollout": {"max_new_tokens": 4},
    "train": {"steps": 16, "lr": 1e-2},
}

SIZES = {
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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 8.0, "beta_slow": 1.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    # vLLM's latent cache takes only a few widths, of which 256 + 64 is the least.
    "kv_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
UNGROUPED = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8},
    "rms_norm_eps": 1e-3,  # large, so that it shows if the norms inside latent attention use it
}
QWEN3_5 = {
    "full_attention_interval": 2,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 48},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
FAMILIES = {
    "llama": {},
    "qwen2": {"hidden_size": 128},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "glm4_moe": UNGROUPED | {"attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": LATENT | UNGROUPED | {"v_head_dim": 96},
    # It is saved as the DeepSeek-V3 that it is, until `kimi.publish` gives it its own type and tokenizer.
    "kimi_k2": {
        **LATENT,
        **UNGROUPED,
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
        "rope_parameters": YARN | {"rope_theta": 50000.0, "beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v3": {
        **LATENT,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
        "rope_parameters": YARN | {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gemma3_text": {
        "tie_word_embeddings": True,
        "pad_token_id": None,
        "query_pre_attn_scalar": 24,
        "sliding_window": 8,
        "sliding_window_pattern": 2,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 48},
    # These have no family in the trainer.
    "olmo2": {"pad_token_id": None},
    "gemma2": {
        "tie_word_embeddings": True,
        "pad_token_id": None,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
    },
    "gpt2": {"hidden_size": 128, "tie_word_embeddings": True, "num_key_value_heads": 4},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phimoe": {"hidden_size": 128, "num_local_experts": 4, "sliding_window": 8},
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 32, "use_sliding_window": True, "sliding_window": 8},
    "doge": {"hidden_size": 128, "sliding_window": 8},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32, "pad_token_id": None},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": {},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96, "attention_chunk_size": 16},
    "gemma4_text": {
        "tie_word_embeddings": True,
        "pad_token_id": 3,
        "sliding_window": 8,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": len(VOCABULARY),
    },
    "gpt_oss": {
        "intermediate_size": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "rope_parameters": YARN | {"rope_theta": 150000.0, "truncate": False},
    },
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


def make_config(family, config):
    from transformers import AutoConfig

    fields = copy.deepcopy(SIZES | FAMILIES[family] | config)
    if "head_dim" not in config and (family == "qwen2" or "kv_lora_rank" in fields):  # they have no such field
        del fields["head_dim"]
    return AutoConfig.for_model("deepseek_v3" if family == "kimi_k2" else family, **fields)


def make_model(folder, family="qwen3", seed=0, dtype="float32", **config):
    """Write a model of one of FAMILIES, or of those in `tiny_vision`, with its tokenizer, laid out as published.

    `config` overrides fields of its config.json; for the multimodal ones, those of the text model.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    from tests.support import tiny_vision

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        if family in tiny_vision.FAMILIES:
            model = AutoModelForImageTextToText.from_config(tiny_vision.make_config(family, config))
        else:
            model = AutoModelForCausalLM.from_config(make_config(family, config))
        for name, tensor in model.state_dict().items():
            if name.endswith(("mlp.gate.weight", "mlp.router.weight")):  # far from ties, which rounding could flip
                tensor.normal_(std=0.2)
            elif name.endswith("sinks"):
                tensor.normal_()
            elif name.endswith("conv1d.weight"):  # so large that, as in a trained model, SiLU is far from linear
                tensor.normal_(std=4)
            elif name.endswith("A_log"):  # states that last for many tokens, so that a leak between samples shows
                tensor.uniform_(-5, -1)
            elif tensor.ndim == 1 or name.endswith("bias"):  # gains of exactly 1 and biases of 0 would hide a mix-up
                tensor.add_(0.1 * torch.randn_like(tensor))
    model.generation_config.eos_token_id = [EOS, END]
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (tiny_vision.publish if family in tiny_vision.FAMILIES else _publish)(Path(folder), family)
    tokenizer = make_tokenizer()
    if family in tiny_vision.SEEING:
        tokenizer.add_tokens(tiny_vision.VISION_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def _publish(folder, family):
    """Undo what this version of transformers spells differently from the published checkpoints."""

    if family == "qwen3_moe":
        text = (folder / "config.json").read_text()
        (folder / "config.json").write_text(text.replace('"num_local_experts"', '"num_experts"'))


@contextlib.contextmanager
def rewritten(folder):
    """A model's config and tensors, to be changed in place."""
    from safetensors.torch import load_file, save_file

    config_file, weights_file = Path(folder, "config.json"), Path(folder, "model.safetensors")
    config = json.loads(config_file.read_text())
    tensors = {name: tensor.clone() for name, tensor in load_file(weights_file).items()}
    yield config, tensors
    config_file.write_text(json.dumps(config))
    save_file(tensors, weights_file, {"format": "pt"})


def stack_experts(folder, transposed=False):
    """Store each layer's experts in two tensors, as Qwen3.5 is published or, `transposed`, as Qwen3-VL is."""
    import torch

    with rewritten(folder) as (_, tensors):
        for module in [name.removesuffix("0.up_proj.weight") for name in tensors if name.endswith(".0.up_proj.weight")]:
            count = sum(name.startswith(module) for name in tensors) // 3
            for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                each = [torch.cat([tensors.pop(f"{module}{n}.{p}_proj.weight") for p in parts]) for n in range(count)]
                tensors[module + stack] = torch.stack([matrix.T if transposed else matrix for matrix in each])
    return folder


def add_predictor(folder):
    """Give a `deepseek_v3` or a GLM the multi-token-prediction layer that is published after its last."""
    with rewritten(folder) as (config, tensors):
        last, extra = (f"model.layers.{config['num_hidden_layers'] + step}." for step in (-1, 0))
        copied = {name.removeprefix(last): name for name in tensors if name.startswith(last)}
        copied |= {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
        copied |= {f"{name}.weight": "model.norm.weight" for name in ("enorm", "hnorm", "shared_head.norm")}
        tensors |= {extra + name: -tensors[source] for name, source in copied.items()}
        tensors[f"{extra}eh_proj.weight"] = tensors["lm_head.weight"][:1].repeat(config["hidden_size"], 2)
        config["num_nextn_predict_layers"] = 1
    return folder


def edit(folder, tensors=None, without=(), **fields):
    """Set fields of a model's config.json and some of its tensors, and remove those that `without` names."""
    with rewritten(folder) as (config, stored):
        config |= fields
        stored |= tensors or {}
        for name in without:
            del (stored if name in stored else config)[name]
    return folder


def narrow(folder, *but):
    """Round a model to bfloat16, but for the tensors whose names end so."""
    with rewritten(folder) as (_, tensors):
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items() if not name.endswith(but)}
    return folder


def quantize(folder, kind, block=(24, 20)):
    """Turn a model to `fp8`, as DeepSeek and Qwen publish it, or a `gpt_oss` to `mxfp4`.

    Returns what each tensor now stands for, by its former name. By default FP8's `block` divides few sizes.
    """
    with rewritten(folder) as (config, tensors):
        meant = dict(tensors)
        for name in meant:
            if kind == "fp8" and re.search(r"model\.layers\..*(self_attn|mlp)\..*_proj(\w*\.weight)?$", name):
                tensors[name], tensors[f"{name}_scale_inv"], meant[name] = _to_fp8(meant[name].float(), block)
            elif kind == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
                tensors[f"{name}_blocks"], tensors[f"{name}_scales"], meant[name] = _to_mxfp4(tensors.pop(name).float())
        fp8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
        config["quantization_config"] = {"quant_method": kind} | (fp8 if kind == "fp8" else {})
    return meant


def _to_fp8(matrix, block):
    import torch

    if matrix.ndim == 3:  # a stack of experts
        return [torch.stack(each) for each in zip(*(_to_fp8(expert, block) for expert in matrix), strict=True)]
    scales = torch.nn.functional.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(block))[: matrix.shape[0], : matrix.shape[1]]
    values = (matrix / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def _to_mxfp4(matrices):
    import torch

    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    blocks = matrices.mT.contiguous().unflatten(2, (-1, 32))
    powers = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / 2**powers)[..., None] - numbers).abs().argmin(-1)
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
    return packed, (powers[..., 0] + 127).byte(), (numbers[codes] * 2**powers).flatten(2).mT.contiguous()


def shard(folder, count=3):
    """Deal a model's tensors out over several files, so that values and their scales are parted."""
    from safetensors.torch import load_file, save_file

    whole = Path(folder, "model.safetensors")
    tensors = load_file(whole)
    places = {name: f"model-{n % count + 1:05}-of-{count:05}.safetensors" for n, name in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_file(
            {name: tensors[name] for name in tensors if places[name] == file}, whole.with_name(file), {"format": "pt"}
        )
    whole.with_name("model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    whole.unlink()
    return folder


def make_data(path, rows=16):
    """Write `rows`: a list of JSON objects, or how many different sums to ask."""
    if isinstance(rows, int):
        rows = [{"prompt": f"{n} + {n * n}?", "answer": str(n + n * n)} for n in range(rows)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_image(height, width, seed=0, colour=None):
    """A PNG file's bytes: noise, or a noisy colour."""
    import io

    import numpy as np
    from PIL import Image

    noise = np.random.RandomState(seed).randint(0, 256, (height, width, 3))
    stream = io.BytesIO()
    Image.fromarray((noise if colour is None else noise // 8 + colour).astype("uint8")).save(stream, "PNG")
    return stream.getvalue()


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
