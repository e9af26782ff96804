"""The doctor's checks of the compilers, with the real gcc and nvcc."""

import sys
import sysconfig
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from trainer.devices import compilers, kernels
from trainer.devices.probes import CudaProbe


def fails(finding, text):
    return finding.verdict == "fail" and text in finding.text


def install_prebuilt_kernels(monkeypatch, installed):
    for name in kernels.PREBUILT_PACKAGES:
        monkeypatch.setitem(sys.modules, name, module_from_spec(ModuleSpec(name, None)) if installed else None)


def test_the_compiler_and_the_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert compilers.check().verdict == "pass"
    monkeypatch.setenv("CC", "false")
    assert fails(compilers.check(), "false cannot build")
    monkeypatch.setenv("CC", "true")
    assert fails(compilers.check(), "cannot be built and loaded")
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    assert fails(compilers.check(), "has no Python.h")


def test_nvcc_is_needed_only_for_kernels_that_flashinfer_must_build(tmp_path, monkeypatch):
    for name in ("CC", "CXX", "FLASHINFER_NVCC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    install_prebuilt_kernels(monkeypatch, False)
    probe, asked = CudaProbe(0), {"attention_backend": "FLASHINFER"}
    assert probe.compiler({}).verdict == "pass"
    assert fails(probe.compiler(asked), f"there is no {tmp_path}/bin/nvcc")
    assert fails(probe.compiler(asked), "remove rollout.vllm.attention_backend=FLASHINFER")
    # The lock file's packages include a real nvcc.
    monkeypatch.setenv("CUDA_HOME", f"{sysconfig.get_path('purelib')}/nvidia/cu13")
    finding = probe.compiler(asked)
    assert finding.verdict == "pass" and "cu13/bin/nvcc and c++ build a CUDA kernel" in finding.text, finding
    monkeypatch.setenv("CXX", "false")
    assert fails(probe.compiler(asked), "false cannot build a CUDA kernel")
    install_prebuilt_kernels(monkeypatch, True)
    assert probe.compiler(asked).verdict == "pass"
