"""The trainer and the engine take turns, and neither holds more from one step to the next."""

import functools
import gc

import pytest
import torch

from tests.support.harness import record, when_built
from tests.support.hooks import (
    around_engine,
    at,
    signal_self,
    together,
)
from trainer.core.attempt import EXIT_STOPPED

HALF = {"model.dtype": "bfloat16", "train.steps": 5, "data.eval": None, "eval": {}}
AS_ON_A_GPU = {"RL_CPU_OFFLOAD_COPIES": "1"}


def bytes_of(tensors):
    return sum({tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def watch_memory():
    """Reads the storages themselves, not the trainer's own account of them."""

    @when_built
    def _(job):
        record("on host", job.device.on_host)
        parameters = list(job.policy._model.parameters())
        state = [tensor for shard in job.policy.optimizer.shards for tensor in shard.state.values()]

        def observe(event, original, *arguments):
            gradients = [p.main_grad for p in parameters if p.requires_grad]
            gradients += [each.grad for each in parameters + state if each.is_leaf and each.grad is not None]
            record("held", (event or arguments[0], [bytes_of(each) for each in (parameters, gradients, state)]))
            if event == "sleep":
                gc.collect()
                record("all", bytes_of(each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)))
            return original(*arguments)

        events = {"wake": None, "load_weights": "load", "sleep": "sleep"}
        around_engine(job, **{method: functools.partial(observe, event) for method, event in events.items()})


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lora.rank": 2},
        pytest.param(
            {"train.freeze_router": True, "train.optimizer_on_host": True, "train.ep": 2}, marks=pytest.mark.full
        ),
    ],
    ids=["with a reference", "frozen under adapters", "optimizer on the host"],
)
def test_turns_keep_their_order_and_nothing_grows_over_steps_and_a_resume(new_run, tiny_model, changes):
    run = new_run(
        HALF | changes | {"model.path": tiny_model("qwen3_moe", dtype="bfloat16"), "checkpoint.every_steps": 0}
    )
    first = run.go(
        2, hook=together(watch_memory, at("score", 4, signal_self)), variables=AS_ON_A_GPU, ends=EXIT_STOPPED
    )
    second = run.go(2, hook=watch_memory, variables=AS_ON_A_GPU)

    events = first.recorded("held") + second.recorded("held")
    assert first.recorded("on host") == [False]
    weights, _, state = events[0][1]
    assert weights > 200_000 and (state > 0) == ("train.optimizer_on_host" in changes)
    turn = [("weights", weights), ("load", weights), ("kv_cache", 0), ("sleep", 0)]
    assert events == [(event, [held, 0, state]) for event, held in turn] * 5
    # From the second step on, when every host buffer has been made. A leak of the smallest matrix would show.
    totals = first.recorded("all")[1:] + second.recorded("all")
    assert max(totals) - totals[0] < 2048
    whole = new_run(run.settings)
    whole.go(2)
    run.assert_equals(whole)
    assert first.log.count("phases: handover ") == 3
