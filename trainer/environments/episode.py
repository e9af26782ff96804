"""Runs in an episode's own process, and answers the rank's requests with the user's code."""

import contextlib
import os
import random
import signal
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from trainer.core.errors import UserError
from trainer.environments import agents, calls, requests, results, verl_modules
from trainer.environments.classes import EnvironmentClass
from trainer.environments.modules import Modules
from trainer.environments.protocol import Description, ToolCall
from trainer.environments.requests import Plan, Request, Task, ToolResult
from trainer.environments.tools import SetUpError, Tool, load_tool
from trainer.rewards import faults
from trainer.rewards.faults import Cause, Fault
from trainer.rewards.worker import Interruptions, NetworkUse, no_fork_returns

# With these a tool objects to its arguments, even if it has asked a service first.
REFUSALS = (ValueError, LookupError, TypeError, ArithmeticError)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed % 2**63)


class UserCode:
    """The tools, the environment or the agent. The template process loads them, and each episode inherits a copy."""

    def __init__(self, plan: Plan) -> None:
        verl_modules.install()
        self.modules, self.environment = Modules(), None
        self.agent = agents.load(plan.agent, self.modules, plan.rewarded) if plan.agent else None
        found: list[tuple[str, Tool]] = []
        if target := plan.environment:
            kind, folder = self.modules.load(target)
            self.environment = EnvironmentClass(target, kind, folder, plan.environment_kwargs, plan.rewarded)
            found += [(target.setting, tool) for tool in self.environment.tools]
            if not (self.environment.takes_text or found or plan.tools):
                raise target.error("has neither `step` nor a public method to be a tool; add one, or set tools")
        found += [(each.setting, load_tool(each, *self.modules.load(each))) for each in plan.tools]
        self.tools: dict[str, Tool] = {}
        for setting, tool in found:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"{setting}: is a second tool named `{tool.name}`; rename or remove one of them")

    @property
    def description(self) -> Description:
        if self.agent:
            return Description([], takes_text=True, replay=self.agent.replay)
        environment, tools = self.environment, self.tools.values()
        replay = all(tool.replay for tool in tools) and (not environment or environment.replay)
        return Description([tool.schema for tool in tools], bool(environment and environment.takes_text), replay)


class Episode:
    """Answers each request with its result, or with a fault."""

    def __init__(self, plan: Plan, code: UserCode) -> None:
        self._plan, self._code = plan, code
        self._interruptions, self._network = Interruptions(), NetworkUse()
        self._task: Task
        signal.signal(calls.INTERRUPT, signal.SIG_IGN)
        calls.event_loop()

    def serve(self, connection: Connection) -> None:
        """Send this process's id, and then answer until the rank closes the connection."""
        with contextlib.suppress(EOFError, OSError):
            connection.send(os.getpid())
            while True:
                connection.send(self._answer(connection.recv()))
        if isinstance(outcome := self._outcome(Request("close")), Fault):
            print(outcome)

    def _answer(self, request: Request) -> Any:
        self._interruptions.calling = True
        outcome = self._outcome(request)
        self._interruptions.calling = False
        return Fault(f"{request.who} {requests.INTERRUPTED}") if self._interruptions.interrupted else outcome

    def _outcome(self, request: Request) -> Any:
        code = self._code
        owner = code.tools.get(request.value.name) if request.action == "tool" else code.agent or code.environment
        folder, self._network.connected, start = owner.folder if owner else None, False, time.process_time()
        try:
            if folder:
                self._code.modules.enter(folder)
            with no_fork_returns(folder), calls.interruptible():
                return self._perform(request)
        except calls.TimedOut:
            if request.action == "tool":
                return requests.tool_timed_out(request.value.name, self._plan.timeout)
            local = Cause.COMPUTING if time.process_time() - start > self._plan.timeout / 2 else Cause.UNKNOWN
            cause = Cause.SERVICE if self._network.connected else local
            return Fault(requests.timed_out(request, self._plan.timeout), cause)
        except results.ShapeError as error:
            return Fault(f"{request.who} {error}")
        except SetUpError as error:
            problem = faults.describe(error.__cause__ or error, folder, "it")
            return Fault(f"{request.who} raised {problem}", faults.cause_of(error, self._network.connected))
        except BaseException as error:
            return self._raised(request, error, folder)

    def _raised(self, request: Request, error: BaseException, folder: Path | None) -> ToolResult | Fault:
        quoted = str(request.value) if request.action in ("tool", "step") else ""
        refusal = request.action == "tool" and isinstance(error, REFUSALS)
        cause = faults.cause_of(error, self._network.connected and not refusal, quoted)
        declared = getattr(error, "environment_fault", False) is True
        if request.action == "tool" and not declared and cause not in (Cause.OUTAGE, Cause.SERVICE):
            return requests.failure(f"`{request.value.name}` raised {results.error_text(error, quoted)}")
        origin = agents.origin_of(error) if request.action == "agent" else ""
        return Fault(f"{request.who} raised {faults.describe(error, folder, 'it')}{origin}", cause)

    def _perform(self, request: Request) -> Any:
        environment = self._code.environment
        if request.action == "construct":
            self._task = request.value
            seed_generators(self._task.seed)
        if request.action == "tool":
            return self._call(request.value)
        if request.action == "agent" and self._code.agent:
            return self._code.agent.run(request.value, self._task)
        if not environment:
            return None
        match request.action:
            case "construct":
                return environment.construct(self._task.columns, self._plan.max_turns)
            case "reset":
                # NumPy takes no seed above 32 bits, and users pass theirs on to it.
                return environment.reset(self._task.messages, self._task.columns, self._task.seed % 2**32)
            case "step":
                return environment.step(request.value)
            case "get_reward":
                return environment.reward()
            case "close":
                return environment.close()

    def _call(self, call: ToolCall) -> ToolResult:
        tools, environment = self._code.tools, self._code.environment
        if call.name not in tools:
            known = f"The tools are: {', '.join(tools)}." if tools else "There are no tools."
            return requests.failure(results.text_of(f"there is no tool `{call.name}`. {known}"))
        if refusal := tools[call.name].refusal(call.arguments):
            return requests.failure(results.text_of(refusal))
        instance = environment and environment.instance
        return ToolResult(*tools[call.name].run(call.arguments, instance, self._task.tools_kwargs))
