"""What the batch script does with the real watchdog's verdict."""

import sys
from pathlib import Path

from tests.support.cluster import causes

# Both ranks stand still in the same place in the first two attempts, and succeed in the third.
TIE = f"""
import os, sys, time
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from trainer.core.attempt import Attempt
from trainer.runtime.monitor import Monitor
if int(os.environ["RL_ATTEMPT"]) < 3:
    monitor = Monitor(Attempt.from_environment())
    monitor.timeout = 1
    monitor.start()
    time.sleep(600)
"""


def test_hangs_that_single_out_no_rank_exclude_no_node(user):
    (user.folder / "tie.py").write_text(TIE)
    shape = ("cluster=gb200", "cluster.gpus_per_node=1", "gpus=2", "time=5")
    status = user.submit(*shape, "--", sys.executable, "-S", user.folder / "tie.py").end()
    assert causes(status) == ["hang", "hang", "completed"]
    assert [attempt["excluded"] for attempt in status["attempts"]] == [None] * 3
    for failure in (attempt["failure"] for attempt in status["attempts"][:2]):
        assert (failure["rank"], failure["node"]) == (None, None)
        assert "no rank could be singled out" in failure["error"]
