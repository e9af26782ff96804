"""A tool that runs the policy's Python in an Apptainer container, as one process without a network or files.

docs/examples.md says what this protects against, and what it does not.
"""

import contextlib
import os
import random
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

START_SECONDS = 30
STARTED = b"the limits are in force\n"
OPTIONS = [
    *("--containall", "--no-init", "--cwd", "/", "--net", "--network", "none"),
    # `bind-paths` and `hostfs` are what a site mounts into every container, such as its scratch file system.
    *("--no-mount", "bind-paths,hostfs,cwd,home,tmp,sys"),
    *("--env", "PYTHONHASHSEED=0,OMP_NUM_THREADS=1,OPENBLAS_NUM_THREADS=1"),
]
# The limit on processes does not hold for root.
AS_NOBODY = ["--security", "uid:65534,gid:65534"]
# This runs in the container. Only root could raise these limits again.
PROGRAM = f"""
import os, random, resource, sys, traceback
source = sys.stdin.buffer.read().decode()
random.seed(int(sys.argv.pop()))
for name, value in (("AS", int(sys.argv.pop())), ("NPROC", 0), ("FSIZE", 0), ("CORE", 0), ("NOFILE", 64)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (value, value))
os.dup2(1, 2)
os.write(1, {STARTED!r})
try:
    exec(compile(source, "<code>", "exec"), {{"__name__": "__main__"}})
except Exception as error:
    traceback.print_exception(type(error), error, error.__traceback__.tb_next)
"""


class ContainerError(Exception):
    environment_fault = True  # the policy is not shown it, and its episode is tried again


class Interpreter:
    """An environment in TRL's shape, whose one tool is `python`. It is a class so that a recipe can set its limits."""

    def __init__(self, image: str, seconds: float = 10, memory_mib: int = 1024, output_bytes: int = 4000) -> None:
        self._image = Path(os.path.expandvars(image)).expanduser().absolute()
        self._seconds, self._memory_mib, self._output_bytes = seconds, memory_mib, output_bytes
        for name, value in (("seconds", seconds), ("memory_mib", memory_mib), ("output_bytes", output_bytes)):
            if not (isinstance(value, int | float) and value > 0):
                raise ValueError(f"environment_kwargs.{name}={value}: give a number above 0")

    def reset(self) -> None:
        """Try the container, so that a wrong set-up ends the run even if the policy seldom calls the tool."""
        if not shutil.which("apptainer"):
            raise RuntimeError("apptainer is not on the node's PATH; add its module to the cluster profile")
        if not self._image.exists():
            raise RuntimeError(f"environment_kwargs.image={self._image}: does not exist; build it, or name another")
        started, text = self._run("print('ready', end='')", max(self._seconds, START_SECONDS))
        if not (started and text == "ready"):
            raise RuntimeError(f"environment_kwargs.image={self._image}: cannot run python3 within the limits: {text}")

    def python(self, code: str) -> str:
        """Run a Python program, and return what it prints. Nothing is kept between calls.

        Args:
            code: The program. It cannot use the network, write files, or start processes or threads.
        """
        if not isinstance(code, str):
            raise TypeError("`code` must be text")
        started, text = self._run(code, self._seconds)
        if not started:
            raise ContainerError(f"the container did not start: {text}")
        return text or "[The program printed nothing.]"

    def _run(self, code: str, seconds: float) -> tuple[bool, str]:
        """Return whether the container has started, and either the program's output or Apptainer's complaint."""
        command = ["apptainer", "--quiet", "exec", *OPTIONS, *(AS_NOBODY if os.geteuid() == 0 else []), self._image]
        command += ["python3", "-u", "-c", PROGRAM, str(int(self._memory_mib * 2**20)), str(random.getrandbits(32))]
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as complaints:
            # Variables such as APPTAINER_BIND and APPTAINERENV_* would open the container, so none is passed on.
            variables = {"PATH": os.environ["PATH"], "APPTAINER_TMPDIR": scratch, "APPTAINER_CONFIGDIR": scratch}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": complaints}
            try:
                process = subprocess.Popen(command, env=variables, cwd="/", start_new_session=True, **pipes)
            except OSError as error:
                return False, str(error)
            try:
                if _send(process, code):
                    return True, self._output(process, seconds)
            finally:
                _kill(process)
                process.wait()
                process.stdout.close()
            complaints.seek(0)
            return False, complaints.read()[-500:].decode(errors="replace").strip() or "it gave no sign of life"

    def _output(self, process: subprocess.Popen[bytes], seconds: float) -> str:
        most = int(self._output_bytes)
        with _killed_after(process, seconds) as late:
            output = process.stdout.read(most + 1)
            status = process.wait() if len(output) <= most else 0
        text = output[:most].decode(errors="replace")
        if len(output) > most:
            return f"{text}\n[The program was stopped, because it printed more than {most} bytes.]"
        if late.is_set():
            return f"{text}\n[The program was stopped after {seconds:g} s.]".lstrip("\n")
        return f"{text}\n[The program ended with status {status}.]".lstrip("\n") if status else text


def _send(process: subprocess.Popen[bytes], code: str) -> bool:
    """Write the code to the container's standard input, and return whether it has begun to run."""
    with _killed_after(process, START_SECONDS):
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(code.encode(errors="replace"))
        return STARTED in process.stdout  # this reads past whatever the image prints as it starts


@contextlib.contextmanager
def _killed_after(process: subprocess.Popen[bytes], seconds: float) -> Iterator[threading.Event]:
    late = threading.Event()
    timer = threading.Timer(seconds, lambda: (late.set(), _kill(process)))
    timer.start()
    try:
        yield late
    finally:
        timer.cancel()
        timer.join()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill Apptainer and all below it. The program may have left the process group, but it cannot leave its parent."""
    if process.returncode is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
