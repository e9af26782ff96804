"""Checks the compilers and headers that Triton and FlashInfer would use, by building small programs with them."""

import ctypes
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from trainer.records.findings import Finding, failed, passed

SOURCE = "#include <Python.h>\nint version(void) { return PY_VERSION_HEX; }\n"
CUDA_SOURCE = "#include <cuda_runtime.h>\n__global__ void fill(float *place) { *place = 1; }\n"
OTHER_COMPILER = "install gcc on the nodes, load it with cluster.modules, or set cluster.env.CC"


def check() -> Finding:
    """Build and load a Python extension, as Triton does for every kernel."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        return failed(f"CC={compiler} is no program" if compiler else "there is no gcc or clang", OTHER_COMPILER)
    headers = Path(sysconfig.get_path("include", sysconfig.get_default_scheme().replace("_local", "_prefix")))
    if not (headers / "Python.h").exists():
        return failed(f"{headers} has no Python.h", "install Python's headers on the nodes (python3.12-dev)")
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or tempfile.gettempdir())
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            source, library = Path(folder, "probe.c"), Path(folder, "probe.so")
            source.write_text(SOURCE)
            command = [compiler, str(source), "-shared", "-fPIC", f"-I{headers}", "-o", str(library)]
            built = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if built.returncode:
                return failed(f"{compiler} cannot build an extension ({built.stderr.strip()[:300]})", OTHER_COMPILER)
            ctypes.CDLL(str(library))
    except OSError as error:
        return failed(f"a library cannot be built and loaded in {cache} ({error})", "change cluster.cache_dir")
    return passed(f"{compiler} builds against {headers / 'Python.h'}")


def check_nvcc(other_remedy: str) -> Finding:
    """Compile a CUDA kernel with the nvcc that FlashInfer would use, and link it with its C++ compiler."""
    remedy = f"give the nodes a CUDA toolkit and g++ with cluster.modules or cluster.env.CUDA_HOME, or {other_remedy}"
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    usual = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    nvcc, linker = os.environ.get("FLASHINFER_NVCC", usual), os.environ.get("CXX", "c++")
    if missing := [program for program in (nvcc, linker) if not shutil.which(program)]:
        return failed(f"FlashInfer must build its kernels, and there is no {' and no '.join(missing)}", remedy)
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text(CUDA_SOURCE)
        for command in (
            [nvcc, *host, "-Xcompiler", "-fPIC", "-c", "probe.cu", "-o", "probe.o"],
            [linker, "-shared", "probe.o", "-o", "probe.so"],
        ):
            built = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if built.returncode:
                return failed(f"{command[0]} cannot build a CUDA kernel ({built.stderr.strip()[:300]})", remedy)
    return passed(f"{nvcc} and {linker} build a CUDA kernel")
