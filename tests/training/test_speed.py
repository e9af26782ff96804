"""What is counted and captured about speed. Speed itself is for the benchmarks."""

import concurrent.futures
import gzip
import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.training import reference
from tests.training.harness import fork_server
from trainer import files, models
from trainer.models.flops import Flops


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "deepseek_v3"])
def test_flops_are_those_that_torch_counts_in_transformers(tiny_model, tmp_path, family):
    folder = tmp_path / tiny_model(family)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        reference.load(folder)(torch.arange(20)[None])
    # Its eager attention multiplies every query with every key, as 20 last queries would.
    counted = Flops(models.describe(folder / "config.json", family)).forward([(1, 20)] * 20, 20)
    assert counted == pytest.approx(counter.get_total_flops(), rel=1e-3)  # its RoPE is a small product too


def test_a_window_and_a_shared_prompt_cost_less(tiny_model, tmp_path):
    flops = Flops(models.describe(tmp_path / tiny_model("gpt_oss") / "config.json", "gpt_oss"))
    assert flops.forward([(30, 30)], 0) == flops.forward([(12, 12), (18, 30)], 0)
    pair = 2 * 4 * (32 + 32)  # in one of its two layers, of which the first sees 8 keys
    assert [flops.forward([(1, n + 1)], 0) - flops.forward([(1, n)], 0) for n in (7, 8)] == [2 * pair, pair]


def test_each_step_logs_its_speed_and_chosen_steps_are_profiled(new_run, unbroken):
    run = new_run({"log.profile_steps": 2})
    run.go(2)
    run.assert_equals(unbroken(2))
    (profile,) = (run.dir / "profiles").iterdir()
    names = {event.get("name") for event in json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]}
    assert profile.name == "step-000002.json.gz" and {"handover", "generate", "train", "aten::mm"} <= names
    for row in files.read_rows(run.dir / "metrics.jsonl")[1:]:
        seconds = 2 * (row["time/step"] - row.get("time/evaluate", 0))
        tokens = row["train/prompt_tokens"] + row["train/response_tokens"]
        assert row["time/tokens_per_second_per_gpu"] == pytest.approx(tokens / seconds)
        assert 0.1 < row["time/peak_gib"] < 16
        assert row["time/mfu"] * seconds > row["time/train_mfu"] * 2 * row["time/train"] > 0


def collectives(ranks):
    from benchmarks import scaling

    scaling.STEPS = 1
    return scaling.measure(ranks)[2]


def test_a_ranks_collectives_do_not_grow_with_the_cluster():
    with concurrent.futures.ProcessPoolExecutor(1, fork_server()) as process:
        small, large = process.map(collectives, (8, 1024))
    assert 5 < small["calls"] == large["calls"] and large["bytes"] < 1.05 * small["bytes"]
