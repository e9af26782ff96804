"""The CPUs to which Slurm's own affinity plugin binds the ranks, on nodes that it takes for two sockets of 72 cores."""

import json
import re

import pytest

from tests.support import tiny
from tests.support.cluster import User, started, until

MASKS = re.compile(r"_lllp_generate_cpu_bind jobid \[(\d+)\]: \S+, (0x\S+)")


@pytest.fixture(scope="module")
def slurm():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HWLOC_SYNTHETIC", "package:2 numa:1 core:72 pu:1")
        with started("TaskPlugin=task/affinity\nSlurmdDebug=debug") as cluster:
            yield cluster


@pytest.fixture
def user(tmp_path, slurm):
    yield User(tmp_path, slurm)
    slurm.empty()


def first_cpus(slurm, run):
    """Return the lowest CPU of each rank's mask. It is read from slurmd's log, since this machine lacks those CPUs."""

    def masks():
        logs = "".join(path.read_text() for path in slurm.folder.glob("log/slurmd-*.log"))
        return next((masks for job_id, masks in MASKS.findall(logs) if job_id == run.job_id and "," in masks), None)

    return [(int(mask, 16) & -int(mask, 16)).bit_length() - 1 for mask in until(masks, what=run.user.logs).split(",")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], [0, 36, 72, 108]),
        (["cluster.srun.distribution=block:cyclic"], [0, 72, 36, 108]),
    ],
)
def test_a_commands_ranks_fill_the_sockets_in_the_order_of_the_gpus(slurm, user, settings, expected):
    run = user.submit("cluster=gb200", "retry.crashes=0", *settings, "--", "true")
    assert first_cpus(slurm, run) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], "divides=yes binding=none"),
        (["gpus=2"], "divides=yes"),
        (["cluster.srun.cpu-bind=map_cpu:0"], "divides= binding=mask_cpu|divides= binding=map_cpu"),
        (["cluster.setup=export SLURM_CPU_BIND=none"], "divides= binding=none"),
    ],
)
def test_the_trainer_divides_the_cpus_itself_unless_the_user_binds_it(user, settings, expected):
    (model := user.folder / "model").mkdir()
    (model / "model.safetensors").touch()
    sizes = ("hidden_size", "num_attention_heads", "intermediate_size", "vocab_size", "max_position_embeddings")
    config = dict.fromkeys(sizes, 64) | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 1}
    (model / "config.json").write_text(json.dumps(config))
    user.on_path("show", 'echo "divides=$RL_DIVIDE_CPUS binding=$SLURM_CPU_BIND_TYPE"')
    training = ("model.path=model", f"data.train={tiny.make_data(user.folder / 'data.jsonl')}", "cluster.python=show")
    run = user.submit("cluster=gb200", *training, *settings, "--wait")
    assert re.search(expected, run.log(1)), run.log(1)
