"""The allocator's options, under either of their names, from the shell or the profile."""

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
from trainer import allocator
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


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in allocator.NAMES:
        monkeypatch.setenv(name, "")  # so that whatever the test leaves is undone
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "given",
    [
        {NEW: f"expandable_segments:True,{OTHERS}"},
        {OLD: f"expandable_segments:True,{OTHERS}"},
        {NEW: "expandable_segments:True", OLD: OTHERS},
        {NEW: f"expandable_segments: True, {OTHERS},", OLD: ""},
        {OLD: f"expandable_segments:False,{OTHERS},expandable_segments:True"},
    ],
)
def test_both_variables_get_every_option_once(monkeypatch, given):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    allocator.check(os.environ)
    allocator.unify()
    assert os.environ[NEW] == os.environ[OLD] == f"expandable_segments:True,{OTHERS}"


@pytest.mark.full
def test_vllm_turns_expandable_segments_off_in_its_pool_and_keeps_the_rest():
    env = os.environ | {NEW: "expandable_segments:True", OLD: OTHERS, "VLLM_TARGET_DEVICE": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", IN_THE_POOL], env=env)
    assert json.loads(output.splitlines()[-1]) == [f"expandable_segments:{on},{OTHERS}" for on in (False, True)]


@pytest.mark.parametrize("name", allocator.NAMES)
def test_expandable_segments_are_accepted_and_an_allocator_without_pools_is_not(user, monkeypatch, name):
    job = ("recipe=r.yaml", "cluster=h100")
    assert f"export {name}=expandable_segments:True" in user.script(
        *job, f"cluster.env.{name}=expandable_segments:True"
    )
    refusal = f"{name}=backend:cudaMallocAsync: this allocator has no memory pools"
    assert refusal in user.refused(*job, f"cluster.env.{name}={OTHERS},backend:cudaMallocAsync")
    monkeypatch.setenv(name, "backend:cudaMallocAsync")
    assert refusal in user.refused(*job)
    assert user.script(*job, f"cluster.env.{name}=backend:native") and user.script(*job, "cluster.device=cpu")


def test_vllms_own_all_reduce_is_refused_beside_expandable_segments(user):
    job = ("recipe=r.yaml", "cluster=h100", "rollout.tp=2", "rollout.vllm.disable_custom_all_reduce=false")
    assert user.script(*job)
    error = user.refused(*job, f"cluster.env.{NEW}=expandable_segments:True")
    assert "disable_custom_all_reduce=false: vLLM's own all-reduce cannot run" in error


def test_a_shell_and_a_profile_that_contradict_each_other_are_refused(user, monkeypatch):
    monkeypatch.setenv(NEW, "expandable_segments:True")
    error = user.refused("recipe=r.yaml", "cluster=h100", f"cluster.env.{OLD}=expandable_segments:False")
    assert f"{OLD}=expandable_segments:False: contradicts {NEW}=expandable_segments:True" in error


def test_a_rank_gives_torch_the_options_of_both_variables():
    code = (
        "import sys, trainer.__main__ as rank; sys.argv[1:] = ['config']\n"
        "def run(_):\n"
        "    import torch; print(torch._C._accelerator_getAllocatorSettings()); return 0\n"
        "rank.run = run; rank.main()"
    )
    env = os.environ | {NEW: "expandable_segments:True", OLD: OTHERS}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).split() == [
        f"expandable_segments:True,{OTHERS}"
    ]
