"""Runs a stage in its own process, and writes a JSON line for each case, even if that process crashes or hangs."""

import contextlib
import fnmatch
import importlib
import json
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

START = "start-up"  # the case under which a stage's imports and the machine's description are reported
TAIL_CHARACTERS = 3000

Line = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """The kit's command-line options, and its scratch folder."""

    device: str
    small: bool
    cases: str
    stage_seconds: float
    case_seconds: float
    out: Path
    scratch: Path

    @property
    def log(self) -> Path:
        return self.out.with_name(f"{self.out.name}.log")


class Worker:
    """A process that starts a stage, and then runs one case at a time on request."""

    def __init__(self, module: str, options: Options) -> None:
        context, self._log = multiprocessing.get_context("spawn"), options.log
        self._log.touch()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(module, options, theirs))
        self._process.start()
        theirs.close()

    def ask(self, case: str, seconds: float) -> Line:
        """Return the result of a case, or say how the process ended without one."""
        started, logged = time.monotonic(), self._log.stat().st_size
        try:
            self._connection.send(case)
            answered = self._connection.poll(max(seconds, 0))
            result = self._connection.recv() if answered else {"status": "timed_out"}
        except (EOFError, ConnectionError):
            self._process.join(5)
            result = {"status": "crashed", "exit_code": self._process.exitcode}
        if result["status"] == "timed_out":
            self._signal(signal.SIGUSR1)  # it logs its stacks
            time.sleep(0.5)
        if result["status"] in ("crashed", "timed_out"):
            result["log"] = self._log.read_bytes()[logged:].decode(errors="replace")[-TAIL_CHARACTERS:]
        return {"status": result["status"], "seconds": round(time.monotonic() - started, 1)} | result

    def end(self) -> None:
        """Kill the process, and whatever it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(30)

    @property
    def _pid(self) -> int:
        assert self._process.pid
        return self._process.pid

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)


def run_stage(stage: str, module: str, options: Options) -> list[Line]:
    """Run the `CASES` of a module. Each line is appended to the results as soon as it is known."""
    lines = []
    for case, result in _results(module, options):
        lines.append(line := {"stage": stage, "case": case} | result)
        with options.out.open("a") as out:
            out.write(json.dumps(_finite(line)) + "\n")
        reason = "; ".join(line.get("problems", [])) or line.get("error", "")
        print(f"{stage} {case}: {line['status']} ({line.get('seconds', 0)} s) {reason[:300]}".strip(), flush=True)
    return lines


def _results(module: str, options: Options) -> Iterator[tuple[str, Line]]:
    deadline = time.monotonic() + options.stage_seconds

    def ask(worker: Worker, case: str) -> Line:
        left = deadline - time.monotonic()
        return worker.ask(case, left if case == START else min(options.case_seconds, left))

    worker = Worker(module, options)
    try:
        start = ask(worker, START)
        cases, usable = fnmatch.filter(start.pop("cases", []), options.cases), start.pop("usable", False)
        yield START, start
        for case in cases:
            if time.monotonic() >= deadline:
                yield case, {"status": "not_run", "error": "the stage ran out of time; run it alone with --cases"}
                continue
            if not usable:
                worker.end()
                worker = Worker(module, options)
                start = ask(worker, START)
            result = ask(worker, case) if start["status"] == "passed" else start
            usable = result.pop("usable", False)
            yield case, result
    finally:
        worker.end()


def _serve(module: str, options: Options, connection: Connection) -> None:
    """Run cases in the worker's process. Each result says whether the process is still `usable` for another case."""
    import faulthandler

    os.setpgid(0, 0)
    log = os.open(options.log, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    machine: Any = None
    while case := connection.recv():
        print(f"=== {module} {case}", flush=True)
        try:
            if case == START:
                from gpu_kit.machine import Machine

                machine = Machine(options)
                cases = importlib.import_module(module).CASES
                result = machine.describe() | {"cases": list(cases)}
            else:
                result = cases[case](machine)
            result = {"status": "failed" if result.get("problems") else "passed"} | result
        except Exception as error:
            traceback.print_exc()
            text = f"{type(error).__name__}: {error}"[:TAIL_CHARACTERS]
            result = {"status": "error", "error": text, "log": traceback.format_exc()[-TAIL_CHARACTERS:]}
        connection.send(result | {"usable": machine is not None and machine.tidy_up()})


def _finite(value: Any) -> Any:
    """Return the value with short numbers, and with NaN and infinity as text, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else str(value)
    return value
