"""Plays a verifiers task set against the endpoint that each request names. It runs in verifiers' own Python."""

import argparse
import contextlib
import contextvars
import json
import os
import resource
import statistics
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "--rows" not in sys.argv:  # that command fills the hub's cache, and the service only reads it
    os.environ["HF_HUB_OFFLINE"] = "1"

import offline
import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.clients import EvalClientConfig, ModelContext, resolve_client
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.interception import InterceptionServer
from verifiers.v1.utils import loaders

# verifiers keeps a client for each key until it stops. Each episode has a key of its own, so it brings its own client.
CLIENT: contextvars.ContextVar[Any] = contextvars.ContextVar("client")
InterceptionServer._client = lambda server, config: CLIENT.get()


def load(taskset: str, settings: dict[str, Any]) -> vf.Env:
    """Return the task set's environment, on this node and with a harness that installs nothing."""
    settings = settings | {"taskset": settings.get("taskset", {}) | {"id": taskset}}
    roles = list(agent_config_fields(loaders.resolve_env_config(json.loads(json.dumps(settings)))))
    if len(roles) != 1:
        raise ValueError(f"it has the agents {', '.join(roles)}; only one is supported, since every call is trained")
    bundled = loaders.default_harness_id(taskset) == taskset
    defaults = {"runtime": {"type": "subprocess"}, "harness": {"id": taskset if bundled else "null"}}
    config = loaders.resolve_env_config(settings | {roles[0]: defaults | settings.get(roles[0], {})})
    agent = getattr(config, roles[0])
    offline.runtime_class(agent.runtime)
    harness = loaders.harness_class(agent.harness.id)
    offline.check_harness(harness)
    if harness.NEEDS_CONTAINER or loaders.task_type(taskset).NEEDS_CONTAINER:
        raise ValueError("it needs a container, which is not supported")
    return loaders.load_environment(config)


def application(env: vf.Env, tasks: list[vf.Task]) -> web.Application:
    async def serving(app: web.Application) -> AsyncIterator[None]:
        async with env.serving():
            yield

    async def health(request: web.Request) -> web.Response:
        return web.Response()

    async def play(request: web.Request) -> web.Response:
        given = await request.json()
        if type(index := given["task"]) is not int or not 0 <= index < len(tasks):
            raise web.HTTPBadRequest(text=f"task={index!r}: is not from 0 to {len(tasks) - 1}; write the rows again")
        endpoint = EvalClientConfig(base_url=given["base_url"], api_key_var="UNUSED_API_KEY")
        client = resolve_client(endpoint)
        client.api_key = given["api_key"]
        CLIENT.set(client)
        try:
            episode = await env.run_episode(tasks[index], ModelContext(given["model"], endpoint))
        finally:
            await client.close()
        if problem := failure(episode):
            raise web.HTTPUnprocessableEntity(text=f"task {index}: {problem}")
        return web.json_response({"reward": statistics.fmean(trace.reward for trace in episode.traces)})

    app = web.Application()
    app.cleanup_ctx.append(serving)
    app.add_routes([web.get("/health", health), web.post("/episode", play)])
    return app


def failure(episode: vf.Episode) -> str | None:
    """Return why an episode has no reward. verifiers itself would give it 0."""
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        return f"{errors[-1].type}: {errors[-1].message}" if errors else "it has failed"
    stops = {trace.stop_condition for trace in episode.traces}
    return min(stops & {"setup_timeout", "finalize_timeout", "scoring_timeout"}, default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("taskset", help="an installed task set, or a module beside this file")
    parser.add_argument("--settings", type=json.loads, default={}, help="verifiers' `env` settings, as JSON")
    parser.add_argument("--limit", type=int, help="use only this many tasks")
    parser.add_argument("--allow-host", action="append", default=[], help="a host that the task set may reach")
    parser.add_argument("--rows", action="store_true", help="print a row of training data for each task, and end")
    given = parser.parse_args()
    if not given.rows:
        offline.confine(given.allow_host)
    # A tool's server is started as a module, in another folder.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            env = load(given.taskset, given.settings)
            if not (given.limit or env.taskset.bounded):
                raise ValueError("it has no end; pass --limit")
            tasks = list(env.taskset.take(given.limit) if given.limit else env.taskset)
    except (ValueError, ImportError) as error:
        parser.exit(2, f"{given.taskset}: {error}\n")
    if given.rows:
        print(*(json.dumps({"task": index}) for index in range(len(tasks))), sep="\n")
        return
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each episode holds several sockets and pipes
    # With `handler_cancellation`, an episode's processes end when the trainer gives it up.
    options = {"handler_cancellation": True, "shutdown_timeout": 1, "backlog": 4096}
    web.run_app(application(env, tasks), host="127.0.0.1", port=int(os.environ["PORT"]), **options)


if __name__ == "__main__":
    main()
