"""How long a rank waits for a slow judge: `python -m benchmarks.judge`. Each call is an HTTP request on loopback."""

import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from trainer.rewards import Score
from trainer.rewards.calls import Limits
from trainer.rewards.pool import RewardPool

REWARD = """
import aiohttp

async def compute_score(url):
    async with aiohttp.ClientSession() as session, session.get(url) as response:
        return float(await response.text())
"""
# Calls, seconds for each, workers, concurrency, and calls per minute.
CASES = [(64, 2.0, 1, 64, None), (64, 2.0, 2, 64, None), (256, 0.5, 1, 64, None), (64, 0.5, 1, 64, 1200)]


class Judge(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(float(self.path[1:]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"1")

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Server(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (file := Path(folder) / "judge.py").write_text(REWARD)
        for calls, seconds, workers, concurrency, rate in CASES:
            pool = RewardPool(str(file), None, workers, 60, limits=Limits(concurrency, rate))
            pool.wait_until_ready()
            arguments, began = {"url": f"http://127.0.0.1:{server.server_port}/{seconds}"}, time.monotonic()
            outcomes = [future.result() for future in [pool.submit(arguments, seed) for seed in range(calls)]]
            taken = time.monotonic() - began
            pool.close(wait=True)
            assert outcomes == [Score(1.0)] * calls, outcomes
            limit = f", {rate} calls per minute" if rate else ""
            print(
                f"{calls} calls of {seconds:g} s, {workers} worker(s), concurrency {concurrency}{limit}: {taken:.2f} s"
            )
        server.shutdown()


if __name__ == "__main__":
    main()
