"""`doctor` on a cluster that is ready."""

import pytest

from tests.support.doctor_report import GPU_ONLY, RACKS_ONLY, TWO_NODES, doctor


@pytest.mark.full
def test_two_nodes_pass_under_the_profiles_own_environment(user, slurm):
    user.on_path("wrapped", 'echo "wrapped $FLAVOUR"; exec "$@"')
    ours = ("cluster.wrapper=wrapped", "cluster.setup=export FLAVOUR=ours", "cluster.env.HF_HUB_OFFLINE=1")
    printed = doctor(user, *TWO_NODES, *ours, "name=check", code=0)
    assert set(printed.having("not applicable")) == {"account", "QOS", "hub", *GPU_ONLY, *RACKS_ONLY}
    assert not printed.having("fail") and not printed.having("not run")
    assert "gloo all-reduces over 2 ranks" in printed.texts["collectives"]
    assert "replicas of 2 ranks" in printed.texts["engines"] and not printed.hub_requests
    run = user.find("check")
    assert run.log(1).count("wrapped ours") == 2 and not slurm.queued()
    (row,) = run.metrics()
    assert 1 <= row["train/prob_error"] < 1.001 and row["train/grad_norm"] > 0
