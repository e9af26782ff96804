"""A run that meets a hundred faults of every kind that it can survive equals one that meets none."""

import pytest

from tests.support.cluster import started
from tests.support.soak import KILL_WAIT, soak


@pytest.mark.full
def test_a_hundred_faults_change_nothing(tmp_path):
    # It needs a cluster of its own, because the faults take its controller away.
    with started(kill_wait=KILL_WAIT) as slurm:
        soak(tmp_path, slurm, events=100, seed=0)
