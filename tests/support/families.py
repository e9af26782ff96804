"""The real chat template of each family of models, from TRL's wheel, with a small tokenizer that has its tokens."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
VERSION = re.search(r"TRL_VERSION := (\S+)", (ROOT / "Makefile").read_text())[1]
TEMPLATES = ROOT / ".tools" / f"trl-{VERSION}" / "trl" / "chat_templates"
# Merges are learned from this, among them some that span the edge of a message.
CORPUS = 'the answer is 42.\n\n "the answer is 42." user\nassistant\n\n\n{"name": "add", "arguments": {"a": 1}}\n'


class Family(NamedTuple):
    file: str  # the name of one of TRL's templates, or of one of OWN
    special: str  # its special tokens, of which the first is the end of text
    added: str = ""  # the added tokens that are not special
    bos: str | None = None


def deepseek(*names):
    return " ".join(f"<\uff5c{name.replace(' ', '\u2581')}\uff5c>" for name in names)


CHATML = "<|im_end|> <|im_start|> <|endoftext|>"
QWEN = f"{CHATML} <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
CALLS = "<tool_call> </tool_call>"
THINKING = f"{CALLS} <tool_response> </tool_response> <think> </think>"
LLAMA = "<|eot_id|> <|eom_id|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|python_tag|>"
PARTS = [f"tool {part} {edge}" for part in ("call", "calls", "output", "outputs") for edge in ("begin", "end")]
DEEPSEEK = (
    deepseek("end of sentence"),
    deepseek("User", "Assistant", "tool sep", *PARTS) + " <think> </think>",
    deepseek("begin of sentence"),
)
GLM = (
    "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    f"{THINKING} <arg_key> </arg_key> <arg_value> </arg_value>",
)
# TRL has no template of Kimi K2, so this one is written to its format. A call's id is all that names its tool.
OWN = {
    "kimi_k2": (
        "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}"
        "<|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.name or m.role }}<|im_middle|>"
        "{{ '## Return of ' ~ m.tool_call_id ~ '\\n' if m.role == 'tool' }}{{ m.content }}"
        "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
        "{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
    )
}
FAMILIES = {
    "llama3.1": Family("llama3_1", LLAMA, bos="<|begin_of_text|>"),
    "llama3.2": Family("llama3_2", LLAMA, bos="<|begin_of_text|>"),
    "qwen2.5": Family("qwen2_5", QWEN, CALLS),
    "qwen2.5-vl": Family("qwen2_5_vl", QWEN, CALLS),
    "qwen3": Family("qwen3", QWEN, THINKING),
    "qwen3-moe": Family("qwen3_instruct_2507", QWEN, THINKING),  # the first release has the template of `qwen3`
    "qwen3.5": Family("qwen3_5_think", QWEN, THINKING),
    "qwen3-vl": Family("qwen3_vl", QWEN, THINKING),
    "gemma3": Family("gemma3", "<eos> <start_of_turn> <end_of_turn> <start_of_image>", "\n \n\n <table>", "<bos>"),
    "gpt-oss": Family("gptoss", "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>"),
    "deepseek-v3": Family("deepseekv3_v3", *DEEPSEEK),
    "deepseek-v3-0324": Family("deepseekv3_v4", *DEEPSEEK),
    "deepseek-v3.1": Family("deepseekv3_v5", *DEEPSEEK),
    "smollm2": Family("smollm2", CHATML),
    "glm4.5": Family("glm4moe", *GLM),
    "glm4.7": Family("glm4_7", *GLM),
    "kimi-k2": Family(
        "kimi_k2",
        "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> "
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    ),
}


def template(file):
    """Return the text of one of TRL's templates, or skip the test if they have not been fetched."""
    if not TEMPLATES.is_dir():
        pytest.skip("needs the real chat templates; run `make chat-templates`")
    return (TEMPLATES / f"{file}.jinja").read_text()


def template_and_tokenizer(name):
    """Return the template of one of FAMILIES, and a new byte-level tokenizer of under 400 tokens that has it."""
    from tokenizers import AddedToken, Tokenizer
    from transformers import PreTrainedTokenizerFast

    family, core = FAMILIES[name], Tokenizer.from_str(_trained())
    text, special = OWN.get(family.file) or template(family.file), family.special.split()
    core.add_special_tokens(special + [family.bos] * bool(family.bos))
    core.add_tokens([AddedToken(token, normalized=False) for token in family.added.split(" ") if token])
    names = {"eos_token": special[0]} | ({"bos_token": family.bos} if family.bos else {})
    return text, PreTrainedTokenizerFast(tokenizer_object=core, chat_template=text, **names)


@functools.cache
def _trained():
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    core = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator([CORPUS, "42.\n"], trainer)
    return core.to_str()
