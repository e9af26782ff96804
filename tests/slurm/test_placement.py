"""What the job asks Slurm for, and what its ranks find."""

import contextlib
import json
import os
import re
import shutil
import socket
import sys

import pytest

from tests.support import tiny


def environments(run, attempt=1):
    rows = [json.loads(match[1]) for match in re.finditer(r"^ *\d+: (\{.*)", run.log(attempt), re.MULTILINE)]
    return sorted(rows, key=lambda row: int(row["RANK"]))


def shown(user, *settings, **options):
    # srun breaks lines longer than its buffer, so the ranks show only what is ours or Slurm's.
    wanted = "RANK|WORLD|MASTER|RL_(CPUS|NODE)|OMP|CUDA|NCCL|CACHE_|SLURM_(CONF|CPUS_PER_TASK)|ODD"
    program = (
        f"import json, os, re; print(json.dumps({{k: v for k, v in os.environ.items() if re.search({wanted!r}, k)}}))"
    )
    run = user.submit(*settings, "--wait", "--", sys.executable, "-S", "-c", program, **options)
    return run, environments(run)


def test_whole_nodes_get_all_their_memory_cpus_and_gpus(slurm, user):
    odd = "a 'b' \"c\" $HOME `d` \\ {{ e }} #f\ng"
    run, ranks = shown(user, "cluster=gb200", "gpus=8", f"cluster.env.ODD={odd}", "cluster.env.NCCL_NVLS_ENABLE=0")
    job = slurm.job(run.job_id)
    assert (job["NumNodes"], job["NumCPUs"], job["MinMemoryNode"], job["OverSubscribe"]) == ("2", "288", "0", "NO")
    assert [(rank["RANK"], rank["LOCAL_RANK"], rank["NODE_RANK"]) for rank in ranks] == [
        (str(rank), str(rank % 4), str(rank // 4)) for rank in range(8)
    ]
    for rank in ranks:
        assert (rank["CUDA_VISIBLE_DEVICES"], rank["RL_CPUS"], rank["WORLD_SIZE"]) == ("0,1,2,3", "36", "8")
        assert (rank["ODD"], rank["NCCL_NVLS_ENABLE"], rank["NCCL_MNNVL_ENABLE"]) == (odd, "0", "2")
        assert rank["MASTER_ADDR"].startswith("127.")  # the node's address: its name does not resolve


def test_part_of_a_node_gets_its_share(slurm, user):
    run, _ = shown(user, "cluster=gb200", "gpus=1")
    job = slurm.job(run.job_id)
    assert (job["NumCPUs"], job["MinMemoryNode"], job["OverSubscribe"]) == ("36", "225000M", "OK")


def test_every_time_form_keeps_its_meaning(slurm, user):
    forms = {
        "90": "01:30:00",
        "90:00": "01:30:00",
        "4:00:00": "04:00:00",
        "1-2": "1-02:00:00",
        "1-2:30": "1-02:30:00",
        "1-2:30:00": "1-02:30:00",
    }
    for form, limit in forms.items():
        (user.folder / "r.yaml").write_text(f"time: {form}\ncluster: {{extends: gb200, sbatch: {{hold: true}}}}")
        assert slurm.job(user.submit("recipe=r.yaml", "--", "true").job_id)["TimeLimit"] == limit
    run = user.submit("recipe=r.yaml", "time=4:00:00", "name=695e0514", "--", "true")
    assert (slurm.job(run.job_id)["TimeLimit"], slurm.job(run.job_id)["JobName"]) == ("04:00:00", "695e0514")


def test_a_job_submitted_from_another_inherits_nothing_of_its_shape(slurm, user):
    user.env |= {"OMP_NUM_THREADS": "1", "SBATCH_TIMELIMIT": "1"}
    inside = ("srun", "--cpus-per-task=1", "--mem=500M", "--cpu-bind=none")
    run, ranks = shown(user, "cluster=gb200", "gpus=2", "cluster.cpus_per_task=2", "time=9", under=inside)
    threads = str(min(2, len(os.sched_getaffinity(0))))
    assert [(r["SLURM_CPUS_PER_TASK"], r["RL_CPUS"], r["OMP_NUM_THREADS"]) for r in ranks] == [("2", "2", threads)] * 2
    assert ranks[0]["SLURM_CONF"] == slurm.env["SLURM_CONF"]
    assert slurm.job(run.job_id)["TimeLimit"] == "00:09:00"


def test_compile_caches_are_node_local_distinct_and_can_be_moved(user):
    user.env["TRITON_CACHE_DIR"] = "/home/shared"
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
    paths = [shown(user, "cluster=gb200", "gpus=1")[1][0][name] for _ in range(2) for name in names]
    assert len(set(paths)) == 6 and all(path.startswith("/tmp/slurm-rl-") for path in paths)
    _, (rank,) = shown(
        user, "cluster=gb200", "gpus=1", f"cluster.cache_dir={user.folder}", "cluster.env.VLLM_CACHE_ROOT=/v"
    )
    assert (rank["TRITON_CACHE_DIR"].startswith(str(user.folder)), rank["VLLM_CACHE_ROOT"]) == (True, "/v")


def test_the_port_is_below_the_ephemeral_range_and_avoids_one_that_is_held(slurm, user):
    run = user.submit("cluster=gb200", "gpus=1", "--", "bash", "-c", "echo port $MASTER_PORT; ((RL_ATTEMPT > 1))")
    run.said(1, "port")
    preferred = int(re.search(r"port (\d+)", run.log(1))[1])
    with open("/proc/sys/net/ipv4/ip_local_port_range") as ephemeral:  # noqa: PTH123
        assert 1024 < preferred < int(ephemeral.read().split()[0])
    with contextlib.closing(socket.create_server(("127.0.0.1", preferred))):
        run.end()
    assert int(re.search(r"port (\d+)", run.log(2))[1]) != preferred


def test_a_site_profile_with_modules_and_a_template(slurm, user):
    user.on_path("module", f'echo "$@" >"{user.folder}/modules"')
    site = (
        "extends: gb200\npartition: cancel\nmodules: [cuda/13, gcc]\nsbatch: {comment: 'a \"b\" \\ #c'}\ntemplate: t.j2"
    )
    user.profile("gb200", site).with_name("t.j2").write_text(
        '{% extends "job.sbatch.j2" %}{% block task %}export ODD={{ job.name }}\n{% endblock %}'
    )
    run, ranks = shown(user, "cluster=gb200", "name=it's")
    assert (ranks[0]["ODD"], slurm.job(run.job_id)["Partition"]) == ("it's", "cancel")
    assert 'Comment=a "b" \\ #c' in slurm("scontrol", "show", "job", run.job_id)
    assert (user.folder / "modules").read_text() == "load cuda/13 gcc\n"


def test_arm_nodes_do_not_get_the_login_nodes_python(user):
    model = user.folder / "model"
    model.mkdir()
    (model / "model.safetensors").touch()
    sizes = ("hidden_size", "num_attention_heads", "intermediate_size", "vocab_size", "max_position_embeddings")
    config = dict.fromkeys(sizes, 64) | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 1}
    (model / "config.json").write_text(json.dumps(config))
    user.on_path("uname", f'[[ $1 == -m ]] && echo riscv64 || exec {shutil.which("uname")} "$@"')
    data = tiny.make_data(user.folder / "data.jsonl")
    status = user.submit("cluster=gb200", "model.path=model", f"data.train={data}", "--wait", code=1).status()
    assert [attempt["cause"] for attempt in status["attempts"]] == ["user_error"]
    assert f"{sys.prefix}-riscv64/bin/python: not found" in status["failure"]["error"]


@pytest.mark.parametrize("shell", [(), ("srun", "--ntasks=1", "--nodes=1")], ids=["salloc", "srun"])
def test_here_runs_inside_the_allocation(slurm, user, shell):
    run, ranks = shown(user, "--here", under=("salloc", "--nodes=2", "--gres=gpu:2", "--ntasks-per-node=2", *shell))
    assert [rank["RL_NODE"] for rank in ranks] == ["n1", "n1", "n2", "n2"]
    assert {rank["CUDA_VISIBLE_DEVICES"] for rank in ranks} == {"0,1"}
    assert slurm.job(run.job_id)["BatchFlag"] == "0" and run.status()["state"] == "completed"


def test_here_refuses_more_than_the_allocation(user):
    error = user("submit", "--here", "gpus=4", "--", "true", under=("salloc", "--gres=gpu:2"), code=2).stderr
    assert "gpus=4" in error and "1 node(s) of 2" in error


def test_a_run_in_an_allocation_ends_with_it_even_if_its_host_is_gone(slurm, user):
    run, _ = shown(user, "--here", under=("salloc",))
    (run.folder / "completed").unlink()
    note = run.folder / "attempts/0001/attempt"
    note.write_text(note.read_text().partition("cause=")[0])
    (run.folder / "jobs").write_text((run.folder / "jobs").read_text().replace(socket.gethostname(), "elsewhere"))
    run.until(lambda: not slurm.queued())
    assert run.status()["state"] == "failed"


def test_set_up_lines_run_in_the_folder_of_submission(user):
    (user.folder / "activate").write_text("export ODD=activated")
    assert shown(user, "cluster=gb200", "gpus=1", "cluster.setup=source ./activate")[1][0]["ODD"] == "activated"
