"""What `submit` says about a model before the queue: its size, its type, its positions and its stop token."""

import json
import random
import struct

import pytest

from tests.support.launcher import no_network
from trainer.models import characters

__all__ = ["no_network"]  # importing the fixture applies it to every test here

SEVENTY = ("recipe=r.yaml", "model.path=meta-llama/Llama-3.1-70B", "cluster=h100", "gpus=8")
FSDP = ("recipe=r.yaml", "train.backend=fsdp")


def configure(user, **fields):
    config = json.loads((user.folder / "model/config.json").read_text())
    user.write("model/config.json", json.dumps(config | fields))


def test_weights_that_exceed_a_gpu_are_refused_with_a_remedy_that_works(user):
    said = user("submit", "--dry-run", *SEVENTY, code=2).stderr
    assert "model.path=meta-llama/Llama-3.1-70B: in vLLM, its weights alone take 131.4 GiB of a GPU that has" in said
    assert "may not fit" not in user("submit", "--dry-run", *SEVENTY, *said.rpartition("; add ")[2].split()).stderr
    assert "in vLLM, its weights alone" in user("eval", "--dry-run", *SEVENTY, "data.eval=data.jsonl", code=2).stderr
    assert "may not fit" in user("submit", "--dry-run", *SEVENTY, "rollout.tp=4", "train.tp=2").stderr


def test_a_real_submission_is_refused_for_the_trainers_weights_too(user):
    configure(user, vocab_size=2**29)
    assert "in the trainer, its weights alone take 128.0 GiB" in user.refused(
        "recipe=r.yaml", "cluster=h100", "gpus=4", "rollout.tp=4"
    )


@pytest.mark.parametrize(
    ("kind", "wrapped", "says"),
    [
        ("qwen3_vl_text", True, "transformers has no causal text model for its model_type=qwen3_vl_text"),
        ("mllama_text_model", True, "transformers has no causal text model"),
        ("hrm_text", False, "transformers splits or transposes the stored tensors"),
    ],
)
def test_a_model_that_fsdp_cannot_load_is_refused_and_not_recommended(user, kind, wrapped, says):
    text = json.loads((user.folder / "model/config.json").read_text()) | {"model_type": kind}
    wrapper = {"architectures": ["SomeForConditionalGeneration"], "text_config": text}
    user.write("model/config.json", json.dumps(wrapper if wrapped else text | {"architectures": ["SomeForCausalLM"]}))
    assert says in user.refused(*FSDP) and says in user("submit", "--dry-run", *FSDP, code=2).stderr
    assert f"train.backend=fsdp will not run it either, because {says}" in user.refused("recipe=r.yaml")


def test_only_an_unknown_type_is_doubted(user):
    for kind, doubted in (("olmo2", False), ("from_the_future", True)):
        configure(user, architectures=["SomeForCausalLM"], model_type=kind)
        assert ("the job will fail unless" in user("submit", "--dry-run", *FSDP).stderr) == doubted


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"model_type": "opt"}, "the model has an embedding for only 4096 positions"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "vLLM has angles for only 4096 positions"),
        ({"rope_parameters": {"full_attention": {"rope_type": "longrope"}}}, "vLLM has angles for only 4096 positions"),
    ],
)
def test_max_positions_cannot_lengthen_a_model_whose_length_is_part_of_it(user, fields, says):
    configure(user, architectures=["SomeForCausalLM"], **fields)
    assert says in user.refused(*FSDP, "model.max_positions=4097")
    assert user.script(*FSDP, "model.max_positions=4096")


def test_files_that_transformers_would_prefer_are_named(user):
    user.write("model/adapter_config.json", "{}")
    user.write("model/model.safetensors.index.json", '{"weight_map": {"a": "model-1.safetensors"}}')
    user.write("model/model-1.safetensors", "")
    said = user("submit", "--dry-run", "recipe=r.yaml").stderr
    assert "has an adapter_config.json" in said and "has both model.safetensors and" in said


def write_head(user, name, dtype, twins, noise):
    """Write a head of 1000 rows, in which the `twins` are the row of `<end>` plus some noise."""
    draw = random.Random(0)
    rows = [[draw.gauss() for _ in range(16)] for _ in range(1000)]
    for twin in twins:
        rows[twin] = [value + noise * draw.gauss() for value in rows[0]]
    code, first = {"F32": ("<f", 0), "F16": ("<e", 0), "BF16": ("<f", 2)}[dtype]
    data = b"".join(struct.pack(code, value)[first:] for row in rows for value in row)
    header = json.dumps({name: {"dtype": dtype, "shape": [1000, 16], "data_offsets": [0, len(data)]}}).encode()
    (user.folder / "model/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    characters.write(user.folder / "model")


@pytest.mark.parametrize(
    ("name", "dtype", "noise", "alike"),
    [
        ("lm_head.weight", "F32", 0, True),
        ("language_model.lm_head.weight", "F16", 0.01, True),
        ("model.embed_tokens.weight", "BF16", 0.01, True),
        ("lm_head.weight", "BF16", 0.3, False),
    ],
)
def test_a_stop_token_that_lora_cannot_learn_is_named(user, name, dtype, noise, alike):
    write_head(user, name, dtype, [1, 2, *range(972, 1000)], noise)
    said = user("submit", "--dry-run", "recipe=r.yaml", "lora.rank=2").stderr
    assert ("<end>, which ends it, has nearly the same row of the output head as 30 other" in said) == alike
    assert ("cannot learn" in said) == alike


def test_the_stop_token_is_the_templates_and_matters_only_under_lora(user):
    write_head(user, "lm_head.weight", "F32", [1], 0)
    assert "cannot learn" not in user("submit", "--dry-run", "recipe=r.yaml").stderr
    for token, named in (("<|vision_start|>", True), ("<|vision_end|>", False)):
        turn = "{% generation %}{{ m.content }}" + token + "{% endgeneration %}<end>"
        user.write("t.jinja", "{% for m in messages %}" + turn + "{% endfor %}")
        said = user("submit", "--dry-run", "recipe=r.yaml", "lora.rank=2", "data.chat_template=./t.jinja").stderr
        assert (f"{token}, which ends it" in said) == named == ("cannot learn" in said)
