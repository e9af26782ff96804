"""Routing replay, and sampling with top-p and top-k: the trainer must follow the choices of an earlier pass."""

import contextlib

import numpy as np
import pytest
import torch

from tests.support import games, reference
from tests.support.bare import each_case, weights_of
from tests.support.games import SHORT
from tests.support.gradient_check import ADVANTAGES, CLIP, KL, TEMPERATURE, assembled, make_samples, settings_of
from tests.support.harness import copy_checkpoints, record, when_built
from tests.support.hooks import record_samples, stop_in_turn
from trainer.backends.ops import head
from trainer.batch.kept import KeptSets
from trainer.core.attempt import EXIT_STOPPED

EVERYDAY = [
    ("qwen3_moe", "tp2 ep2 pp2 recompute"),
    ("deepseek_v3", "tp2 cp2 ep4"),
    ("gpt_oss", "cp2 ep2 dp2 allgather"),
]
OTHERS = ["dp4", "pp4", "cp4", "cp2 ep2 pp2 recompute", "tp2 ep2 pp2 allgather", "tp2 ep4 dp2"]


def with_made_up_routes(layers):
    """No router would choose these. Of the three samples with one prompt, only two agree on its experts."""
    samples, random = make_samples(), np.random.default_rng(0)
    for sample in samples:
        sample.routes = random.random((len(sample), layers, 8)).argsort(-1)[..., :2].astype(np.uint8)
    samples[1].routes[:11] = samples[0].routes[:11]
    return samples


def gradients_with_given_routes(bare):
    samples = with_made_up_routes(bare.base.architecture.num_layers)[bare.world.rank :: bare.world.size]
    bare.learner.compute_old_logprobs(samples)
    bare.learner.update(samples, 1e-4)
    bare.learner.update(samples, 0.0)
    moments = [(region, view.clone().numpy()) for kind, region, view in bare.policy.state() if kind == "exp_avg"]
    return {"moments": moments, "weights": weights_of(bare), "shapes": bare.base.architecture.tensors, "peft": {}}


@contextlib.contextmanager
def forced(model, sample):
    """Make transformers' routers choose the sample's experts, and weight them as each family does."""

    def hook(layer):
        def reroute(router, inputs, output):
            logits, chosen = output[0], torch.as_tensor(sample.routes[:, layer]).long()
            chosen = torch.cat([chosen, chosen[:1]])  # the last token predicts nothing
            if hasattr(router, "e_score_correction_bias"):
                scores = logits.sigmoid().gather(1, chosen)
                return logits, scores / scores.sum(1, keepdim=True) * model.config.routed_scaling_factor, chosen
            return logits, logits.gather(1, chosen).softmax(1), chosen

        return reroute

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(model.model.layers):
            if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):
                hooks.enter_context(router.register_forward_hook(hook(index)))
        yield


def check_gradients(tiny_model, folder, cases):
    cases = [settings_of(tiny_model, *case, folder) | {"train.routing_replay": "vllm"} for case in cases]
    for settings, results in zip(cases, each_case(folder, 4, gradients_with_given_routes, cases), strict=True):
        base, model = (
            reference.load(settings["model.path"]),
            reference.load(settings["model.path"], results[0]["weights"]),
        )
        samples, total = with_made_up_routes(base.config.num_hidden_layers), 0
        for sample, advantage in zip(samples, ADVANTAGES, strict=True):
            with forced(model, sample), forced(base, sample):
                new, old = (reference.logprobs(each, sample, TEMPERATURE) for each in (model, base))
            gap = reference.logprobs(base, sample, TEMPERATURE).detach() - new  # the reference model routes by itself
            ratio = (new - old.detach()).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            total = total + (KL * (gap.exp() - gap - 1) - gain).sum()
        (total / sum(len(sample.response) for sample in samples)).backward()
        found, expected = assembled(results), reference.gradients(model)
        routers = [name for name in expected if name.endswith(("gate.weight", "router.weight"))]
        assert routers and all(expected[name].norm() > 1e-5 for name in routers)
        errors = {name: reference.relative_error(found[name], expected[name]) for name in expected}
        assert {name: error for name, error in errors.items() if not error < 1e-4} == {}, settings["name"]


def test_given_routes_are_followed_and_the_router_gets_the_gradient_of_transformers(tiny_model, tmp_path):
    check_gradients(tiny_model, tmp_path, EVERYDAY)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_given_routes_are_followed_in_every_layout(tiny_model, tmp_path, family):
    check_gradients(tiny_model, tmp_path, [(family, layout) for layout in OTHERS])


@pytest.mark.full
def test_given_routes_are_followed_by_a_router_without_groups(tiny_model, tmp_path):
    cases = [("glm4_moe", "tp2 ep4"), ("glm4_moe_lite", "ep2 pp2 recompute"), ("kimi_k2", "cp2 ep2")]
    check_gradients(tiny_model, tmp_path, cases)


def routes_of_every_pass(bare):
    """Watch the routers, in a first pass and in three updates that move the weights far."""
    from trainer.backends.megatron.experts import Router

    passes, samples = [], make_samples()[bare.world.rank :: bare.world.size]

    def watch(router, inputs, output):
        passes[-1].add((router.layer, output[1].numpy().tobytes()))

    for module in bare.policy._model.modules():
        if isinstance(module, Router):
            module.register_forward_hook(watch)
    for update in range(4):
        passes.append(set())
        bare.learner.update(samples, 1e-2) if update else bare.learner.compute_old_logprobs(samples)
    return passes


def test_the_trainers_own_routes_are_equal_in_every_pass_in_bfloat16(tiny_model, tmp_path):
    """One micro-batch holds all samples, with no padding, so a router's whole output can be compared."""
    model = tiny_model("qwen3_moe", num_hidden_layers=3, dtype="bfloat16")
    common = {"model": {"path": model, "dtype": "bfloat16"}, "algorithm.updates_per_step": 2, "train.recompute": True}
    common |= {"train.pp": 2, "train.micro_batch_tokens": 999}
    free, replayed = each_case(
        tmp_path, 2, routes_of_every_pass, [common, common | {"train.routing_replay": "trainer"}]
    )
    assert all(passes[0] != passes[-1] for passes in free)
    assert all(passes[0] and each == passes[0] for passes in replayed for each in passes)


def recorded_routes(bare):
    samples = make_samples()[bare.world.rank :: bare.world.size]
    bare.learner.compute_old_logprobs(samples)
    return {sample.id: sample.routes for sample in samples}


def test_recorded_routes_are_those_of_transformers_whatever_the_layout(tiny_model, tmp_path):
    replay = {"train.routing_replay": "trainer", "algorithm.updates_per_step": 2}
    cases = [settings_of(tiny_model, *case, tmp_path) | replay for case in EVERYDAY]
    for settings, results in zip(cases, each_case(tmp_path, 4, recorded_routes, cases), strict=True):
        model, expected = reference.load(settings["model.path"]), {}
        for index, layer in enumerate(model.model.layers):
            if router := getattr(layer.mlp, "gate", None) or getattr(layer.mlp, "router", None):
                router.register_forward_hook(
                    lambda _, __, output, at=index, into=expected: into.update({at: output[2]})
                )
        found = {id: routes for result in results for id, routes in result.items()}
        for sample in make_samples():
            model(torch.tensor([sample.prompt + sample.response[:-1]]))
            assert expected and found[sample.id].dtype == np.uint8
            for layer, experts in expected.items():
                assert np.array_equal(np.sort(found[sample.id][:, layer]), np.sort(experts.numpy())), settings["name"]


def keep_every_safe_point():
    """Record the samples of each update, and write a checkpoint wherever one can be written."""

    def install(job):
        update = job.learner.update
        job.learner.update = lambda samples, lr: (record("samples", samples), update(samples, lr))[1]
        job.worker.checkpoints.overdue = lambda: True

    when_built(install)


def test_vllms_experts_and_kept_tokens_reach_the_trainer_and_survive_a_checkpoint(new_run, tiny_model):
    """vLLM spans both ranks, and the evaluation is greedy."""
    model = tiny_model("qwen3_moe", num_hidden_layers=3)
    changes = {"model.path": model, "train.steps": 2, "checkpoint.keep": 99, "algorithm.loss": "gspo"}
    changes |= {"rollout.top_p": 0.8, "rollout.top_k": 20, "rollout.max_new_tokens": 20, "rollout.tp": 2}
    changes |= {"train.routing_replay": "vllm", "train.ep": 2}
    whole, resumed = new_run(changes), new_run(changes)
    attempt = whole.go(2, hook=keep_every_safe_point)
    rows = whole.metrics()
    assert "eval/reward" in rows[0] and "eval/reward" in rows[-1]
    assert all(row["train/prob_error"] < 1.001 and 2 < row["train/kept_tokens"] <= 20 for row in rows[1:])

    base, chosen = reference.load(model), []
    for layer in base.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    for sample in (sample for rank in (0, 1) for sample in attempt.recorded("samples", rank)[0]):
        chosen.clear()
        likely = reference.distributions(base, sample, 1.0).detach().exp().topk(20)
        assert np.array_equal(np.sort(sample.routes), np.sort(torch.stack(chosen, 1)[:-1].numpy()))
        share = likely.values / likely.values.sum(1, keepdim=True)
        nucleus = share.cumsum(1) - share < 0.8
        expected = [sorted(ids[kept].tolist()) for ids, kept in zip(likely.indices, nucleus, strict=True)]
        assert [sorted(each) for each in np.split(sample.kept.tokens, sample.kept.sizes.cumsum()[:-1])] == expected

    copy_checkpoints(whole, resumed, "step-000001+3")  # after the second step's first update
    resumed.go(2)
    resumed.assert_equals(whole)


def test_the_trainers_routes_survive_a_checkpoint_with_top_p_alone_and_a_sampled_evaluation(new_run, tiny_model):
    changes = {"model.path": tiny_model("qwen3_moe"), "train.steps": 1, "checkpoint.keep": 99, "train.lr": 0.05}
    changes |= {"train.routing_replay": "trainer", "rollout.top_p": 0.9, "eval.samples_per_prompt": 2}
    whole, resumed = new_run(changes), new_run(changes)
    first, second = whole.go(hook=keep_every_safe_point).recorded("samples")
    assert all(sample.routes is None for sample in first) and all(sample.routes is not None for sample in second)
    assert whole.metrics()[1]["train/prob_error"] < 1.001
    copy_checkpoints(whole, resumed, "step-000000+3")
    resumed.go()
    resumed.assert_equals(whole)


def test_an_episodes_experts_and_kept_tokens_join_up_across_turns_and_a_stop(new_run, tiny_model, tmp_path):
    model = tiny_model("qwen3_moe")
    changes = SHORT | {
        "environment": games.write(tmp_path, games.COUNT, "Count"),
        "reward": "none",
        "model.path": model,
    }
    changes |= {"rollout.lock_step": True, "rollout.top_k": 10, "train.routing_replay": "vllm"}
    whole, stopped = new_run(changes), new_run(changes)
    samples = whole.go(hook=record_samples).recorded("samples")[0]
    assert all(row["train/prob_error"] < 1.001 and row["train/turns"] > 1 for row in whole.metrics()[1:])
    base, chosen = reference.load(model), []
    for layer in base.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2]))
    for sample in samples:
        chosen.clear()
        reference.distributions(base, sample, 1.0)
        assert np.array_equal(np.sort(sample.routes), np.sort(torch.stack(chosen, 1)[:-1].numpy()))
        assert sample.kept.sizes.tolist() == [10 * sampled for sampled in sample.loss_mask]
    stopped.go(hook=stop_in_turn(2), ends=EXIT_STOPPED)
    assert "unfinished episodes" in stopped.go().log
    stopped.assert_equals(whole)


def test_the_head_for_whole_logits_cuts_and_differentiates_as_the_chunked_one_does():
    """A model with soft-capped logits, such as Gemma 2 under FSDP2, takes the first."""
    from trainer.devices.cpu import matmul

    matmul.install()
    torch.manual_seed(0)
    hidden, weight = torch.randn(4, 8, requires_grad=True), torch.randn(12, 8)
    kept, asked = KeptSets.of([[3], [0, 11], range(12), [2, 5, 7]]), torch.tensor([[3], [11], [4], [5]])
    options = {"temperature": 0.7, "vocabulary": 12, "chunk": 36, "entropy_gradient": True}
    found = []
    for inputs in ((hidden, weight), (hidden @ weight.T, None)):
        stats = head.token_stats(*inputs, asked, None, kept, **options)
        found.append((stats, *torch.autograd.grad((stats * torch.tensor([2.0, 3.0])).sum(), hidden)))
    assert all(
        reference.relative_error(ours.detach(), plain.detach()) < 1e-5 for ours, plain in zip(*found, strict=True)
    )
    assert abs(found[0][0][0, 1]) < 1e-6  # the only token that was kept is certain
