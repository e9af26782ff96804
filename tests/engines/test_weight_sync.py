"""vLLM always generates with the trainer's weights, and the loss sees exactly what it generated."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import reference, tiny
from tests.support.bare import respond, weights_of
from tests.support.gradient_check import make_samples
from tests.support.harness import record, when_built, wrap
from tests.support.hooks import Around, around_engine

K_PROJ = "model.layers.1.self_attn.k_proj.weight"
LONG_PROMPT = [4 + n % 40 for n in range(100)]  # three whole blocks of vLLM's prefix cache


def answer(engine):
    return respond(engine, dict.fromkeys(range(4), LONG_PROMPT), 0.6, 6)


def answers_across_a_large_update(job):
    engine_model = job.placement.engine.llm.apply_model
    rounds = []
    for _ in range(2):
        assert engine_model(lambda model: all(p.isnan().all() for p in model.parameters())) == [True]
        weights = weights_of(job)
        with job.generating() as engine:
            rounds.append((weights, answer(engine)))
            # Weights replaced with no sleep in between, which would empty the prefix cache itself.
            engine.load_weights((name, torch.as_tensor(tensor)) for name, tensor in rounds[0][0].items())
            rounds.append((rounds[0][0], answer(engine)))
        job.learner.update(make_samples(), 0.03)
    return rounds


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": True, "rope_parameters": tiny.LLAMA3}),
    ],
)
def test_a_repeated_prompt_is_answered_under_the_newest_weights(new_run, tmp_path, family, config):
    folder = tiny.make_model(tmp_path / "model", family, **config)
    (rounds,) = new_run({"model.path": folder}).go(body=answers_across_a_large_update).results()
    for weights, samples in rounds:
        model = reference.load(folder, weights)
        for sample in samples:
            assert sample.rollout_logprobs == pytest.approx(reference.logprobs(model, sample, 0.6).tolist(), abs=1e-4)
    updated = rounds[2][1][0]
    stale = reference.logprobs(reference.load(folder), updated, 0.6).tolist()
    assert updated.rollout_logprobs != pytest.approx(stale, abs=0.1)


def without_k_proj(tensors):
    return (item for item in tensors if item[0] != K_PROJ)


def trainer_leaves_out_a_tensor():
    @when_built
    def _(job):
        job.host.transfer = Around(job.host.transfer, stream=lambda stream, *given: without_k_proj(stream(*given)))


def engine_drops_a_tensor():
    when_built(lambda job: around_engine(job, load_weights=lambda load, tensors: load(without_k_proj(tensors))))


@pytest.mark.parametrize(
    ("hook", "named"), [(trainer_leaves_out_a_tensor, K_PROJ), (engine_drops_a_tensor, "layers.1.self_attn.qkv_proj")]
)
def test_a_tensor_missing_from_the_weight_sync_stops_the_run_and_is_named(new_run, hook, named):
    run = new_run()
    failure = run.go(hook=hook, ends=1).note("failure")
    assert failure["cause"] == "mismatch"
    assert named in failure["error"]
    assert run.metrics() == []


def engine_gets_other_weights():
    def load_weights(load, tensors):
        load((name, 2 * tensor) for name, tensor in tensors)

    when_built(lambda job: around_engine(job, load_weights=load_weights))


def test_a_prob_error_that_stays_high_stops_the_run(new_run):
    run = new_run()
    failure = run.go(2, hook=engine_gets_other_weights, ends=1).note("failure")
    assert failure["cause"] == "mismatch"
    assert "train.max_prob_error=1.5" in failure["error"]
    assert [row["train/prob_error"] > 1.5 for row in run.metrics()[1:]] == [True] * 3


def watch_tokens():
    from vllm.v1.engine.llm_engine import LLMEngine

    @wrap(LLMEngine, "step")
    def _(step, engine):
        results = step(engine)
        for result in results:
            record("emitted", (int(result.request_id), list(result.outputs[0].token_ids)))
        return results

    def run(original, batches, loss, train):
        for batch in (batch for batch in batches if batch.sample_ids):
            assert (batch.weights > 0).all()
            keys = batch.tokens if batch.key_rows is None else batch.tokens[batch.key_rows]
            record("read", [each.tolist() for each in keys.tensor_split(batch.key_offsets[1:-1].long())])
            for id, response in zip(batch.sample_ids, batch.targets.split(batch.response_lengths), strict=True):
                record("trained", (id, response.tolist()))
        return original(batches, loss, train)

    @when_built
    def _(job):
        job.learner.policy = Around(job.policy, run=run)


def test_sampled_ids_reach_the_loss_unchanged_with_one_bos_and_either_eos(new_run, inputs, tmp_path):
    # A constant channel acts as a bias, which leaves the model only `a`, `b` and its two EOS tokens.
    a, b = tiny.VOCABULARY.index("a"), tiny.VOCABULARY.index("b")
    folder = shutil.copytree(inputs["model"]["path"], tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 10
    weights["lm_head.weight"][:, 0] = -3
    weights["lm_head.weight"][[a, b, tiny.EOS, tiny.END]] = 0
    save_file(weights, tmp_path / "weights", {"format": "pt"})
    (tmp_path / "weights").replace(folder / "model.safetensors")
    changes = {"algorithm.samples_per_prompt": 16, "rollout.max_new_tokens": 3, "train.steps": 1}
    run = new_run(changes | {"model.path": folder, "data.eval": None, "eval": {}})
    attempt = run.go(hook=watch_tokens)

    emitted, trained = dict(attempt.recorded("emitted")), attempt.recorded("trained")
    assert dict(trained) == emitted
    assert all(
        read[0] == tiny.BOS and read.count(tiny.BOS) == 1 for batch in attempt.recorded("read") for read in batch
    )
    assert any(answer[:2] == [a, b] for answer in emitted.values())
    assert len(tiny.make_tokenizer().encode("ab", add_special_tokens=False)) == 1

    stops = {tiny.EOS, tiny.END}
    assert not any(stops.intersection(answer[:-1]) for answer in emitted.values())
    assert {answer[-1] for answer in emitted.values()} == stops | {a, b}
    assert any(len(answer) == 3 and answer[-1] in stops for answer in emitted.values())  # finished at the very limit
    (row,) = run.metrics()
    assert row["train/truncated_share"] == sum(answer[-1] not in stops for answer in emitted.values()) / 64
    assert row["train/response_tokens"] == sum(map(len, emitted.values()))
