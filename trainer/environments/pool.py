"""Gives each episode a process for its tools and its environment, while generation goes on."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from trainer.config import Config
from trainer.core import secrets
from trainer.core.errors import UserError
from trainer.core.signals import STOP_SIGNALS
from trainer.data.messages import Message
from trainer.data.rows import Row
from trainer.environments import requests, results, specs
from trainer.environments.processes import EpisodeProcess, TemplateProcess, fault
from trainer.environments.protocol import Description, Environment, EnvironmentFaultError, StepResult, ToolCall
from trainer.environments.requests import Plan, Request, Task, ToolResult
from trainer.rewards import Score
from trainer.rewards.faults import Fault
from trainer.rewards.processes import CLEAN_UP_SECONDS, Output

CLOSED = "the environment has been closed"


def columns_of(row: Row) -> dict[str, Any]:
    """Return the keyword arguments that `reset` can take from a row."""
    known = {"extra_info": row.extra_info, "ground_truth": row.ground_truth, "data_source": row.data_source}
    return row.extra_info | known | {"prompt": row.messages} | (row.columns or {})


def task_of(row: Row, seed: int) -> Task:
    columns = columns_of(row)
    return Task(row.messages, columns, row.extra_info.get("tools_kwargs") or columns.get("tools_kwargs"), seed)


class Ending(Protocol):
    """Something that runs on the pool's thread, and that the pool ends when it is closed."""

    async def end(self) -> None: ...


class EnvironmentPool:
    """Implements `Environments`. One thread talks to all processes, and completes the futures."""

    def __init__(self, config: Config, source: Callable[[Path], Path] = specs.unchanged) -> None:
        """`source` maps a file that the settings name to the copy that is to be loaded."""
        owner = "the agent" if config.agent else "the environment"
        self._config, self._source, self._output = config, source, Output(owner)
        self._ready: Future[Description] = Future()
        self._loop, self._closing, self._lock = asyncio.new_event_loop(), asyncio.Event(), threading.Lock()
        self._closed = False
        self._templates: list[TemplateProcess] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self.playing: set[Ending] = set()
        self.plan: Plan
        self._thread = threading.Thread(target=self._run, daemon=True, name="environments")
        self._thread.start()

    def wait_until_ready(self) -> None:
        """Wait until the files are loaded. Raises UserError if one does not import, or a shape is wrong."""
        self._ready.result()

    @property
    def description(self) -> Description:
        return self._ready.result()

    def open(self, row: Row, seed: int) -> Environment:
        return _Environment(self, task_of(row, seed))

    def close(self) -> None:
        """Close the episodes that are still open, and wait until no process is left."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def schedule(self, work: Callable[[], Any]) -> bool:
        """Have the pool's thread run an async function. Return False if the pool is closed."""
        with self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(self._start, work)
            return not self._closed

    async def fork(self) -> EpisodeProcess:
        """Return a new process, after restarting the template process if it has died."""
        for _ in range(2):
            if not self._templates[-1].alive:
                self._templates.append(TemplateProcess(self.plan, self._output))
            with contextlib.suppress(ConnectionError):
                return await self._templates[-1].fork()
        raise fault("the process that imports the tools and the environment has died twice in a row")

    def _start(self, work: Callable[[], Any]) -> None:
        task = self._loop.create_task(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _run(self) -> None:
        # Slurm signals every process of the job step. The template process inherits this mask, and so survives that.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        try:
            self.plan = _plan(self._config, self._source)
            self._templates.append(TemplateProcess(self.plan, self._output))
            self._templates[0].loaded.add_done_callback(self._note_loaded)
        except Exception as error:
            self._ready.set_exception(error)
        await self._closing.wait()
        await asyncio.sleep(0)  # so that every call that was scheduled has begun
        for environment in list(self.playing):
            self._start(environment.end)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLEAN_UP_SECONDS)
        await asyncio.gather(*(template.close() for template in self._templates))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _note_loaded(self, loaded: asyncio.Future[Description | Fault]) -> None:
        if isinstance(outcome := loaded.result(), Fault):
            self._ready.set_exception(UserError(secrets.mask(str(outcome))))
        else:
            self._ready.set_result(outcome)


def _plan(config: Config, source: Callable[[Path], Path]) -> Plan:
    return Plan(
        environment=specs.environment_target(config, source),
        environment_kwargs=dict(config.environment_kwargs),
        tools=specs.tool_targets(config, source),
        rewarded=config.calls_reward or not config.scores,
        max_turns=config.rollout.max_turns,
        timeout=config.scoring.timeout_seconds,
        agent=specs.agent_target(config, source) or specs.agent_command(config, source),
    )


class _Environment:
    """Implements `Environment`. Its process is forked when it is first needed, and again after it had to be killed."""

    def __init__(self, pool: EnvironmentPool, task: Task) -> None:
        self._pool, self._task = pool, task
        self._process: EpisodeProcess | None = None
        self._history: list[tuple[Request, Any]] = []
        self._running: asyncio.Task[Any] | None = None
        self._error: EnvironmentFaultError | None = None

    def reset(self) -> Future[list[Message]]:
        return self._submit(self._reset)

    def step(self, reply: str, calls: Sequence[ToolCall]) -> Future[StepResult]:
        return self._submit(lambda: self._run_tools(calls) if calls else self._step(reply))

    def finish(self) -> Future[Score]:
        return self._submit(self._finish)

    def close(self) -> None:
        self._pool.schedule(self.end)

    async def end(self) -> None:
        self._error = fault(CLOSED)
        self._pool.playing.discard(self)
        if self._running and self._running.cancel():
            await asyncio.wait([self._running])
        process, self._process, self._history = self._process, None, []
        if process:
            await process.close(self._pool.plan.timeout)

    def _submit[Result](self, work: Callable[[], Awaitable[Result]]) -> Future[Result]:
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        async def run() -> None:
            try:
                if self._error:
                    raise self._error
                self._running = asyncio.current_task()
                self._pool.playing.add(self)
                future.set_result(await work())
            except asyncio.CancelledError:
                future.set_exception(fault(CLOSED))
            except OSError as error:
                self._error = fault(f"the environment's process cannot be started ({error})")
                future.set_exception(self._error)
            except Exception as error:
                self._error = error if isinstance(error, EnvironmentFaultError) else self._error
                future.set_exception(error)

        if not self._pool.schedule(run):
            future.set_exception(fault(CLOSED))
        return future

    async def _reset(self) -> list[Message]:
        return await self._ask(Request("reset")) if self._pool.plan.environment else self._task.messages

    async def _step(self, reply: str) -> StepResult:
        if not (self._pool.plan.environment and self._pool.description.takes_text):
            return StepResult([], done=True)
        return await self._ask(Request("step", reply))

    async def _finish(self) -> Score:
        return await self._ask(Request("get_reward")) if self._pool.plan.environment else Score(0.0)

    async def _run_tools(self, calls: Sequence[ToolCall]) -> StepResult:
        messages, rewards = [], []
        for call in calls:
            result = ToolResult(results.text_of(call.error)) if call.error else await self._ask(Request("tool", call))
            text = secrets.mask(result.text) if result.failed else result.text
            messages.append({"role": "tool", "name": results.text_of(call.name), "content": text})
            rewards += [] if result.reward is None else [result.reward]
        return StepResult(messages, tool_rewards=rewards)

    async def _ask(self, request: Request) -> Any:
        process, timeout = self._process or await self._rebuild(), self._pool.plan.timeout
        try:
            answer = await process.ask(request, timeout)
        except TimeoutError:
            self._process, late = None, requests.timed_out(request, timeout)
            if request.action != "tool":
                raise fault(late) from None
            if not self._pool.description.replay:
                raise fault(
                    f"{late} and was killed, and `replay = False` forbids repeating the earlier calls"
                ) from None
            return requests.tool_timed_out(request.value.name, timeout)
        self._history.append((request, answer))
        return answer

    async def _rebuild(self) -> EpisodeProcess:
        """Fork a process, and bring it to the episode's state by repeating the requests that have been answered."""
        plan = self._pool.plan
        process = self._process = await self._pool.fork()
        for request, earlier in [(Request("construct", self._task), None), *self._history]:
            try:
                answer = await process.ask(request, plan.timeout)
            except TimeoutError:
                raise fault(requests.timed_out(request, plan.timeout)) from None
            if plan.environment and answer != earlier:
                raise fault(f"{request.who} gave another result when it was repeated, after a tool had been killed")
        return process
