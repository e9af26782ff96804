"""Rotary frequencies, from a Hugging Face config's `rope_parameters`."""

import math
from typing import Any

import torch


def frequencies(rope: dict[str, Any], size: int) -> torch.Tensor:
    """[size / 2] radians a position, in float32."""
    base = rope["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    if rope["rope_type"] == "llama3":
        # Slow waves are stretched by `factor`, fast ones kept, and those between are blended.
        turns = rope["original_max_position_embeddings"] * base / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        base = base * (kept + (1 - kept) / rope["factor"])
    return base.float()
