"""The largest published models, and layouts that are used to train them."""

from dataclasses import dataclass
from typing import Any

from launcher.checks import shapes

QWEN3_235B, DEEPSEEK_V3 = shapes.shipped()["Qwen/Qwen3-235B-A22B"], shapes.shipped()["deepseek-ai/DeepSeek-V3"]


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    gpus: int
    train: dict[str, Any]
    rollout: dict[str, int]
    lora_rank: int = 0


CASES = {
    "qwen3-235b": Case(QWEN3_235B, 64, {"tp": 2, "pp": 4, "cp": 2, "ep": 16}, {"tp": 8}),
    "qwen3-235b-lora": Case(
        QWEN3_235B, 32, {"tp": 4, "pp": 4, "ep": 8, "first_stage_layers": 26, "last_stage_layers": 16}, {"tp": 16}, 32
    ),
    "deepseek-v3": Case(DEEPSEEK_V3, 128, {"pp": 8, "ep": 16}, {"tp": 32}),
    "deepseek-v3-long": Case(DEEPSEEK_V3, 128, {"tp": 4, "pp": 8, "cp": 4, "ep": 16}, {"tp": 32}),
    "deepseek-v3-ep": Case(DEEPSEEK_V3, 256, {"pp": 8, "ep": 32}, {"tp": 32, "ep": 32}),
}
