import sys
from pathlib import Path

import pytest

WORKER = Path(__file__).parents[1] / "support/worker.py"


@pytest.fixture
def start(user):
    """Submits the worker with one action an attempt, by default as one rank on each of two nodes."""

    def start(actions, *settings, **options):
        shape = ("cluster=gb200", "cluster.gpus_per_node=1", "gpus=2", "time=5")
        return user.submit(*shape, *settings, "--", sys.executable, "-S", WORKER, *actions.split(), **options)

    return start
