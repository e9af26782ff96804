"""Whole runs: they learn, keep to their allocation, and leave a model that transformers loads."""

import ipaddress
import os
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.harness import TIMEOUT, environment, record
from tests.support.hooks import at
from trainer import settings
from trainer.core import files
from trainer.records import metrics


def look_around(job):
    sockets = [
        each for process in (psutil.Process(), *psutil.Process().children()) for each in process.net_connections()
    ]
    record("listening", [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN])


@pytest.mark.parametrize(
    "loss", ["gspo", *(pytest.param(loss, marks=pytest.mark.full) for loss in ("ppo", "cispo", "sapo", "dppo"))]
)
def test_each_loss_learns_with_several_updates_an_entropy_bonus_and_a_cut_distribution(new_run, loss):
    changes = {"algorithm.loss": loss, "algorithm.updates_per_step": 2, "algorithm.entropy_coef": 0.001}
    changes |= {"rollout.top_p": 0.95, "rollout.top_k": 40, "train.lr": 3e-3, "eval.every_steps": 100}
    run = new_run(tiny.LEARNS | changes)
    run.go()
    _, *rows = run.metrics()
    assert rows[0]["train/reward"] < 0.4 and rows[-1]["train/reward"] > 0.9 and rows[-1]["eval/reward"] > 0.9
    assert all(1 <= row["train/prob_error"] < 1.001 for row in rows)


@pytest.mark.parametrize(("ranks", "temperature"), [(1, 1.0), (2, 0.6)])
def test_reward_rises_from_chance_and_the_exported_model_has_learned(new_run, ranks, temperature):
    run = new_run(tiny.LEARNS | {"rollout.temperature": temperature, "eval.every_steps": 100})
    attempt = run.go(ranks, hook=at("train", 2, look_around))
    first, *rows = run.metrics()
    assert first["eval/reward"] < 0.4 and rows[0]["train/reward"] < 0.4
    assert rows[-1]["eval/reward"] > 0.9 and rows[-1]["train/reward"] > 0.9
    assert all(1 <= row["train/prob_error"] < 1.001 for row in rows)

    model, report = AutoModelForCausalLM.from_pretrained(run.dir / "hf", output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(run.dir / "hf")
    for sample in run.samples()["eval-000016.jsonl"]:
        prompt = tokenizer.apply_chat_template(sample["prompt"], add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True).removesuffix("<end>") == sample["response"]

    for number in range(ranks):
        (addresses,) = attempt.recorded("listening", number)
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_a_run_reports_the_metrics_that_the_table_promises_and_no_others(unbroken):
    run = unbroken(1)
    reported = {name for row in files.read_rows(run.dir / "metrics.jsonl") for name in row} - {"step"}
    promised = metrics.names(settings.load(run.attempts[0].folder / "config.yaml")[0])
    assert {name.replace("eval/prompts/", "eval/") for name in reported} <= promised
    assert {name for name in promised - reported if not name.endswith(("_right", "_wrong"))} == {
        f"time/{phase}" for phase in ("read", "teach", "check", "wait")
    }


@pytest.mark.full
def test_samples_depend_on_the_seed_and_not_on_the_number_of_ranks(new_run, unbroken):
    one, two = (unbroken(ranks).samples()["train-000001.jsonl"] for ranks in (1, 2))
    assert len(two) == 8
    assert all(sample in one for sample in two)
    assert len({sample["response"] for sample in one}) > 12

    answers = []
    for seed in (0, 1):
        run = new_run({"seed": seed, "data.shuffle": False, "train.steps": 3, "train.lr": 0})
        run.go()
        answers += [[s["response"] for s in run.samples()[f"train-00000{step}.jsonl"]] for step in (1, 3)]
    # The same prompts and weights four times: in two epochs of two seeds.
    assert len({response for batch in answers for response in batch}) > 48


def pools(job):
    return torch.get_num_threads(), len(psutil.Process().children())


@pytest.mark.parametrize(("ranks", "cpus"), [(1, "1"), (1, "2"), (2, None)])
def test_thread_and_reward_pools_follow_the_allocation(new_run, ranks, cpus):
    visible = len(os.sched_getaffinity(0))
    share = min(int(cpus), visible) if cpus else max(1, visible // ranks)
    attempt = new_run().go(ranks, body=pools, variables={"RL_CPUS": cpus, "OMP_NUM_THREADS": None})
    assert attempt.results() == [(share, min(share, 8))] * ranks


def test_torchrun_starts_the_same_run_and_ray_is_never_imported(new_run, unbroken, tmp_path):
    (tmp_path / "ray.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\nraise ImportError\n")
    variables = environment()
    variables["PYTHONPATH"] += os.pathsep + str(tmp_path)
    run = new_run()
    command = [sys.executable, "-m", "tests.support.loopback_torchrun"]
    with subprocess.Popen([*command, "-m", "trainer", run.write() / "config.yaml"], env=variables) as torchrun:
        try:
            assert torchrun.wait(3 * TIMEOUT) == 0
        finally:
            torchrun.terminate()
    run.assert_equals(unbroken(2))
    assert not (tmp_path / "imported").exists()
