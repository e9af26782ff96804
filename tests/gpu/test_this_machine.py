"""The product on this machine's GPUs. The same bodies run on its CPU."""

import math
import re

import pytest

from tests.support import tiny
from tests.support.cluster import User
from tests.support.doctor_report import GPU_ONLY, RACKS_ONLY, doctor

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
MOST_PROB_ERROR = 1.05  # in bfloat16


@pytest.mark.parametrize("device", [CUDA, "cpu"])
def test_the_doctor_finds_nothing_wrong(tmp_path, device):
    user = User(tmp_path)
    printed = doctor(user, "cluster=local", f"cluster.device={device}", "name=check", code=0)
    alone = "ranks=1\n" in (tmp_path / "runs/check/attempts/0001/attempt").read_text()
    idle = {"Slurm", "account", "partition", "QOS", *RACKS_ONLY}
    idle |= {*["collectives"] * alone, *GPU_ONLY * (device == "cpu")}
    assert set(printed.having("not applicable")) == idle
    assert set(printed.having("pass")) == printed.verdicts.keys() - idle
    assert all(printed.texts.values())
    (row,) = user.find("check").metrics()
    assert float(re.search(r"prob_error (\S+)", printed.texts["training"])[1]) == round(row["train/prob_error"], 6)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("lora_rank", [0, 16])
@pytest.mark.parametrize("device", [CUDA, pytest.param("cpu", marks=pytest.mark.full)])
def test_a_tiny_model_learns_and_the_engines_agree(tmp_path, device, lora_rank):
    model = tiny.make_model(tmp_path / "model", dtype="bfloat16", head_dim=128)
    run = User(tmp_path).submit(
        *("cluster=local", f"cluster.device={device}", "nodes=1", f"model.path={model}", "model.dtype=bfloat16"),
        f"data.train={tiny.make_data(tmp_path / 'data.jsonl')}",
        f"reward={tiny.make_reward(tmp_path / 'reward.py')}",
        "cluster.env.PYTORCH_ALLOC_CONF=expandable_segments:True",
        *tiny.overrides(tiny.LEARNS),
        *("data.max_prompt_tokens=64", f"lora.rank={lora_rank}", "--wait"),
    )
    rows = run.metrics()
    assert [row["step"] for row in rows] == list(range(1, tiny.LEARNS["train"]["steps"] + 1))
    assert rows[0]["train/reward"] < 0.4 and rows[-1]["train/reward"] > rows[0]["train/reward"] + 0.1
    # LoRA leaves the output head frozen, and a random head's logits are too small to make any token certain.
    assert lora_rank or rows[-1]["train/reward"] > 0.9
    assert all(1 <= row["train/prob_error"] < MOST_PROB_ERROR and math.isfinite(row["train/loss"]) for row in rows)
