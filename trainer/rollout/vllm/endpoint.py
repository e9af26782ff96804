"""The HTTP endpoint at which agents talk to the policy. It speaks OpenAI's chat completions."""

import asyncio
import socket

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelList

from trainer.environments.agent_pool import BACKLOG, AgentPool, Session, expired
from trainer.environments.chat import CONTEXT_FULL, MODEL, RefusalError
from trainer.rollout.vllm import chat_api

MAX_REQUEST_BYTES = 8 << 20
KEEP_ALIVE_SECONDS = 3600  # longer than a client's, which could otherwise write into a connection as it is closed


class Endpoint:
    """Implements `Server`."""

    def __init__(self, agents: AgentPool, context_length: int) -> None:
        self._agents, self._context_length = agents, context_length
        app = FastAPI(openapi_url=None, exception_handlers={RefusalError: _refused, HTTPException: _unknown})
        app.add_api_route("/v1/chat/completions", self._complete, methods=["POST"])
        app.add_api_route("/v1/models", self._models)
        options = uvicorn.Config(
            app,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(options)

    async def serve(self, listener: socket.socket) -> None:
        await self._server.serve([listener])

    async def end(self) -> None:
        self._server.should_exit = self._server.force_exit = True

    async def _models(self, request: Request) -> Response:
        self._session(request)
        card = ModelCard(id=MODEL, owned_by="slurm-rl", max_model_len=self._context_length)
        return JSONResponse(ModelList(data=[card]).model_dump())

    async def _complete(self, request: Request) -> Response:
        session = self._session(request)
        parsed = chat_api.read(await _body(request))
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # as OpenAI's clients mark one
        # Once the body has been read, the only message that can follow is that the client has disconnected.
        reply = await session.complete(parsed.call, is_retry, asyncio.ensure_future(request.receive()))
        if parsed.stream:
            return Response(chat_api.events(reply, parsed.stream_usage), media_type="text/event-stream")
        return Response(chat_api.completion(reply), media_type="application/json")

    def _session(self, request: Request) -> Session:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._agents.sessions:
            raise expired()
        return self._agents.sessions[key]


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if max(len(body), int(request.headers.get("content-length", 0))) > MAX_REQUEST_BYTES:
                message = f"The request has more than {MAX_REQUEST_BYTES >> 20} MiB. Shorten its messages."
                raise RefusalError(message, "request_too_large", 413)
    except ClientDisconnect:
        raise RefusalError("The client has closed the connection.", status=408) from None
    return bytes(body)


async def _refused(request: Request, error: RefusalError) -> Response:
    parameter = "messages" if error.code == CONTEXT_FULL else None
    body = {"message": str(error), "type": "invalid_request_error", "param": parameter, "code": error.code}
    return JSONResponse({"error": body}, error.status)


async def _unknown(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.url.path:.100} is not served. Use POST /v1/chat/completions."
    return await _refused(request, RefusalError(message, "unknown_url", error.status_code))
