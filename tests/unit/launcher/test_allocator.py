"""The allocator's options, under either of their names, from the shell or the profile."""

import os

import pytest

from trainer.core import allocator

NEW, OLD = allocator.NAMES
OTHERS = "max_split_size_mb:512,roundup_power2_divisions:[256:1,>:4]"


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
