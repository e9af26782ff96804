"""A rank's services with real processes, but without the engines."""

import asyncio
import contextlib
import os
import resource
import socket
import urllib.request
from unittest import mock

import pytest
from torch.distributed import HashStore

from tests.support import services
from tests.support.harness import until
from trainer.config import Config
from trainer.core.attempt import Attempt
from trainer.core.errors import ServiceError
from trainer.records.inputs import NONE
from trainer.runtime.monitor import Monitor
from trainer.services import supervisor, tunnel
from trainer.services.rank import Services


@pytest.fixture
def start(tmp_path):
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:

        def start(judge):
            values = {"runs_dir": str(tmp_path), "model": {"path": "none"}, "data": {"train": "none"}}
            config = Config.model_validate(values | {"services": {"judge": judge}})
            config.run_dir.mkdir()
            started = Services(
                config, NONE, Monitor(Attempt(node="n", folder=tmp_path)), HashStore(), "127.0.0.1", "cpu"
            )
            stack.callback(started.close)
            return started.watch, os.environ["RL_SERVICE_JUDGE_URL"]

        yield start
    assert not services.processes(tmp_path)


def with_urllib(url):
    return urllib.request.urlopen(url, b"12ab").read()


def with_httpx(url):
    import httpx

    httpx.post(url, content=b"12ab")


def with_requests(url):
    import requests

    requests.post(url, b"12ab")


def with_openai(url):
    import openai

    openai.OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions.create(model="judge", messages=[])


def with_aiohttp(url):
    import aiohttp

    async def post():
        async with aiohttp.ClientSession() as session:
            await session.post(url, data=b"12ab")

    asyncio.run(post())


OTHERS = [pytest.param(each, marks=pytest.mark.full) for each in (with_httpx, with_requests, with_openai, with_aiohttp)]


@pytest.mark.parametrize("call", [with_urllib, *OTHERS])
def test_a_dropped_call_is_known_however_the_client_reports_it(start, tmp_path, call):
    watch, url = start(services.judge(tmp_path, dies_at=1, deaths=1))
    mark, before = watch.mark, services.processes(tmp_path)
    with pytest.raises(Exception, match=r"(?i)connect"):
        call(url)
    assert watch.review(mark, failed=False).result(120) and not any(each.is_running() for each in before)
    assert with_urllib(url) == b"0.5" and not watch.review(watch.mark, failed=True).result(120)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"command": ["sleep", "600"], "start_minutes": 0.01}, "start_minutes=0.01 (nothing listens on 127.0.0.1:"),
        pytest.param({"ready": "/wrong", "start_minutes": 0.2}, "/wrong gives the status 404", marks=pytest.mark.full),
        pytest.param({"command": ["./gone"]}, "cannot start: ./gone: No such file", marks=pytest.mark.full),
    ],
)
def test_a_service_that_is_not_ready_says_why(start, tmp_path, changes, words):
    with pytest.raises(ServiceError) as raised:
        start(services.judge(tmp_path, **changes))
    assert words in str(raised.value)


@pytest.mark.full
def test_a_service_that_listens_elsewhere_is_told_where(start, tmp_path):
    judge = services.judge(tmp_path, start_minutes=0.2)
    (tmp_path / "judge.py").write_text(services.SERVER.replace('int(os.environ["PORT"])', "0"))
    with pytest.raises(ServiceError, match=r"It listens on 127\.0\.0\.1:\d+ instead"):
        start(judge)


def test_a_service_may_open_many_files_and_reports_no_usage(start, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.environ.pop("VLLM_NO_USAGE_STATS", None)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        start(services.judge(tmp_path))
        of_rank = resource.getrlimit(resource.RLIMIT_NOFILE)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    server = next(each for each in services.processes(tmp_path) if "judge.py" in each.cmdline())
    assert server.rlimit(resource.RLIMIT_NOFILE) == of_rank == (min(hard, 65536), hard)
    assert server.environ()["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.full
@pytest.mark.parametrize("failed", [True, False])  # a tool's time-out is no failure, and a reward may catch its own
def test_a_service_that_hangs_is_restarted(start, tmp_path, monkeypatch, failed):
    monkeypatch.setattr(supervisor, "TRUST_SECONDS", 600 * failed)
    watch, url = start(services.judge(tmp_path, start_minutes=0.15))
    next(each for each in services.processes(tmp_path) if "judge.py" in each.cmdline()).suspend()
    assert watch.review(watch.mark, failed).result(120) and with_urllib(url) == b"0.5"
    assert "GET /health fails with TimeoutError" in (tmp_path / "notices").read_text()


@pytest.mark.full
def test_a_server_that_cannot_bind_its_port_again_at_once_is_waited_for(start, tmp_path):
    judge = services.judge(tmp_path, dies_at=1, deaths=1)
    (tmp_path / "judge.py").write_text(
        services.SERVER.replace("request_queue_size = 128", "allow_reuse_address = False")
    )
    watch, url = start(judge)
    mark = watch.mark
    with pytest.raises(ConnectionError):
        with_urllib(url)
    assert watch.review(mark, failed=True).result(180) and with_urllib(url) == b"0.5"


def test_the_tunnel_admits_only_those_with_the_token(start, tmp_path):
    port = int(start(services.judge(tmp_path))[1].rpartition(":")[2])
    gate = tunnel.gate("127.0.0.1", port, b"right").port
    right, wrong = (tunnel.entrance("127.0.0.1", gate, token).port for token in (b"right", b"wrong"))
    assert urllib.request.urlopen(f"http://127.0.0.1:{right}", b"1a" * (1 << 20)).read() == b"0.5"
    with pytest.raises(OSError, match=r"closed|reset|Broken pipe"):  # by how far the client has got when it is cut off
        with_urllib(f"http://127.0.0.1:{wrong}")
    with socket.create_connection(("127.0.0.1", gate)) as direct:
        direct.sendall(b"GET /health HTTP/1.0\r\n\r\n".ljust(tunnel.PROOF_BYTES))
        assert len(direct.makefile("rb").read()) == tunnel.CHALLENGE_BYTES


@pytest.mark.full
def test_a_service_gets_only_the_gpus_that_the_ranks_leave(tmp_path):
    values = {"runs_dir": str(tmp_path), "model": {"path": "none"}, "data": {"train": "none"}}
    counts = {"a": 2, "b": 0, "c": 1}
    wanted = {name: services.judge(tmp_path, gpus=count) for name, count in counts.items()}
    (config := Config.model_validate(values | {"services": wanted})).run_dir.mkdir()
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="3,4,5,6,7", LOCAL_WORLD_SIZE="2"):
        started = Services(config, NONE, Monitor(Attempt(node="n")), HashStore(), "127.0.0.1", "cuda")
    seen = {each.environ()["CUDA_VISIBLE_DEVICES"] for each in services.processes(tmp_path)}
    started.close()
    assert seen == {"5,6", "", "7"}
    until(lambda: not services.processes(tmp_path))
