"""The options that are passed through to vLLM and Megatron-Core reach them."""

import pytest

from tests.support.harness import ROOT
from trainer.config import passthrough


def installed_options(job):
    import runpy

    return runpy.run_path(str(ROOT / "scripts/engine_keys.py"))["engine_keys"]()


def test_the_list_of_engine_options_matches_the_installed_engines(new_run):
    assert new_run().go(body=installed_options).results() == [passthrough.options()]


def engines_settings(job):
    vllm, policy = job.placement.engine.llm.llm_engine.vllm_config, job.policy
    return vllm.scheduler_config.max_num_seqs, policy._model.config.bias_dropout_fusion, policy._ddp.bucket_size


def test_options_reach_the_engines(new_run):
    megatron = {"bias_dropout_fusion": True, "overlap_grad_reduce": True, "bucket_size": 12345}
    run = new_run({"rollout.vllm.max_num_seqs": 3, "train.megatron": megatron})
    assert run.go(body=engines_settings).results() == [(3, True, 12345)]


@pytest.mark.parametrize(
    ("key", "options"), [("rollout.vllm", {"max_num_seqs": -1}), ("train.megatron", {"recompute_method": "some"})]
)
def test_a_value_that_an_engine_refuses_is_the_users_mistake(new_run, key, options):
    failure = new_run({key: options, "train.recompute": True}).go(ends=2).note("failure")
    assert failure["error"].startswith(f"{key}={options}: ")
