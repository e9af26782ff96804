"""Users' files for runs with a service, and ways to find its processes."""

import contextlib
from pathlib import Path

import psutil

# It scores a text by its digits. While the file `deaths` is not empty, it takes a character from it and dies in the
# middle of its request number $DIES_AT. It leaves a grandchild that has detached itself.
SERVER = """\
import http.server, itertools, os, pathlib, subprocess

numbers, deaths = itertools.count(1), pathlib.Path(os.environ.get("DEATHS", "no-such-file"))


class Judge(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("well", 200 if self.path == "/health" else 404)

    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if next(numbers) == int(os.environ.get("DIES_AT", 0)) and (left := deaths.read_text()):
            deaths.write_text(left[1:])
            print("the judge is out of order")
            os._exit(3)
        self.reply(str(sum(map(str.isdigit, text)) / max(len(text), 1)))

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


subprocess.run("setsid sleep 600 &", shell=True)
print("serving from", os.getcwd())
http.server.ThreadingHTTPServer.request_queue_size = 128
http.server.ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Judge).serve_forever()
"""

ASK = """\
import os, urllib.request

URL = os.environ["RL_SERVICE_JUDGE_URL"]


def ask(text):
    return float(urllib.request.urlopen(URL, text.encode()).read())

"""

# It hides every error, so that only the run itself can know that a call was dropped.
REWARD = f"""{ASK}
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    try:
        return ask(solution_str)
    except Exception:
        return -1.0
"""

GAME = f"""{ASK}
class Game:
    def __init__(self):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return f"worth {{ask(reply):.1f}}", ask(reply), self.turns == 2


class Once(Game):
    replay = False
"""


def judge(folder, dies_at=0, deaths=0, **settings):
    """Write the server, and return the settings of its service."""
    (folder / "judge.py").write_text(SERVER)
    (folder / "deaths").write_text("x" * deaths)
    env = {"DIES_AT": str(dies_at), "DEATHS": str(folder / "deaths")}
    return {"command": ["python", "judge.py"], "ready": "/health", "folder": str(folder), "env": env} | settings


def processes(folder):
    """Return the living processes of the services that `judge(folder)` describes, with their descendants."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("DEATHS") == str(Path(folder, "deaths")):
                found.append(process)
    return found
