"""The fused kernels compile for Hopper and Blackwell. That says nothing of their results or their speed there."""

import collections
import json
import subprocess
import sys

import pytest

from tests.support.harness import ROOT, environment

MOE, DEEPSEEK = "Qwen/Qwen3-30B-A3B", "deepseek-ai/DeepSeek-V3"
QWEN3_5 = "Qwen/Qwen3.5-9B-Base"
OTHERS = ["Qwen/Qwen3-32B", "google/gemma-3-27b-it", "openai/gpt-oss-20b"]
KERNELS = [
    *(f"fused_swiglu_triton._{name}_kernel" for name in ("bwd", "fwd", "weighted_bwd")),
    *("head._gradient", "head._statistics", "indexing._sum"),
    *(f"{module}._{name}" for module in ("norm", "rope") for name in ("backward", "forward")),
]
pytestmark = [pytest.mark.full, pytest.mark.parametrize("capability", [90, 100])]


def compiled(folder, *arguments):
    command = [sys.executable, "-m", "tests.support.compiled", *map(str, arguments)]
    variables = environment(TRITON_CACHE_DIR=str(folder))
    ended = subprocess.run(
        command, env=variables, cwd=ROOT, timeout=1800, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(ended.stdout.splitlines()[-1])


def test_the_triton_kernels_compile_without_atomics_and_once_for_all_numbers_of_rows(tmp_path, capability):
    result = compiled(tmp_path, "triton", capability, MOE, *OTHERS)
    assert (result["kernels"], result["targets"], result["atomic"]) == (KERNELS, [f"sm_{capability}"], [])
    assert result["counts"] == result["counts"][:1] * 4


def test_qwen3_5s_kernels_do_so_too_and_each_has_one_configuration_of_which_the_library_approves(tmp_path, capability):
    result = compiled(tmp_path, "triton", capability, QWEN3_5)
    assert (result["unfixed"], result["targets"], result["atomic"]) == ([], [f"sm_{capability}"], [])
    modules = collections.Counter(name.partition(".")[0] for name in result["kernels"])
    assert (modules["convolution"], modules["rope"]) == (2, 2)
    assert sum(count for module, count in modules.items() if module.startswith(("chunk_", "cumsum", "l2norm"))) == 11
    assert result["counts"] == result["counts"][:1] * 4


def test_flash_attention_4_compiles_for_heads_of_256(tmp_path, capability):
    assert compiled(tmp_path, "flash4", capability, QWEN3_5) == {"shapes_fit": True, "counts": [[1, 1]] * 3}


def test_flash_attention_4_compiles_once_for_all_batches(tmp_path, capability):
    """The four kinds of attention include one with a window, and one whose values are narrower than its keys."""
    result = compiled(tmp_path, "flash4", capability, MOE, "openai/gpt-oss-20b", DEEPSEEK)
    assert result == {"shapes_fit": True, "counts": [[4, 4]] * 3}
