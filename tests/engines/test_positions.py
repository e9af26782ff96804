"""vLLM agrees with the trainer at every position that a run allows, whatever config.json says about lengths."""

import json

import pytest

from tests.support import tiny

YARN = tiny.YARN | {"factor": 2.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}  # for 32 positions
# With the fields that Qwen's model card gives.
QWEN3_5_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12, "rope_theta": 1e4}
QWEN3_5_YARN |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "fields", "backend"),
    [
        ("qwen3", {"rope_parameters": YARN}, "megatron"),
        ("llama", {"rope_parameters": YARN, "sliding_window": 8, "logit_scale": 3.0, "seq_length": 16}, "megatron"),
        pytest.param(
            "deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}, "megatron", marks=FULL
        ),
        pytest.param("gpt_oss", {"rope_parameters": YARN}, "megatron", marks=FULL),
        pytest.param("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 0.5}}, "megatron", marks=FULL),
        pytest.param("qwen3_5_text", {"rope_parameters": QWEN3_5_YARN}, "megatron", marks=FULL),
        pytest.param("mixtral", {"rope_parameters": YARN}, "fsdp", marks=FULL),
    ],
    ids=["yarn", "stray fields", "deepseek", "gpt-oss", "linear below 1", "qwen3.5", "no family"],
)
def test_long_sequences_train_and_the_export_has_their_length(new_run, tmp_path, family, fields, backend):
    folder = tiny.edit(tiny.make_model(tmp_path / "model", family), max_position_embeddings=48, **fields)
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"prompt": f"{n} " * 25, "answer": "1"} for n in range(4)])
    settings = {"model.path": folder, "model.max_positions": 64, "data.train": rows, "train.backend": backend}
    run = new_run(settings | {"data.eval": None, "eval": {}, "train.steps": 1})
    run.go()
    (row,) = run.metrics()
    assert row["train/prob_error"] < 1.001 and row["train/prompt_tokens"] > 16 * 48
    assert json.loads((run.dir / "hf/config.json").read_text())["max_position_embeddings"] == 64
