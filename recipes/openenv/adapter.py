"""Plays an episode on an OpenEnv server, as one WebSocket session. It needs nothing of OpenEnv's own."""

import contextlib
import json
import os
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

# `reset` is offered these beside the row's own columns.
NOT_COLUMNS = ("prompt", "ground_truth", "data_source", "extra_info")


class Session:
    """A game whose rules are in the service that `service` names.

    The reply becomes the action's `action_field`, and without one it must be the whole action as JSON. The policy is
    shown the observation's `observation_field`, and without one all of it as JSON.
    """

    def __init__(self, service: str, action_field: str | None = None, observation_field: str | None = None) -> None:
        variable = f"RL_SERVICE_{service.upper().replace('-', '_')}_URL"
        if variable not in os.environ:
            raise ValueError(f"environment_kwargs.service={service}: {variable} is not set; name one of `services`")
        self._url = os.environ[variable].replace("http", "ws", 1) + "/ws"
        self._action_field, self._observation_field = action_field, observation_field
        self._closing = contextlib.ExitStack()

    def reset(self, seed: int, **row: Any) -> str:
        session = connect(self._url, proxy=None, open_timeout=None, ping_interval=None, max_size=None)
        self._socket = self._closing.enter_context(session)
        columns = {name: value for name, value in row.items() if name not in NOT_COLUMNS}
        return self._outcome(self._ask("reset", columns | {"seed": seed}))[0]

    def step(self, reply: str) -> tuple[str, float, bool]:
        text = reply.rpartition("</think>")[2].strip()
        try:
            action = {self._action_field: text} if self._action_field else json.loads(text)
        except (ValueError, RecursionError):
            action = None
        if not isinstance(action, dict):
            return "Answer with only a JSON object.", 0.0, False
        answer = self._ask("step", action)
        if answer["type"] == "error" and answer["data"]["code"] == "VALIDATION_ERROR":  # the policy's mistake
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in answer["data"]["errors"])
            return f"That is not a valid action. {'; '.join(problems)}", 0.0, False
        return self._outcome(answer)

    def close(self) -> None:
        self._closing.close()

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(ConnectionClosed):  # a server that is full has said so before it closed the session
            self._socket.send(json.dumps({"type": kind, "data": data}))
        return json.loads(self._socket.recv())

    def _outcome(self, answer: dict[str, Any]) -> tuple[str, float, bool]:
        data = answer["data"]
        if answer["type"] == "error" and data["code"] == "CAPACITY_REACHED":
            raise ConnectionError(
                f"the OpenEnv server admits only {data['max_sessions']} at once; "
                "raise its --sessions, or lower rollout.concurrent_episodes"
            )
        if answer["type"] == "error":
            raise RuntimeError(f"the OpenEnv server answered {data['code']}: {data['message']}")
        shown, field = (
            {name: value for name, value in data["observation"].items() if name != "metadata"},
            self._observation_field,
        )
        if field and field not in shown:
            raise ValueError(f"environment_kwargs.observation_field={field}: the observation has {', '.join(shown)}")
        shown = shown[field] if field else shown
        return (
            shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False),
            data["reward"] or 0.0,
            data["done"],
        )
