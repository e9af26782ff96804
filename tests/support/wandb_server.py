"""A small W&B server on loopback, which answers what the real client asks when it logs or syncs a run."""

import contextlib
import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "feedface"
CLOSED = "http://127.0.0.1:9"
# With these, neither client contacts anything but loopback.
LOOPBACK_ONLY = {
    "WANDB_BASE_URL": CLOSED,
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": CLOSED,
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


class Server(ThreadingHTTPServer):
    """Keeps each run's history as lines, which the client writes at offsets of its choice."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(dict)  # by id: what the client has said about the run
        self.lines = defaultdict(list)
        self.received = defaultdict(list)  # every step that was sent, also if it replaced a line
        self.status = 200  # of every answer

    def steps(self, run):
        return [json.loads(line)["_step"] for line in self.lines[run]]

    def answer(self, query, variables):
        name = re.search(r"(?:query|mutation) (\w+)", query)[1]
        if name == "UpsertBucket":
            run = self.runs[variables.get("name") or variables["id"]]
            run.update({key: value for key, value in variables.items() if value})
            project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": run.get("entity", "me")}}
            bucket = {"id": run["name"], "name": run["name"], "displayName": run["displayName"], "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.lines[run["name"]])}}}
        if name == "RunResumeStatus":
            if (run := variables["name"]) not in self.runs:
                return {"model": {"bucket": None}}
            bucket = {"id": run, "name": run, "config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            bucket |= {"historyLineCount": len(self.lines[run]), "historyTail": json.dumps(self.lines[run][-1:])}
            return {"model": {"bucket": bucket | {"eventsTail": "[]", "eventsLineCount": 0, "logLineCount": 0}}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}
        return None  # such as anything about artifacts

    def stream(self, run, body):
        if history := body.get("files", {}).get("wandb-history.jsonl"):
            self.lines[run][history["offset"] : history["offset"] + len(history["content"])] = history["content"]
            self.received[run] += [json.loads(line)["_step"] for line in history["content"]]
        self.runs[run].update({key: body[key] for key in ("exitcode", "preempting") if key in body})
        return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content, server, answer = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server, {}
        if server.status == 200 and self.path.endswith(("/graphql", "/file_stream")):
            body = json.loads(gzip.decompress(content) if self.headers["Content-Encoding"] == "gzip" else content)
            if self.path.endswith("/graphql"):
                data = server.answer(body["query"], body.get("variables") or {})
                answer = {"data": data} if data else {"errors": [{"message": "not supported"}]}
            else:
                answer = server.stream(self.path.split("/")[-2], body)
        text = json.dumps(answer).encode()
        self.send_response(server.status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
