"""Runs `doctor`, and reads what it prints."""

import contextlib
import re
import socket

from launcher.commands.doctor.login import SLURM_CHECKS
from launcher.commands.doctor.tally import CHECKS
from tests.support.hub import served

EVERY = [*SLURM_CHECKS, "folder", "job", *CHECKS]
GPU_ONLY = ["driver", "compiler", "GPUs", "kernels", "sleep", "offload"]
RACKS_ONLY = ["NVLink", "racks"]
TWO_NODES = ("cluster=gb200", "cluster.device=cpu", "cluster.gpus_per_node=1", "gpus=2")


class Printed:
    def __init__(self, stdout):
        rows = re.findall(r"(?m)^(\S.*?) {2,}(pass|warning|fail|not applicable|not run) *(.*(?:\n {32}.*)*)", stdout)
        assert [check for check, _, _ in rows] == EVERY, stdout
        self.verdicts = {check: verdict for check, verdict, _ in rows}
        self.texts = {check: text for check, _, text in rows}

    def having(self, verdict):
        return [check for check in EVERY if self.verdicts[check] == verdict]

    def only_failure(self, check):
        """Its text. Nothing after it may have passed."""
        assert self.having("fail") == [check], self.texts
        assert not set(self.having("pass")) & set(list(CHECKS)[max(EVERY.index(check) - EVERY.index("job"), 0) :])
        return self.texts[check]


def doctor(user, *settings, code=1):
    """Run the doctor with a hub on loopback and a cache in the user's folder."""
    with served() as hub:
        user.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(user.folder / "hub"), "HF_HUB_OFFLINE": "0"}
        done = user("doctor", *settings, code=code)
    printed = Printed(done.stdout)
    printed.notices, printed.hub_requests = done.stderr, hub.requests
    return printed


def without_engines(user):
    """Return a setting under which the ranks fail as soon as they import vLLM, which saves a test their start-up."""
    (user.folder / "shadow").mkdir(exist_ok=True)
    (user.folder / "shadow/vllm.py").write_text("raise RuntimeError('there is no vLLM here')")
    return f"cluster.env.PYTHONPATH={user.folder}/shadow"


@contextlib.contextmanager
def closed_port():
    """Hold a port on loopback that refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
