"""Checkpoints survive kills, failed writes and damage, and continue a run exactly, on any number of ranks."""

import os
import resource
import signal
import struct
import time

import pytest
import safetensors.torch
from tensorboardX.proto.event_pb2 import Event

from tests.support import reference, tiny
from tests.support.harness import copy_checkpoints, rank, until, wrap
from tests.support.hooks import at, die, signal_self, together
from trainer.core.attempt import EXIT_STOPPED
from trainer.records import catalog

KILLED = -signal.SIGKILL


def scalars(run, tag):
    """(step, value) of each point that TensorBoard would draw."""
    points = []
    for path in sorted((run.dir / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return points


def test_steps_lost_to_a_kill_are_redone_and_recorded_once(new_run, unbroken):
    run = new_run()
    run.go(hook=at("train", 2, die), ends=KILLED)
    assert run.checkpoints() == []
    run.go(hook=at("train", 4, die), ends=KILLED)
    assert (run.metrics()[-1]["step"], run.checkpoints()) == (3, ["step-000002"])
    with (run.dir / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 4, "train/rew')
    run.go()

    run.assert_equals(unbroken(1))
    rows = run.metrics()
    assert [row["step"] for row in rows] == list(range(7))
    for tag in ("train/reward", "train/kl", "eval/reward"):
        assert scalars(run, tag) == [(row["step"], pytest.approx(row[tag])) for row in rows if tag in row]
    assert [step for step, _ in scalars(run, "time/step")] == list(range(1, 7))
    # The reference is still the base model, and the warm-up is not replayed.
    assert rows[3]["train/kl"] > 3 * rows[1]["train/kl"] > 0
    assert [row["train/lr"] for row in rows[1:]] == pytest.approx([0.75e-3, 1.5e-3, 2.25e-3, 3e-3, 3e-3, 1.5e-3])


@pytest.mark.full
def test_a_bfloat16_run_resumes_exactly_from_its_float32_weights(new_run, tmp_path):
    changes = {"model.path": tiny.make_model(tmp_path / "model", tie_word_embeddings=True), "model.dtype": "bfloat16"}
    whole, broken = (new_run(changes | {"train.steps": 3}) for _ in range(2))
    whole.go(2)
    broken.go(2, hook=at("train", 2, signal_self), ends=EXIT_STOPPED)
    broken.go(2)
    broken.assert_equals(whole)


def die_halfway_through_the_write(job):
    @wrap(safetensors.torch, "serialize_file")
    def _(serialize_file, tensors, path, **options):
        serialize_file(tensors, path, **options)
        if rank() == 1:
            until(path.with_name("rank-00000.safetensors").exists)
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_during_a_save_leaves_the_only_checkpoint_whole(new_run, unbroken):
    run = new_run({"checkpoint.keep": 1})
    run.go(2, hook=at("save", 4, die_halfway_through_the_write), ends=[1, KILLED])
    assert run.checkpoints() == [".step-000004.draft", "step-000002"]
    assert "step-000002\n" in run.go(2).log
    assert run.checkpoints() == ["step-000006"]
    run.assert_equals(unbroken(2))


def fill_rank_1s_disk(job):
    job.worker.checkpoints.wait()
    if rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_failed_write_is_reported_and_costs_no_checkpoint(new_run, unbroken):
    run = new_run({"checkpoint.keep": 1})
    hook = together(at("save", 4, fill_rank_1s_disk), at("generate", 5, signal_self))
    notices = run.go(2, hook=hook, ends=EXIT_STOPPED).notices
    assert "checkpoint step-000004 could not be written (rank 1: " in notices
    assert "step-000002 remains the newest" in notices
    assert run.checkpoints() == ["step-000002"]
    run.go(2)
    run.assert_equals(unbroken(2))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_damaged_checkpoints_are_named_and_the_one_before_is_used(new_run, unbroken):
    run = new_run()
    copy_checkpoints(unbroken(2), run, "step-000002", "step-000004", "step-000006")
    flip_a_bit(run.dir / "checkpoints/step-000006/rank-00001.safetensors")
    flip_a_bit(run.dir / "checkpoints/step-000004/manifest.json")
    attempt = run.go(2)
    assert "step-000006 is damaged: rank-00001.safetensors fails its checksum" in attempt.notices
    assert "step-000004 is damaged: manifest.json" in attempt.notices
    assert attempt.note("progress")["first_step"] == "2"
    assert sum(name.startswith("damaged-") for name in run.checkpoints()) == 2
    run.assert_equals(unbroken(2))


@pytest.mark.full
def test_a_run_whose_only_checkpoint_is_damaged_does_not_start_over(new_run, unbroken):
    run = new_run()
    copy_checkpoints(unbroken(2), run, "step-000002")
    (run.dir / "checkpoints/step-000002/rank-00000.safetensors").unlink()
    failure = run.go(ends=1).note("failure")
    assert failure["cause"] == "storage"
    assert "rank-00000.safetensors is missing" in failure["error"]
    assert run.metrics() == unbroken(2).metrics()


@pytest.fixture(scope="module")
def stopped_between_updates(new_run):
    run = new_run()
    run.go(2, hook=at("train", 3, signal_self), ends=EXIT_STOPPED)
    return run


@pytest.mark.parametrize("ranks", [1, 4, pytest.param(3, marks=pytest.mark.full)])
def test_a_checkpoint_of_two_ranks_continues_on_another_number(new_run, unbroken, stopped_between_updates, ranks):
    run, whole = new_run({"log.samples": 16}), unbroken(2)
    copy_checkpoints(stopped_between_updates, run, "step-000002+3")
    run.go(ranks)

    assert run.metrics() == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in whole.metrics()]
    # Rank 0 logs its own samples, so the two files share only some.
    ours, theirs = ({s["id"]: s for s in each.samples()["train-000006.jsonl"]} for each in (run, whole))
    shared = ours.keys() & theirs.keys()
    assert len(shared) >= 4
    assert all(ours[id] == theirs[id] for id in shared)
    base, weights = reference.load(run.settings["model"]["path"]).state_dict(), run.weights()
    for name, expected in whole.weights().items():
        assert reference.relative_error(weights[name] - base[name], expected - base[name]) < 1e-3, name


@pytest.mark.full
def test_a_fork_takes_the_weights_and_any_settings(new_run, unbroken):
    run = new_run({"train.lr": 0, "seed": 5, "train.steps": 7})
    copy_checkpoints(unbroken(2), run, "step-000006", folder="fork")
    run.go()
    assert [row["step"] for row in run.metrics()] == [7]
    expected = unbroken(2).weights()
    assert all(tensor.equal(expected[name]) for name, tensor in run.weights().items())


@pytest.mark.full
def test_a_finished_run_can_be_given_more_steps_but_no_other_rate(new_run):
    whole, extended = (new_run({"train.schedule": "constant", "train.steps": 4}) for _ in range(2))
    whole.go()
    extended.go(changes={"train.steps": 3})
    error = extended.go(changes={"train.lr": 0.5}, ends=2).note("failure")["error"]
    assert error.startswith("train.lr=0.5: the run has trained with 0.003")
    extended.go()
    extended.assert_equals(whole)


def hold_the_write_until_the_next_step_is_trained(job):
    @wrap(safetensors.torch, "serialize_file")
    def _(serialize_file, tensors, path, **options):
        if "step-000002" in str(path):
            until(lambda: job.worker.state.step > 2)
            time.sleep(1.1)
        serialize_file(tensors, path, **options)


def test_training_goes_on_during_a_save_and_one_that_outlasts_the_grace_is_announced(new_run, unbroken):
    run = new_run({"checkpoint.keep": 9})
    attempt = run.go(hook=at("save", 2, hold_the_write_until_the_next_step_is_trained), limits={"grace": 1})
    assert attempt.notices.count("a preemption leaves 1 s, so a preempted run will go back to the timed one") == 1
    saved = "checkpoints/step-000002/rank-00000.safetensors"
    assert (run.dir / saved).read_bytes() == (unbroken(1).dir / saved).read_bytes()
    assert unbroken(1).attempts[0].notices == ""


def test_timed_checkpoints_are_written_within_a_step(new_run):
    run = new_run({"checkpoint": {"every_steps": 0, "every_minutes": 1e-9, "keep": 9}, "train.steps": 1})
    run.go()
    assert run.checkpoints() == ["step-000000+2", "step-000000+3", "step-000000+4", "step-000001"]
    state = catalog.read_manifest(run.dir / "checkpoints/step-000000+3")["state"]
    assert (state["optimizer_updates"], state["position"], state["underway"]["prompts"]) == (1, 4, 4)
