"""The padding row and a stored output head are treated as transformers treats them, and unlearnable stops are named."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig

from tests.support import reference, tiny
from tests.support.bare import each_case
from tests.support.gradient_check import gradients_after_an_update, make_samples, problems, settings_of
from tests.support.harness import copy_checkpoints, tensors_in
from trainer import models
from trainer.export.__main__ import main as export
from trainer.weights.pretrained import Pretrained

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SHORT = {"data.eval": None, "eval": {}, "train.steps": 2, "checkpoint.every_steps": 1}


def with_head(folder, head=lambda embedding: embedding.flip(0), prefix=""):
    """Store a head in a model whose config.json ties it to the embedding."""
    return tiny.edit(folder, {prefix + HEAD: head(tensors_in(folder)[prefix + EMBEDDING]).clone()})


def test_gradients_equal_transformers_with_a_padding_row_or_a_stored_head(tmp_path):
    inputs = [token for sample in make_samples() for token in sample.prompt]
    low, high = min(inputs), max(inputs)  # they are in different ranks' shards of the vocabulary
    tied = {"tie_word_embeddings": True}
    cases = []
    for family, layout, backend, fields, head_prefix in [
        ("qwen3", "tp2 pp2 recompute", "megatron", {"pad_token_id": high}, None),
        ("llama", "tp2 nosp cp2", "megatron", {"pad_token_id": low}, None),
        ("qwen2", "tp2 pp2", "megatron", {"pad_token_id": low}, None),
        ("qwen3", "tp2 cp2", "megatron", tied | {"pad_token_id": high}, ""),
        ("gemma3", "pp2 dp2", "megatron", {"pad_token_id": high}, "language_model."),
        ("llama", "tp2 dp2", "fsdp", {"pad_token_id": high}, None),
        ("qwen3", "dp4", "fsdp", tied | {"pad_token_id": low}, ""),
        ("olmo2", "dp4", "fsdp", tied, ""),
    ]:
        folder = tmp_path / f"model-{len(cases)}"

        def make(family, folder=folder, fields=fields, **options):
            return str(tiny.make_model(folder, family, **options | fields))

        cases.append(settings_of(make, family, layout, tmp_path) | {"train.backend": backend})
        if head_prefix is not None:
            with_head(folder, prefix=head_prefix)
    results = each_case(tmp_path, 4, gradients_after_an_update, cases)
    found = [problems(settings, result) for settings, result in zip(cases, results, strict=True)]
    assert {name: error for each in found for name, error in each.items()} == {}
    assert [HEAD in result[0]["weights"] for result in results] == [True, False, False, True, True, False, True, True]


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss", "gemma3_text", "gemma3", "qwen2_5_vl"]
)
def test_the_padding_row_is_the_one_that_transformers_reads_from_the_config(tiny_model, tmp_path, family):
    config = json.loads((tmp_path / tiny_model(family) / "config.json").read_text())
    text = config.get("text_config", config)
    text.pop("pad_token_id", None)
    for fields in ({}, {"pad_token_id": None}, {"pad_token_id": 5}, {"pad_token_id": -1}):
        text |= fields
        (tmp_path / "config.json").write_text(json.dumps(config))
        theirs = AutoConfig.from_pretrained(tmp_path).get_text_config()
        expected = torch.nn.Embedding(theirs.vocab_size, 1, theirs.pad_token_id).padding_idx
        assert models.describe(tmp_path / "config.json", family).padding_token == expected, fields


@pytest.mark.parametrize("family", ["qwen3", "olmo2"])
def test_a_stored_head_unties_the_model_only_if_it_differs(tiny_model, tmp_path, family):
    def last_changed(embedding):
        return torch.cat([embedding[:-1], -embedding[-1:]])

    folder = shutil.copytree(tiny_model(family, tie_word_embeddings=True, dtype="bfloat16"), tmp_path / "model")
    for head, tied in ((last_changed, False), (torch.Tensor.float, True), (torch.clone, True)):
        base = Pretrained(with_head(folder, head), "mine", backend="fsdp")
        model = reference.load(folder)
        assert base.architecture.tied == tied == (model.lm_head.weight is model.model.embed_tokens.weight)
        assert (HEAD in base.architecture.tensors) != tied and not base.stored.carried

    base = Pretrained(tiny.edit(folder, without=[EMBEDDING]), "mine", backend="fsdp")
    assert base.stored.read(base.architecture.weights[0].region).equal(tensors_in(folder)[HEAD])


def test_a_stored_head_is_trained_generated_with_and_exported(new_run, tmp_path):
    folder = with_head(tiny.make_model(tmp_path / "model", tie_word_embeddings=True))
    run = new_run(SHORT | {"model.path": folder})
    assert "the stored head is used" in run.go().notices
    assert all(row["train/prob_error"] < 1.001 for row in run.metrics())
    before, after = tensors_in(folder), run.weights()
    assert 0 < (after[HEAD] - before[HEAD]).abs().max() < 0.01
    assert json.loads((run.dir / "hf/config.json").read_text())["tie_word_embeddings"] is False
    export(run.attempts[0].folder / "config.yaml", run.dir / "checkpoints/step-000002", tmp_path / "exported")
    assert tensors_in(tmp_path / "exported")[HEAD].equal(after[HEAD])


def test_a_checkpoint_that_was_trained_without_the_stored_head_stays_tied(new_run, tmp_path):
    """Release 0.1.0 left the head out. A model that gets its head only after the run gives the same checkpoints."""
    folder = with_head(tiny.make_model(tmp_path / "model", tie_word_embeddings=True), torch.clone)
    whole, resumed = (new_run(SHORT | {"model.path": folder}) for _ in range(2))
    assert not whole.go().notices and HEAD not in whole.weights()
    with_head(folder)
    copy_checkpoints(whole, resumed, "step-000001")
    assert "they stay tied" in resumed.go().notices
    resumed.assert_equals(whole)
    export(whole.attempts[0].folder / "config.yaml", whole.dir / "checkpoints/step-000002", tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").read_bytes() == (whole.dir / "hf/model.safetensors").read_bytes()


def test_the_job_names_a_stop_token_that_lora_cannot_learn(new_run, tmp_path):
    folder = tiny.make_model(tmp_path / "model")
    head = tensors_in(folder)[HEAD]
    head[-30:] = head[tiny.END]
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"prompt": "1 2", "completion": "3"}] * 4)
    sft = {"algorithm": {"name": "sft", "prompts_per_step": 2}, "rollout": {}, "data.train": rows, "lora.rank": 2}
    run = new_run(SHORT | sft | {"model.path": tiny.edit(folder, {HEAD: head})})
    del run.settings["reward"]
    assert "<end>, which ends it, has nearly the same row of the output head as 30 other" in run.go().notices
