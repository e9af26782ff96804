"""Each check passes and fails where it should. What a GPU would report is made up."""

import configparser
import ctypes
import importlib.metadata
import os
import shutil
import sys
import types
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import constants

from launcher.commands.doctor.tally import Tally
from launcher.runs.attempts import Failure
from tests.support import hub as stand_in
from tests.support.doctor_report import closed_port
from trainer.core.attempt import Attempt
from trainer.core.errors import UserError
from trainer.devices import cuda, kernels, probes
from trainer.devices.probes import GIB, MIB, CpuProbe, CudaProbe, Memory
from trainer.doctor import collectives, engines, folder, hub, packages

ROOT = Path(__file__).parents[3]


def warns(finding, text):
    return finding.verdict == "warning" and text in finding.text


def fails(finding, text):
    return finding.verdict == "fail" and text in finding.text


def install_prebuilt_kernels(monkeypatch, installed):
    for name in kernels.PREBUILT_PACKAGES:
        monkeypatch.setitem(sys.modules, name, module_from_spec(ModuleSpec(name, None)) if installed else None)


def test_the_versions_are_those_of_the_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    train = set(setup["options.extras_require"]["train"].split())
    ours = {f"{name}=={version}" for name, version in (packages.PINNED | packages.OPTIONAL).items()}
    ours |= {f"{name}>={version}" for name, version in packages.MINIMUM.items()}
    locked = set((ROOT / "requirements.lock").read_text().split())
    assert train <= ours <= train | locked | set(setup["options"]["install_requires"].split())


@pytest.mark.parametrize(
    ("name", "version", "said"),
    [("vllm", "0.35.1", "has vllm 0.35.1 instead of 0.35.0"), ("transformers", "5.9.0", "5.25 or later")],
)
def test_other_versions_fail(monkeypatch, name, version, said):
    versions = packages.PINNED | packages.MINIMUM | {"torch": packages.PINNED["torch"] + "+cu130"}
    versions["fla-core"] = "0.5.0"
    monkeypatch.setattr(importlib.metadata, "version", versions.get)
    assert packages.check().verdict == "pass" and "without fla-core" in str(packages.check())
    versions[name] = version
    assert fails(packages.check(), said)


def test_an_old_python_says_so(capsys):
    with mock.patch.dict(os.environ, RANK="3", RL_NODE="n2"), mock.patch.object(sys, "version_info", (3, 9)):  # noqa: SIM117
        with pytest.raises(SystemExit):
            exec((ROOT / "launcher/commands/doctor/boot.py").read_text(), {"__name__": "__main__"})
    tally = Tally()
    tally.add(capsys.readouterr().out)
    assert fails(dict(tally.settled(4, final=True))["Python"], "set cluster.python to a Python 3.12")


def test_a_rank_whose_files_never_come_is_named(tmp_path):
    assert fails(folder.check(Attempt(0, 2, folder=tmp_path), timeout=0), "no file from rank 1")
    assert folder.check(Attempt(1, 2, folder=tmp_path), timeout=0).verdict == "pass"


@pytest.mark.parametrize(
    ("prebuilt", "chosen", "verdict", "said"),
    [
        (False, False, "pass", "need flashinfer_jit_cache and flashinfer_cubin"),
        (True, True, "pass", "FlashInfer's kernels load on every rank"),
        (True, False, "fail", "installed but cannot be used"),
    ],
)
def test_the_chosen_kernels_are_named(monkeypatch, prebuilt, chosen, verdict, said):
    install_prebuilt_kernels(monkeypatch, prebuilt)
    with mock.patch.dict(os.environ), mock.patch.dict(sys.modules):
        device = types.SimpleNamespace(kernels=kernels.Kernels())
    assert device.kernels.flashinfer is False
    device.kernels.flashinfer = chosen
    finding = CudaProbe(0).kernels(device)
    assert finding.verdict == verdict and said in finding.text


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return tmp_path


def test_the_hubs_cache_must_be_writable_and_offline_be_the_login_nodes(hub_cache, monkeypatch):
    (hub_cache / "mark").touch()
    assert hub.check_cache("mark").text.endswith("the login node shares it")
    assert hub.check_cache("other").text.endswith("the login node does not share it")
    with mock.patch.object(constants, "HF_HUB_CACHE", str(hub_cache / "mark/below")):
        assert warns(hub.check_cache("mark"), "cannot be written")
    with mock.patch.object(shutil, "disk_usage", return_value=types.SimpleNamespace(free=MIB)):
        assert warns(hub.check_cache("mark"), "free some space")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.check_cache("mark").verdict == "pass"
    assert warns(hub.check_cache("other"), "is not the folder into which the login node fetches")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache / "missing"))
    assert warns(hub.check_cache(""), "cannot be read")


def test_nodes_must_reach_the_configured_hub_unless_they_are_offline(hub_cache, monkeypatch):
    with stand_in.served() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        assert hub.check_connection(0).verdict == "pass"  # a mirror that lacks the model
        server.publish(hub.PUBLIC_MODEL, {"config.json": "{}"})
        assert hub.check_connection(0).verdict == "pass"
        assert hub.check_connection(1).verdict == "not applicable" and len(server.requests) == 2
        with mock.patch.object(stand_in.Handler, "do_HEAD", lambda handler: handler.answer(403, b"", {})):
            assert warns(hub.check_connection(0), "HTTP status 403")
    with closed_port() as port:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        assert warns(hub.check_connection(0), "set cluster.offline=true")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert hub.check_connection(0).verdict == "not applicable"


@pytest.mark.parametrize(("version", "verdict", "said"), [(12080, "fail", "CUDA 12.8"), (13010, "pass", "CUDA 13.1")])
def test_the_driver_must_match_torch(monkeypatch, version, verdict, said):
    library = types.SimpleNamespace(cuDriverGetVersion=lambda place: setattr(place._obj, "value", version))
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    finding = CudaProbe(0).driver()
    assert finding.verdict == verdict and said in finding.text


def gpus(right=True, **changes):
    answers = {"device_count": 4, "set_device": None, "get_device_name": "Made-up", "get_device_capability": (9, 0)}
    answers |= {"mem_get_info": (79 * GIB, 80 * GIB)} | changes
    fakes = {name: mock.create_autospec(getattr(torch.cuda, name), return_value=answers[name]) for name in answers}

    def copy_to_gpu(tensor, device, dtype):
        return (tensor if right else 1 - tensor).type(dtype)

    with mock.patch.multiple(torch.cuda, **fakes), mock.patch.object(torch.Tensor, "to", copy_to_gpu):
        return CudaProbe(1).gpus(4, 0.6)


def test_gpus_must_be_there_recent_free_and_right():
    assert gpus().verdict == "pass" and probes.multiplies_correctly(torch.device("cpu"))
    assert fails(gpus(device_count=1), "sees 1 GPU(s) on a node with 4")
    assert fails(gpus(get_device_capability=(7, 5)), "Ampere")
    assert fails(gpus(mem_get_info=(40 * GIB, 80 * GIB)), "GPU 1 has 40.0 of 80.0 GiB free")
    assert fails(gpus(right=False), "gives a wrong matrix product")


def test_collectives_must_be_right_and_on_gpus_fast():
    assert collectives.judge(CudaProbe(0), 8, 0.001, False).text.endswith("8 ranks at 470 GB/s")
    assert fails(collectives.judge(CudaProbe(0), 8, 0.4, False), "1.17 GB/s, less than 5")
    assert fails(collectives.judge(CpuProbe(), 2, 0.001, True), "wrong sum")


def test_nvlink_between_nodes_must_be_faster_than_the_network():
    probe, one_link = CudaProbe(0), 48e9
    assert collectives.judge(probe, 2, probe.message_bytes / one_link, False).verdict == "pass"
    assert fails(collectives.judge_nvlink(probe, "rack1", one_link, False), "rack1 at 48 GB/s, less than 200")
    assert collectives.judge_nvlink(probe, "rack1", 550e9, False).verdict == "pass"
    assert fails(collectives.judge_nvlink(probe, "rack1", 550e9, True), "wrong sum")


@pytest.mark.parametrize(
    ("asleep", "pooled", "verdict"), [(4 * GIB, 34 * MIB, "pass"), (48 * GIB, 34 * MIB, "fail"), (4 * GIB, 0, "fail")]
)
def test_sleep_must_give_the_memory_back(monkeypatch, asleep, pooled, verdict):
    cumem = mock.Mock()
    cumem.CuMemAllocator.get_instance().get_current_usage.return_value = pooled
    monkeypatch.setitem(sys.modules, "vllm.device_allocator.cumem", cumem)
    others = 20 * GIB
    generating, training = Memory(others + 48 * GIB, 0, 0), Memory(others + asleep + 300 * MIB, 0, 300 * MIB)
    assert CudaProbe(0).sleep(others, generating, training).verdict == verdict


def test_offload_must_give_the_memory_back():
    training = Memory(0, 400 * MIB, 300 * MIB)
    assert engines.offload(CudaProbe(0), Memory(0, 110 * MIB, 0), training).verdict == "pass"
    assert fails(engines.offload(CudaProbe(0), Memory(0, 400 * MIB, 0), training), "gets back 0 MiB")
    assert fails(engines.offload(CpuProbe(), Memory(0, 0, 4), training), "keeps 4 of its")


@pytest.mark.parametrize(
    ("error", "norm", "verdict"),
    [(1.01, 2.0, "pass"), (1.06, 2.0, "fail"), (float("nan"), 2.0, "fail"), (1, 0, "fail")],
)
def test_the_step_needs_agreement_and_a_gradient(error, norm, verdict):
    row = {"train/prob_error": error, "train/grad_norm": norm, "train/skipped_updates": 0}
    assert engines.step(row, engines.MOST_PROB_ERROR[torch.bfloat16]).verdict == verdict


def test_a_crash_fails_the_check_that_its_own_rank_was_in():
    tally = Tally()
    for rank, check in [(0, "Python"), (1, "Python"), (1, "nodes' folder")]:
        tally.add(f"{rank}: doctor | {rank} | n{rank} | {check} | pass | fine")
    assert tally.blame(Failure("crash", "Segmentation fault", 1, "n1"))
    found = dict(tally.settled(2, final=True))
    assert [finding.verdict for finding in found.values()][:4] == ["pass", "not run", "fail", "not run"]
    assert found["packages"].text.startswith("on n1: Segmentation fault; reinstall")


def test_a_gpu_rank_refuses_an_allocator_that_the_launcher_did_not_see(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync")
    with pytest.raises(UserError, match="no memory pools"):
        cuda.Cuda(0, "auto")
