"""Builds and loads a Python extension, with the compiler and the headers that Triton would take."""

import ctypes
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from trainer.doctor.findings import Finding, failed, passed

SOURCE = "#include <Python.h>\nint version(void) { return PY_VERSION_HEX; }\n"
OTHER_COMPILER = "install gcc on the nodes, load it with cluster.modules, or set cluster.env.CC"


def check() -> Finding:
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
