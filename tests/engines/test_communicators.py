"""Every group that a step uses has run a collective before the model takes the device's memory."""

import contextlib
import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tests.support.harness import record, when_built, wrap


def watch_groups():
    """Record which of the device's groups have run a collective when the model is built, and by the run's end."""
    from megatron.core.models.gpt import GPTModel
    from vllm import LLM

    names, others = dist.distributed_c10d._world.pg_names, set()

    def collectives():
        """Return the number of each group's last collective. vLLM's groups and the control groups are left out."""
        sizes = {name: group.size() for group, name in names.items()}
        entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json()).get("entries", [])
        last = {entry["process_group"][0]: entry["collective_seq_id"] for entry in entries}
        return {name: number for name, number in last.items() if name not in others and sizes[name] > 1}

    @wrap(dist, "new_group")
    def _(new_group, *arguments, **options):
        group = new_group(*arguments, **options)
        if options.get("backend") == "gloo" and not arguments:  # a control group over all ranks of this side
            others.add(group.group_name)
        return group

    @wrap(LLM, "__init__")
    def _(original, *arguments, **options):
        before = set(names.values())
        original(*arguments, **options)
        others.update(set(names.values()) - before)

    for owner, name in ((GPTModel, "__init__"), (DeviceMesh, "from_group")):

        @wrap(owner, name)
        def _(original, *arguments, **options):
            record("before", collectives())
            return original(*arguments, **options)

    @when_built
    def _(job):
        @contextlib.contextmanager
        def at_the_end(phase):
            yield
            if phase == "export":
                record("after", collectives())

        job.monitor.phase_observers.append(at_the_end)

    others.add("all")  # the control group of both sides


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
        before, (after,) = attempt.recorded("before", rank)[0], attempt.recorded("after", rank)
        assert before.keys() == after.keys()
        # gloo does not record the pipeline's sends and receives, which are all that its group carries.
        idle = [name for name in before if after[name] == before[name]]
        assert len(idle) == ("train.pp" in layout)
