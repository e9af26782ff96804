"""As much of the Hugging Face hub as downloading needs, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

ROUTE = re.compile(r"/(api/)?(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heads, self.commits, self.requests = {}, {}, []
        self.gates = {}  # for each gated repository, the token that may read its files
        self.claimed_bytes = 0  # if set, the size that listings give for every file

    def publish(self, name, files):
        """A data set's name begins with `datasets/`. Returns the commit."""
        self.heads[name] = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[self.heads[name]] = {path: text.encode() for path, text in files.items()}
        return self.heads[name]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or route[2] not in self.server.heads:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        _, name, verb, revision, path = route.groups()
        commit = self.server.heads[name] if revision in (None, "main") else revision
        if (files := self.server.commits.get(commit)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        ids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if verb == "resolve" and name in self.server.gates:
            token = self.headers.get("Authorization")
            if token != f"Bearer {self.server.gates[name]}":
                return self.answer(403 if token else 401, b"", {"X-Error-Code": "GatedRepo"})
        if verb == "resolve":
            return self.answer(200, files[path], {"X-Repo-Commit": commit, "ETag": f'"{ids[path]}"'})
        tree = [
            {"type": "file", "path": path, "size": self.server.claimed_bytes or len(files[path]), "oid": ids[path]}
            for path in files
        ]
        self.answer(200, json.dumps(tree if verb == "tree" else {"id": name, "sha": commit}).encode(), {})

    do_HEAD = do_GET

    def answer(self, code, body, headers):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def served():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
