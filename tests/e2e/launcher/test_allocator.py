"""The allocator's options as torch and vLLM receive them, in processes of their own."""

import json
import os
import subprocess
import sys

import pytest

from trainer.core import allocator

NEW, OLD = allocator.NAMES

OTHERS = "max_split_size_mb:512,roundup_power2_divisions:[256:1,>:4]"

# vLLM's own pool, with only the part that needs a driver left out.
IN_THE_POOL = """
import contextlib, json, sys, types
from unittest import mock
from trainer.core import allocator
allocator.unify()
import torch
for name in ("cumem_allocator", "distributed.device_communicators.cuda_wrapper"):
    sys.modules[f"vllm.{name}"] = mock.MagicMock()
from vllm.device_allocator import alloc_conf, cumem
live = alloc_conf.live_alloc_conf = torch._C._accelerator_getAllocatorSettings
pool = types.SimpleNamespace(current_tag="", allocator_and_pools={}, _trim=id)
pool._use_memory_pool_with_allocator = lambda: contextlib.nullcontext([None])
with cumem.CuMemAllocator.use_memory_pool(pool, "weights"):
    inside = live()
print(json.dumps([inside, live()]))
"""


@pytest.mark.full
def test_vllm_turns_expandable_segments_off_in_its_pool_and_keeps_the_rest():
    env = os.environ | {NEW: "expandable_segments:True", OLD: OTHERS, "VLLM_TARGET_DEVICE": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", IN_THE_POOL], env=env)
    assert json.loads(output.splitlines()[-1]) == [f"expandable_segments:{on},{OTHERS}" for on in (False, True)]


def test_a_rank_gives_torch_the_options_of_both_variables():
    # The rank fails on its missing config, and torch's settings are read as it exits.
    code = (
        "import os, runpy, sys\n"
        "def report(code, leave=os._exit):\n"
        "    import torch; print(torch._C._accelerator_getAllocatorSettings(), flush=True); leave(0)\n"
        "os._exit, sys.argv[1:] = report, ['missing.yaml']\n"
        "runpy.run_module('trainer', run_name='__main__')"
    )
    env = os.environ | {NEW: "expandable_segments:True", OLD: OTHERS}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True).splitlines()[-1]
        == f"expandable_segments:True,{OTHERS}"
    )
