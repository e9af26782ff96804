"""Every group that a step uses has run a collective before the model takes the device's memory."""

import json

import pytest
import torch
import torch.distributed as dist

from tests.support.harness import record, wrap


def watch_groups():
    """Record which of the device's groups have run a collective when the model is built, and by the run's end."""
    from trainer import loop
    from trainer.backends.fsdp.network import FsdpNetwork
    from trainer.backends.megatron.model import LanguageModel
    from trainer.runtime.distributed import ControlGroup
    from trainer.session import Session

    control = set()

    def collectives():
        """By group, the number of its last collective. vLLM's groups and the control groups are left out."""
        sizes = {name: group.size() for group, name in dist.distributed_c10d._world.pg_names.items()}
        entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])
        last = {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}
        return {name: number for name, number in last.items() if name not in control and sizes[name] > 1}

    @wrap(ControlGroup, "__init__")
    def _(original, world, *arguments):
        original(world, *arguments)
        control.add(world._group.group_name)

    @wrap(Session, "_engine")
    def _(original, *arguments):
        before = set(dist.distributed_c10d._world.pg_names.values())
        engine = original(*arguments)
        control.update(set(dist.distributed_c10d._world.pg_names.values()) - before)
        return engine

    for owner, name in ((LanguageModel, "__init__"), (FsdpNetwork, "_shard")):

        @wrap(owner, name)
        def _(original, *arguments):
            record("before", collectives())
            original(*arguments)

    @wrap(loop, "train")
    def _(train, session):
        complete = train(session)
        record("after", collectives())
        return complete


CASES = {
    "pipeline": (4, 4, {"train.tp": 2, "train.pp": 2, "train.ep": 2}),
    "context-and-one-step-off": (3, 2, {"train.cp": 2, "rollout.gpus": 1}),
    "fsdp": (4, 4, {"train.backend": "fsdp", "train.tp": 2}),
}


@pytest.mark.parametrize("case", ["context-and-one-step-off", "fsdp", pytest.param("pipeline", marks=pytest.mark.full)])
def test_the_groups_that_are_warmed_up_are_those_that_a_step_uses(new_run, tiny_model, case):
    ranks, trainers, layout = CASES[case]
    model = tiny_model("qwen3" if case == "fsdp" else "qwen3_moe", tie_word_embeddings=True)
    run = new_run(layout | {"model.path": model, "train.steps": 1, "data.eval": None, "eval": {}})
    attempt = run.go(ranks, hook=watch_groups, variables={"TORCH_FR_BUFFER_SIZE": "100000"})
    for rank in range(trainers):
        (before,), (after,) = attempt.recorded("before", rank), attempt.recorded("after", rank)
        assert before.keys() == after.keys()
        # gloo does not record the pipeline's sends and receives, which are all that its group carries.
        idle = [name for name in before if after[name] == before[name]]
        assert len(idle) == ("train.pp" in layout)
