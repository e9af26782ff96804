"""vLLM alone, under every rollout layout: it reads only its share of each weight, and agrees with transformers."""

import functools
import itertools
import json
import random
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import reference, tiny
from tests.support.bare import respond
from tests.support.harness import rank, record, wrap
from trainer import models, settings
from trainer.core.errors import UserError
from trainer.models.parallel import RolloutLayout

TEMPERATURE = 0.7
ROOM = {"data.max_prompt_tokens": 100, "rollout.max_new_tokens": 12}
FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "gemma3_text", "gemma3", "gpt_oss"]
ROUTED = ("qwen3_moe", "deepseek_v3", "gpt_oss")
RECURRENT = ["qwen3_5_text", "qwen3_5_moe"]
# Ranks, rollout.tp and rollout.ep. Most tiny models have 2 key-value heads.
LAYOUTS = {
    "tp1": (1, 1, 1),
    "tp2": (2, 2, 1),
    "tp4": (4, 4, 1),
    "2xtp2": (4, 2, 1),
    "ep2": (2, 2, 2),
    "ep4": (4, 4, 4),
    "2xep2": (4, 2, 2),
}
EVERYDAY = {
    ("qwen2", "tp4", "float32"),
    ("qwen3_moe", "2xep2", "float32"),
    ("deepseek_v3", "tp2", "float32"),
    ("gemma3", "tp1", "float32"),
    ("gpt_oss", "tp2", "float32"),
    ("deepseek_v3", "tp1", "bfloat16"),
    ("qwen3_5_moe", "ep2", "float32"),
    ("qwen3_5_text", "tp1", "bfloat16"),
}


class Rig:
    """A rank with an engine and no trainer."""

    def __init__(self, monitor):
        from trainer import devices
        from trainer.rollout.vllm.engine import VllmEngine
        from trainer.runtime import distributed
        from trainer.weights.pretrained import Pretrained

        config, _ = settings.load(Path(sys.argv[1]))
        self.config = config
        self.device = devices.select("cpu", config.model.dtype)
        distributed.connect(monitor.attempt, self.device.backend)
        self.world = distributed.ControlGroup()
        self.base = Pretrained(Path(config.model.path), "tiny")
        self.layout = RolloutLayout.of(config, self.base.architecture, self.world.size)
        self.engine = VllmEngine(config, self.base, self.device, self.layout)

    def shares(self, folder):
        """In no order, NaN outside this rank's share, and all in one buffer that is spoilt after each."""
        from trainer.weights.reader import SafetensorsReader

        weights = list(self.base.architecture.weights)
        stored = SafetensorsReader(folder, "other", self.base.architecture)
        buffer = torch.empty(max(weight.region.size for weight in weights))
        random.Random(folder.name).shuffle(weights)
        for weight in weights:
            if regions := self.layout.shares(weight, rank()):
                dtype = torch.float32 if weight.float32 else self.device.dtype
                tensor = buffer.view(dtype)[: weight.region.size].view(weight.shape).fill_(torch.nan)
                for region in regions:
                    tensor[region.index()] = stored.read(region)
                yield weight.name, tensor
                tensor.fill_(torch.nan)

    def wake_with(self, folder):
        self.engine.wake("weights")
        self.engine.load_weights(self.shares(folder))
        self.engine.wake("kv_cache")

    def parameters(self):
        return self.engine.llm.apply_model(lambda model: dict(model.named_parameters()))[0]

    def answer(self, ids, keep_going=lambda: True):
        prompts = {id: prompt(id) for id in ids}
        return respond(self.engine, prompts, TEMPERATURE, self.config.rollout.max_new_tokens, keep_going)


def prompt(id):
    """Longer than the windows and than two blocks of the cache, which the prompts share; one is very short."""
    return [4 + n * n % 41 for n in range(70)] + [4 + id] * (id + 1) if id != 1 else [tiny.BOS]


def without_a_trainer(body, arguments, monitor):
    rig = Rig(monitor)
    record("result", body(rig, *arguments))
    rig.world.barrier()


@pytest.fixture
def on_ranks(new_run):
    def go(layout, folder, body, *arguments, changes=None, **options):
        ranks, tp, ep = LAYOUTS.get(layout, layout)
        run = new_run(ROOM | {"model.path": folder, "rollout.tp": tp, "rollout.ep": ep} | (changes or {}))
        return run.go(ranks, program=functools.partial(without_a_trainer, body, arguments), **options)

    return go


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(family, seed=0, **config):
        return tiny.make_model(tmp_path_factory.mktemp(f"seed{seed}-"), family, seed, **config)

    return make


def never_ending(folder, tmp_path):
    """A copy whose answers all run to the limit."""
    folder = shutil.copytree(folder, tmp_path / "model")
    (folder / "generation_config.json").unlink()
    for name, key in (("config.json", "eos_token_id"), ("tokenizer_config.json", "eos_token")):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {key: None}))
    return folder


def errors(folder, samples):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    expected = AutoModelForCausalLM.from_pretrained(folder, **options)
    with torch.no_grad():
        return torch.cat(
            [torch.tensor(each.rollout_logprobs) - reference.logprobs(expected, each, TEMPERATURE) for each in samples]
        ).abs()


def ids_of(rank, ranks, turn):
    """Unequal numbers; and in the second turn none for the first half of the ranks, which may be a whole replica."""
    return [id for id in range(7) if id % ranks == rank] if turn == 0 or rank >= ranks // 2 else []


def two_turns(rig, folders):
    turns = []
    for turn, folder in enumerate(folders):
        assert all(parameter.isnan().all() for parameter in rig.parameters().values())
        rig.wake_with(folder)
        turns.append(rig.answer(ids_of(rank(), rig.world.size, turn)))
        held = sum(int(tensor.count_nonzero()) for name, tensor in rig.parameters().items() if ".W_U" not in name)
        # A share is no larger than it must be, but for a bias that the first rank alone adds to the experts' sum.
        unread = ("down_proj_bias",) if rig.layout.ep == 1 and rank() % rig.layout.tp else ()
        given = (tensor for name, tensor in rig.shares(folder) if not name.endswith(unread))
        assert held == sum(int(tensor.nan_to_num().count_nonzero()) for tensor in given)
        rig.engine.sleep()
    return turns


def cases():
    for family, layout, dtype in itertools.product(FAMILIES + RECURRENT, LAYOUTS, ("float32", "bfloat16")):
        if (family in (*ROUTED, "qwen3_5_moe") or "ep" not in layout) and (
            dtype == "float32" or layout in ("tp1", "tp2", "ep2")
        ):
            yield pytest.param(
                family, layout, dtype, marks=() if (family, layout, dtype) in EVERYDAY else pytest.mark.full
            )
    # These share their layers in vLLM with the families above, so a few layouts will do.
    for family, layout in itertools.product(("glm4_moe", "glm4_moe_lite", "kimi_k2"), ("tp2", "ep2")):
        yield pytest.param(family, layout, "float32", marks=pytest.mark.full)


@pytest.mark.parametrize(("family", "layout", "dtype"), list(cases()))
def test_each_new_set_of_weights_gives_transformers_log_probs(on_ranks, model, family, layout, dtype):
    config = {"num_key_value_heads": 4} if family == "gpt_oss" and LAYOUTS[layout][1] == 4 else {}
    config |= {"linear_num_key_heads": 4} if family in RECURRENT and LAYOUTS[layout][1] == 4 else {}
    on_disk, *folders = (model(family, seed, dtype=dtype, **config) for seed in range(3))
    attempt = on_ranks(layout, on_disk, two_turns, folders, changes={"model.dtype": dtype})
    assert "WARNING" not in attempt.log
    results = attempt.results()
    for turn, folder in enumerate(folders):
        for number, turns in enumerate(results):
            assert sorted(sample.id for sample in turns[turn]) == ids_of(number, len(results), turn)
        found = errors(folder, [sample for turns in results for sample in turns[turn]])
        # In bfloat16 a near tie can send the odd token to another expert.
        assert found.max() < 1e-4 if dtype == "float32" else found.mean() < 0.02


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt_oss", "mxfp4"),
        pytest.param("deepseek_v3", "fp8", marks=pytest.mark.full),
        pytest.param("gemma3", "fp8", marks=pytest.mark.full),
    ],
)
def test_a_quantised_checkpoint_gets_an_unquantised_engine(on_ranks, model, tmp_path, family, kind):
    folder = shutil.copytree(model(family), tmp_path / "model")
    if family == "deepseek_v3":
        tiny.add_predictor(folder)
    tiny.quantize(folder, kind)
    ((samples,),) = on_ranks("tp1", folder, two_turns, [model(family)]).results()
    assert errors(model(family), samples).max() < 1e-4


@pytest.mark.full
def test_gpt_oss_runs_on_ranks_that_do_not_divide_its_width(on_ranks, model):
    results = on_ranks((3, 1, 1), model("gpt_oss"), two_turns, [model("gpt_oss", 1)]).results()
    assert errors(model("gpt_oss", 1), [sample for (samples,) in results for sample in samples]).max() < 1e-4


def stop_on_one_rank(rig):
    from vllm.v1.engine.llm_engine import LLMEngine

    from trainer.rollout.vllm.replica import MAX_STEPS_UNAGREED

    calls = []
    wrap(LLMEngine, "step")(lambda step, engine: calls.append("step") or step(engine))

    @wrap(torch.distributed, "all_reduce")
    def _(all_reduce, tensor, *arguments, **options):
        calls.extend(["agree"] * (tensor.ndim == 0))
        return all_reduce(tensor, *arguments, **options)

    wrap(time, "monotonic")(lambda monotonic: monotonic() / 1e4)  # steps seem quick, however busy the machine is
    rig.wake_with(rig.base.folder)
    rounds = []
    for stop_at in (0, 5, None):
        calls.clear()
        polls = itertools.count()
        samples = rig.answer([rank()], lambda: next(polls) != stop_at or rank() != 1)  # noqa: B023
        rounds.append((len(samples), calls.count("step"), calls.count("agree")))
    return rounds, MAX_STEPS_UNAGREED


def test_a_replica_stops_together_when_one_rank_is_asked_to_and_the_other_goes_on(on_ranks, model, tmp_path):
    folder = never_ending(model("llama"), tmp_path)
    results = on_ranks("2xtp2", folder, stop_on_one_rank, changes={"rollout.max_new_tokens": 40}).results()
    whole = (1, 40, 3)
    assert results[0] == results[1] == ([(0, 0, 1), (0, 33, 3), whole], 32)
    assert results[2] == results[3] == ([whole] * 3, 32)


def fill_the_cache(rig):
    from vllm.v1.core.sched.scheduler import Scheduler

    preempted = []
    wrap(Scheduler, "_preempt_request")(lambda preempt, *args, **kwargs: preempted.append(preempt(*args, **kwargs)))
    rig.wake_with(rig.base.folder)
    prompts = {id: [4 + id] * 100 for id in range(16)}
    order = []
    scheduler = rig.engine.llm.llm_engine.engine_core.engine_core.scheduler
    pool = scheduler.kv_cache_manager.block_pool

    def watch():
        order.append((len(scheduler.running), pool.get_usage()))
        return True

    samples = respond(rig.engine, prompts, 1.0, rig.config.rollout.max_new_tokens, watch)
    return {len(sample.response) for sample in samples}, len(preempted), *map(max, zip(*order, strict=True))


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "layout", "config"),
    [
        ("qwen3", "tp2", {}),
        ("qwen3", "tp4", {}),
        ("deepseek_v3", "tp2", {}),
        ("gemma3_text", "tp1", {"num_hidden_layers": 7, "sliding_window_pattern": 3, "sliding_window": 200}),
    ],
)
def test_the_cache_holds_a_step_of_the_longest_sequences_and_not_far_more(
    on_ranks, model, tmp_path, family, layout, config
):
    folder = never_ending(model(family, **config), tmp_path)
    attempt = on_ranks(layout, folder, fill_the_cache, changes={"rollout.max_new_tokens": 60})
    lengths, preempted, at_once, usage = attempt.results()[0]
    assert (lengths, preempted, at_once) == ({60}, 0, 16)
    assert usage > 0.55


def leave_out(rig, name):
    rig.engine.wake("weights")
    rig.engine.load_weights(item for item in rig.shares(rig.base.folder) if item[0] != name)
    rig.engine.wake("kv_cache")


@pytest.mark.full
def test_a_single_expert_left_out_is_noticed(on_ranks, model):
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    failure = on_ranks("tp1", model("deepseek_v3"), leave_out, name, ends=1).note("failure")
    assert failure["cause"] == "mismatch"
    assert "layers.1.mlp.experts.routed_experts.w13_weight" in failure["error"]


@pytest.mark.parametrize(
    ("family", "change", "tp", "says"),
    [
        ("qwen3_moe", {"num_experts": 2}, 4, "rollout.tp=4: vLLM takes no more than the 2 experts"),
        ("qwen3_5_text", {}, 4, "rollout.tp=4: does not divide the 2 key heads of the recurrent layers"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, 1, "has output_gate_type=sigmoid"),
        ("qwen3_5_text", {"linear_allow_neg_eigval": True}, 1, "has linear_allow_neg_eigval=True"),
        ("gpt_oss", {}, 4, "rollout.tp=4: does not divide the 2 key-value heads"),
        ("gpt_oss", {"rms_norm_eps": 1e-6}, 1, "has rms_norm_eps=1e-06"),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}, 1, "has layer_types="),
        ("gpt_oss", {"rope_parameters": tiny.YARN | {"beta_fast": None}}, 1, "has no `beta_fast`"),
    ],
)
def test_what_vllm_would_build_differently_or_not_at_all_is_refused(new_run, model, tmp_path, family, change, tp, says):
    config, _ = settings.load(new_run({"rollout.tp": tp}).write() / "config.yaml")
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads((model(family) / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=says):
        RolloutLayout.of(config, models.describe(file, "mine"), tp)


def tokens_computed(rig, folder):

    rig.wake_with(folder)
    counts = []
    table = rig.engine.llm.apply_model(lambda model: model.model.embed_tokens)[0]
    table.register_forward_hook(lambda module, inputs, output: counts.append(len(output)))
    respond(rig.engine, dict.fromkeys(range(8), prompt(0)), 1.0, 1)
    return sum(counts)


def test_a_groups_prompt_is_computed_once_but_for_its_last_block(on_ranks, model):
    folder = model("qwen3")
    assert len(prompt(0)) == 71 and on_ranks("tp1", folder, tokens_computed, folder).results() == [64 + 8 * 7]


def rounds_with_a_stop_between(rig, folders):
    polls = itertools.count()
    rounds = []
    for folder in folders:
        rig.wake_with(folder)
        rounds.append(rig.answer(range(rank(), 6, 2)))
        rig.answer(range(rank(), 6, 2), lambda: next(polls) % 3 != 2)
        rig.engine.sleep()
    scheduling = rig.engine.llm.llm_engine.vllm_config.scheduler_config.async_scheduling
    return scheduling, [{sample.id: sample.response for sample in samples} for samples in rounds]


def schedule_asynchronously(body, arguments, monitor):
    """As on a GPU. vLLM's CPU platform switches it off."""
    from vllm.platforms.cpu import CpuPlatform

    @wrap(CpuPlatform, "check_and_update_config")
    def _(check, *arguments):
        check(arguments[-1])
        arguments[-1].scheduler_config.async_scheduling = True

    without_a_trainer(body, arguments, monitor)


def test_a_gpus_asynchronous_scheduler_gives_the_same_tokens_across_stops_and_weight_syncs(new_run, model):
    folders, found = [model("qwen3", seed) for seed in (1, 2)], {}
    for start in (without_a_trainer, schedule_asynchronously):
        run = new_run(ROOM | {"model.path": model("qwen3"), "rollout.tp": 2})
        results = run.go(2, program=functools.partial(start, rounds_with_a_stop_between, [folders])).results()
        found[results[0][0]] = [rounds for _, rounds in results]
    assert found[True] == found[False] and found[True][0][0] != found[True][0][1]


def logits_of_one_step(rig):
    rounded = []
    head = rig.engine.llm.apply_model(lambda model: model.logits_processor)[0]
    head.register_forward_hook(lambda module, inputs, logits: rounded.append(logits.equal(logits.bfloat16().float())))
    rig.wake_with(rig.base.folder)
    rig.answer([0])
    return rounded


def test_logits_are_not_rounded_to_bfloat16(on_ranks, model):
    (rounded,) = on_ranks("tp1", model("llama"), logits_of_one_step, changes={"model.dtype": "bfloat16"}).results()
    assert rounded and not any(rounded)


def add_while_others_run(rig):
    from trainer.rollout.engine import Request, Sampling

    def requests(ids, tokens):
        return [Request(id, prompt(id), id, Sampling(TEMPERATURE, tokens)) for id in ids if id % 2 == rank()]

    rig.wake_with(rig.base.folder)
    engine, finished = rig.engine, []
    engine.add(requests([0, 1], 12))
    for number, _ in enumerate(engine.ticks(lambda: True)):
        finished += [(each.id, len(each.tokens)) for each in engine.step()]
        if number == 1:
            engine.add(requests([2, 3], 3))
        if number == 7:
            break
    return finished, [request.id for request in engine.abort()], list(engine.ticks(lambda: True))


def test_requests_can_join_a_running_batch_and_the_unfinished_ones_can_be_aborted(on_ranks, model, tmp_path):
    results = on_ranks("tp2", never_ending(model("llama"), tmp_path), add_while_others_run).results()
    assert results == [([(2, 3)], [0], []), ([(3, 3)], [1], [])]


def steps_in_flight_at_each_reset(rig, folder):
    from trainer.rollout.engine import Generation, Request, Sampling

    core, in_flight = rig.engine.llm.llm_engine.engine_core.engine_core, []
    rig.wake_with(folder)
    for keep_going in (lambda: True, itertools.chain([True] * 3, itertools.repeat(False)).__next__, lambda: True):
        requests = [Request(id, prompt(id), id, Sampling(1.0, 200, for_training=True)) for id in range(2)]
        ended = list(Generation(rig.engine, requests, keep_going))
        assert all(len(each.routes) == len(prompt(each.id)) + len(each.tokens) - 1 for each in ended)
        in_flight.append((len(core.batch_queue), sum(not each.truncated for each in ended)))
    return in_flight


def test_no_routes_are_left_in_flight_by_a_gpus_asynchronous_scheduler(new_run, model):
    """vLLM's GPU runner fails if the prefix cache is reset before they have been taken."""
    folder = model("qwen3_moe")
    run = new_run(ROOM | {"model.path": folder, "rollout.max_new_tokens": 200, "train.routing_replay": "vllm"})
    program = functools.partial(schedule_asynchronously, steps_in_flight_at_each_reset, [folder])
    assert run.go(program=program).results() == [[(0, 2), (0, 0), (0, 2)]]
