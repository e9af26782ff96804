"""Episodes with real vLLM and real training: learning, tools, stop strings, layouts, and stops within an episode."""

import itertools

import pytest
import torch

from tests.support import games, reference, tiny
from tests.support.games import SHORT, episodes_of
from tests.support.harness import record, when_built
from tests.support.hooks import record_samples, stop_in_turn
from trainer.core.attempt import EXIT_STOPPED


def record_samples_and_computed_tokens():
    record_samples()

    @when_built
    def _(job):
        table = job.host.engine.llm.apply_model(lambda model: model.model.embed_tokens)[0]
        table.register_forward_hook(lambda module, inputs, output: record("computed", len(output)))


@pytest.fixture
def count(tmp_path):
    return SHORT | {"environment": games.write(tmp_path, games.COUNT, "Count"), "reward": "none"}


def test_a_model_learns_a_game_that_only_the_hint_can_win(new_run, tmp_path):
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"prompt": "?", "secret": secret} for secret in range(1, 5)])
    changes = {
        "environment": games.write(tmp_path, games.GUESS, "Guess"),
        "reward": "none",
        "data": {"train": rows, "eval": rows},
        "algorithm": {"prompts_per_step": 4, "samples_per_prompt": 16},
        "rollout": {"max_new_tokens": 1},
        "train": {"steps": 50, "lr": 5e-4},
        "eval.every_steps": 50,
        "checkpoint.every_steps": 0,
    }
    run = new_run(changes)
    assert run.start().finish(timeout=600) == [0]
    first, *steps = run.metrics()
    print([round(row["train/reward"], 2) for row in steps], steps[-1]["eval/reward"])
    assert first["eval/reward"] <= 0.25 and steps[-1]["eval/reward"] > 0.7  # the blind rate is a quarter
    assert all(1 <= row["train/prob_error"] < 1.001 for row in steps)


def test_tools_are_called_and_the_sampled_tokens_are_trained_with_the_cache_kept_between_turns(new_run, tmp_path):
    model = games.make_calling_model(tmp_path / "model")
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"prompt": f"{n} " * 80} for n in range(4)])
    changes = {"model.path": model, "tools": [games.write(tmp_path, games.ADD, "add")], "data": {"train": rows}}
    changes |= {"eval": {}, "train.steps": 1, "algorithm.samples_per_prompt": 8, "rollout.stop": "</tool_call>"}
    run = new_run(SHORT | changes | {"rollout.max_new_tokens": 12})
    attempt = run.go(hook=record_samples_and_computed_tokens)
    samples, records = list(itertools.chain(*attempt.recorded("samples"))), list(episodes_of(run).values())
    tokenizer, expected, results = tiny.make_tokenizer(), reference.load(model), set()
    tokenizer.add_tokens(games.CALLS)
    for sample, row in zip(samples, records, strict=True):
        pairs = itertools.groupby(zip(sample.response, sample.loss_mask, strict=True), lambda pair: pair[1])
        pieces = [[token for token, _ in tokens] for _, tokens in pairs]
        for sampled, inserted in zip(pieces[::2], pieces[1::2], strict=False):
            call = games.CALLS.index(tokenizer.decode(sampled[-1]))
            results.add(call)
            assert inserted[0] == tiny.END and inserted.count(tiny.END) == 1  # the tool's own `<end>` stays text
            assert call == 9 or tokenizer.decode(inserted[1:]).startswith(f"+{call + 1}")
        assert len(pieces) == 2 * row["turns"] - 1 and row["end"] in ("stop", "length", "max_turns")
        found, mask = torch.tensor(sample.rollout_logprobs), torch.tensor(sample.loss_mask)
        assert (found - reference.logprobs(expected, sample, 1.0).detach())[mask].abs().max() < 1e-4
    assert len(results) > 5 and 9 in results and run.metrics()[0]["train/prob_error"] < 1.001
    # Each prompt is computed once, and each turn computes again at most a block of 16 tokens.
    most = 3 * len(samples[0].prompt) + sum(
        len(s.response) + 16 * r["turns"] for s, r in zip(samples, records, strict=True)
    )
    assert sum(attempt.recorded("computed")) <= most < sum(len(samples[0].prompt) * r["turns"] for r in records) / 2


def test_a_stop_string_ends_a_single_turn_and_stays_in_the_response(new_run):
    stop = [f"{a}{b}" for a in "0123456789" for b in "cdefgh"] + ["?"]
    run = new_run(SHORT | {"rollout": {"max_new_tokens": 60, "stop": stop, "tp": 2}, "train.steps": 1})
    run.go(2)
    ends = [
        [row["response"].find(each) + len(each) for each in stop if each in row["response"]]
        for row in episodes_of(run).values()
    ]
    assert sum(map(bool, ends)) > 3 and run.metrics()[1]["train/prob_error"] < 1.001
    for row, found in zip(episodes_of(run).values(), ends, strict=True):
        assert not found or (row["end"], row["truncated"]) == ("stop", False)
        assert not found or max(found) == len(row["response"])


LOCK_STEP = {"rollout.lock_step": True}


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, LOCK_STEP | {"rollout.tp": 2, "train.cp": 2}),
        pytest.param(2, LOCK_STEP | {"rollout.gpus": 1}, marks=pytest.mark.full),
        pytest.param(1, LOCK_STEP | {"lora.rank": 4, "algorithm.dynamic_sampling": True}, marks=pytest.mark.full),
        pytest.param(2, LOCK_STEP | {"train.backend": "fsdp"}, marks=pytest.mark.full),
    ],
    ids=["tp and cp", "one step off", "lora and dynamic sampling", "fsdp"],
)
def test_in_lock_step_a_run_stopped_within_episodes_equals_its_twin_bit_for_bit(new_run, count, ranks, layout):
    whole, broken = (new_run(count | layout) for _ in range(2))
    whole.go(ranks)
    broken.go(ranks, hook=stop_in_turn(2), ends=EXIT_STOPPED)
    assert " finished and " in broken.go(ranks).log
    broken.assert_equals(whole)
    assert all(row["train/prob_error"] < 1.001 and row["train/turns"] > 2 for row in whole.metrics()[1:])


@pytest.mark.full
def test_a_one_step_off_run_that_is_stopped_in_an_evaluation_keeps_it_and_the_next_batch(new_run, count):
    changes = count | LOCK_STEP | {"rollout.gpus": 1, "eval.every_steps": 1}
    whole, broken = new_run(changes), new_run(changes)
    whole.go(2)
    broken.go(2, hook=stop_in_turn(2, "evaluate", 1), ends=EXIT_STOPPED)
    log = broken.go(2).log
    assert "with 12 finished and 0 unfinished" in log and log.count(" finished and ") == 2
    broken.assert_equals(whole)


def test_without_lock_step_only_the_engines_rounding_differs_even_on_other_ranks(new_run, count, tmp_path):
    logged = count | {"environment_kwargs": {"log": str(tmp_path / "events")}, "train.pp": 2, "rollout.tp": 2}
    whole, broken = new_run(logged), new_run(logged)
    whole.go(2)
    (tmp_path / "events").write_text("")
    broken.go(2, hook=stop_in_turn(3, "evaluate", 1), ends=EXIT_STOPPED, changes={"rollout.tp": 1})
    broken.go(2, hook=stop_in_turn(3), ends=EXIT_STOPPED)
    assert " finished and " in broken.go(2, changes={"rollout.tp": 1}).log
    assert episodes_of(broken) == episodes_of(whole)
    assert (broken.dir / "hf/model.safetensors").read_bytes() == (whole.dir / "hf/model.safetensors").read_bytes()
    for found, expected in zip(broken.metrics(), whole.metrics(), strict=True):
        assert found.pop("train/prob_error", 1) == pytest.approx(expected.pop("train/prob_error", 1), abs=1e-5)
        assert found == expected
    # Only an episode that was ending at a stop is ended twice.
    assert (tmp_path / "events").read_text().count("end") < len(episodes_of(whole)) + 6


@pytest.mark.full
def test_a_game_about_an_image_is_continued_after_a_stop(new_run, count, tiny_model, tmp_path):
    for seed in range(3):
        (tmp_path / f"{seed}.png").write_bytes(tiny.make_image(20, 28, seed))
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"prompt": "<image>?", "images": [f"{n}.png"]} for n in range(3)])
    changes = count | LOCK_STEP | {"model.path": tiny_model("qwen2_5_vl"), "data": {"train": rows, "eval": rows}}
    whole, broken = new_run(changes), new_run(changes)
    whole.go()
    broken.go(hook=stop_in_turn(2), ends=EXIT_STOPPED)
    assert " finished and " in broken.go().log
    broken.assert_equals(whole)
    assert all(row["train/prob_error"] < 1.001 for row in whole.metrics()[1:])
