"""Generation with recurrent layers: no request continues a state that is not its own, or that older weights left."""

import functools
import itertools
import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.engines.test_engine import TEMPERATURE, errors, never_ending, schedule_asynchronously, without_a_trainer
from tests.engines.test_partial import PARTIAL, check_metrics
from tests.support import games, tiny, tiny_vision
from tests.support.harness import tensors_in, wrap
from tests.support.hooks import at, signal_every_process, stop_in_turn
from trainer import models, settings
from trainer.batch.samples import Sample
from trainer.core.attempt import EXIT_STOPPED
from trainer.core.errors import UserError
from trainer.models.parallel import RolloutLayout
from trainer.rollout.engine import Generation, Request, Sampling

# Attention comes first, so its keys and values do not depend on the recurrent layers.
LAYERS = {"num_hidden_layers": 4, "layer_types": ["full_attention", *["linear_attention"] * 3]}
BLOCK = 64  # tokens, in the cache of the tiny models
PROMPT = [4 + n * n % 41 for n in range(2 * BLOCK + 22)]
NEW_TOKENS = 48  # the response crosses into the fourth block
full = functools.partial(pytest.param, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two models that differ only in their recurrent layers."""
    folder = tmp_path_factory.mktemp("twins")
    first = never_ending(tiny.make_model(folder / "first", "qwen3_5_text", **LAYERS), folder)
    other = load_file(tiny.make_model(folder / "other", "qwen3_5_text", 1, **LAYERS) / "model.safetensors")
    recurrent = {name: tensor for name, tensor in other.items() if "linear_attn" in name}
    return first, tiny.edit(shutil.copytree(first, folder / "second"), recurrent)


def spoil_the_states(model):
    """As memory may be after a sleep. Block 0 pads the tables of blocks, and belongs to no request."""
    for layer in model.modules():
        for states in layer.kv_cache if hasattr(layer, "A_log") else ():
            states[1:] = torch.nan


def rounds_that_keep_the_cache(rig, first, second):
    """Return, by the round's name, its samples and the number of tokens that vLLM computed for them."""
    from vllm.v1.core.sched.scheduler import Scheduler

    engine, rounds, computed, preempted = rig.engine, {}, [], []
    wrap(Scheduler, "_preempt_request")(lambda preempt, *args, **kwargs: preempted.append(preempt(*args, **kwargs)))
    table = engine.llm.apply_model(lambda model: model.model.embed_tokens)[0]
    table.register_forward_hook(lambda module, inputs, output: computed.append(len(output)))

    def answer(name, prompts, tokens=4, keep_going=lambda: True):
        computed.clear()
        requests = [Request(id, prompt, id, Sampling(TEMPERATURE, tokens)) for id, prompt in enumerate(prompts)]
        ended = Generation(engine, requests, keep_going, keep_cache=True)
        samples = [Sample(each.id, prompts[each.id], each.tokens, each.logprobs, each.truncated) for each in ended]
        rounds[name] = samples, sum(computed)
        return samples

    mixed = [PROMPT, [tiny.BOS], PROMPT[:2], PROMPT[: BLOCK + 1], PROMPT[:BLOCK], PROMPT[::-1]]
    rig.wake_with(first)
    answer("group", [PROMPT] * 4, 1)
    (turn,) = answer("first turn", [PROMPT], NEW_TOKENS)
    answer("second turn", [PROMPT + turn.response + [5, 6, 7]], 1)
    briefly = itertools.chain([True] * 3, itertools.repeat(False)).__next__
    answer("aborted", [[*prompt[1:], 9] for prompt in mixed], 99, briefly)
    answer("after the abort", mixed, NEW_TOKENS)
    engine.load_weights(rig.shares(second))
    answer("synced", mixed)
    # The same sync without the reset of the cache shows what the reset prevents.
    answer("to be cached", [PROMPT])
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": rig.shares(first)})
    answer("stale", [PROMPT])
    engine.sleep()
    rig.wake_with(second)
    engine.llm.apply_model(spoil_the_states)
    answer("woken", mixed)
    return rounds, len(preempted)


@pytest.mark.parametrize(
    ("start", "tp", "options"),
    [
        (without_a_trainer, 1, {}),
        (schedule_asynchronously, 1, {"max_num_batched_tokens": 40, "max_num_seqs": 8, "num_gpu_blocks_override": 24}),
        full(schedule_asynchronously, 2, {}),
        full(without_a_trainer, 1, {"enable_chunked_prefill": False}),
        full(without_a_trainer, 1, {"enable_prefix_caching": False, "max_num_batched_tokens": 40, "max_num_seqs": 8}),
    ],
    ids=["plain", "small chunks and cache", "tp2", "whole prompts", "no prefix cache"],
)
def test_cached_states_are_reused_until_a_weight_sync_and_never_after(new_run, twins, start, tp, options):
    first, second = twins
    room = {"data.max_prompt_tokens": 210, "rollout.max_new_tokens": 99}
    run = new_run(room | {"model.path": first, "rollout.tp": tp, "rollout.vllm": options})
    rounds, preempted = run.go(tp, program=functools.partial(start, rounds_that_keep_the_cache, twins)).results()[0]
    for folder, names in {
        first: ("group", "first turn", "second turn", "after the abort"),
        second: ("synced", "woken"),
    }.items():
        assert errors(folder, [sample for name in names for sample in rounds[name][0]]).max() < 1e-4
    assert rounds["aborted"][0] == [] and len(rounds["woken"][0]) == 6
    assert bool(preempted) == ("num_gpu_blocks_override" in options)
    if options.get("enable_prefix_caching", True):
        assert errors(first, rounds["stale"][0]).max() > 0.01
        # With small chunks, a second request begins before the first has reached the state that they could share.
        whole = 2 if "max_num_batched_tokens" in options else 1
        assert rounds["group"][1] == 4 * len(PROMPT) - (4 - whole) * 2 * BLOCK
        assert rounds["second turn"][1] == len(PROMPT) + NEW_TOKENS + 3 - 3 * BLOCK


def test_an_option_that_vllm_cannot_combine_with_cached_states_is_refused(new_run, twins):
    config, _ = settings.load(new_run({"rollout.vllm": {"disable_chunked_mm_input": True}}).write() / "config.yaml")
    with pytest.raises(UserError, match="disable_chunked_mm_input=true: vLLM must be free to cut a prompt"):
        RolloutLayout.of(config, models.describe(twins[0] / "config.json", "mine"), 1)


@pytest.fixture
def long_prompts(tmp_path):
    """They fill a block, so that a group shares a cached state, and responses cross into the next."""
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"prompt": f"{n} " * 56, "answer": "1"} for n in range(8)])
    return {"data.train": rows, "data.eval": rows, "train.steps": 2, "eval.every_steps": 2, "train.warmup_steps": 0}


REPLAYS = {"train.routing_replay": "vllm", "rollout.top_k": 30, "rollout.top_p": 0.9}


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("qwen3_5_moe", 1, REPLAYS),
        full("qwen3_5", 2, {"rollout.tp": 2, "train.pp": 2}),
        full("qwen3_5_text", 2, {"rollout.gpus": 1}),
        full("qwen3_5_moe_text", 2, REPLAYS | {"rollout.tp": 2, "rollout.ep": 2, "train.tp": 2, "train.ep": 2}),
        full("qwen3_5_text", 2, {"train.tp": 2, "lora.rank": 4}),
        full("qwen3_5", 2, {"train.backend": "fsdp", "rollout.tp": 2}),
        full("qwen3_5_moe", 1, {"train.backend": "fsdp"}),
    ],
)
def test_a_job_agrees_with_vllm_resumes_exactly_and_exports(new_run, tiny_model, long_prompts, family, ranks, changes):
    folder = tiny_model(family)
    changes = long_prompts | changes | {"model.path": folder, "rollout.max_new_tokens": 20}
    whole, stopped = new_run(changes), new_run(changes)
    whole.go(ranks)
    found = [row["train/prob_error"] for row in whole.metrics() if "train/prob_error" in row]
    print("prob_error", found)
    assert found and all(1 <= each < 1.001 for each in found)
    stopped.go(ranks, hook=at("train", 1, signal_every_process), ends=EXIT_STOPPED)
    stopped.go(ranks)
    stopped.assert_equals(whole)
    kind = AutoModelForImageTextToText if family in tiny_vision.WRAPPERS else AutoModelForCausalLM
    _, loading = kind.from_pretrained(whole.dir / "hf", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    before, after = tensors_in(folder), tensors_in(whole.dir / "hf")
    assert before.keys() == after.keys()
    assert not any(after[name].equal(before[name]) for name in before if "in_proj" in name)


@pytest.mark.full
def test_lora_trains_a_small_qwen3_5_as_it_is_published(new_run, long_prompts, tmp_path):
    """Its head is tied, two of its tensors are in float32, and it has an oddly named file and no generation config."""
    folder = tiny.make_model(tmp_path / "model", "qwen3_5", tie_word_embeddings=True)
    before = tensors_in(tiny.narrow(folder, "A_log", "linear_attn.norm.weight"))
    file = (folder / "model.safetensors").rename(folder / "model.safetensors-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(before, file.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "generation_config.json").unlink()
    run = new_run(long_prompts | {"model.path": folder, "model.dtype": "bfloat16", "lora.rank": 4})
    run.go()
    assert [1 <= row["train/prob_error"] < 1.05 for row in run.metrics()[1:]] == [True] * 2
    after = tensors_in(run.dir / "hf")
    kept = [name for name in before if name.startswith(("mtp.", "model.visual.")) or name.endswith("A_log")]
    assert after.keys() == before.keys() and all(after[name].equal(before[name]) for name in kept)
    adapted = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(folder), run.dir / "adapter")
    assert [each.any() for name, each in adapted.named_parameters() if "in_proj_qkv.lora_B" in name] == [True]


@pytest.mark.full
def test_partial_rollouts_continue_under_the_new_weights_and_resume_exactly(new_run, tiny_model, long_prompts):
    changes = long_prompts | PARTIAL | REPLAYS | {"model.path": tiny_model("qwen3_5_moe_text")}
    whole, stopped = new_run(changes), new_run(changes)
    whole.go()
    check_metrics(whole)
    stopped.go(hook=at("generate", 2, signal_every_process), ends=EXIT_STOPPED)
    stopped.go()
    stopped.assert_equals(whole)


@pytest.mark.full
def test_episodes_continue_their_states_across_turns_and_a_stop(new_run, tiny_model, long_prompts, tmp_path):
    game = {"environment": games.write(tmp_path, games.COUNT, "Count"), "reward": "none", "rollout.lock_step": True}
    changes = games.SHORT | long_prompts | game | REPLAYS | {"model.path": tiny_model("qwen3_5_moe_text")}
    whole, stopped, cached = new_run(changes), new_run(changes), new_run(changes | {"rollout.lock_step": False})
    for run in (whole, cached):
        run.go()
        assert [row["train/prob_error"] < 1.001 and row["train/turns"] > 1 for row in run.metrics()[1:]] == [True] * 2
    stopped.go(hook=stop_in_turn(2), ends=EXIT_STOPPED)
    assert "unfinished episodes" in stopped.go().log
    stopped.assert_equals(whole)
