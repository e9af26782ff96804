"""Jobs under a block topology, in which n1 and n2 are rack1, and n3 and n4 are rack2."""

import re

import pytest

from tests.support.cluster import until
from tests.support.doctor_report import doctor, without_engines

pytestmark = [
    pytest.mark.new_slurm,
    pytest.mark.parametrize("slurm", ["TopologyPlugin=topology/block"], indirect=True),
]
NODES = ("cluster=gb200", "cluster.device=cpu", "cluster.gpus_per_node=1")
SAY_RACK = "echo in $SLURM_TOPOLOGY_ADDR"


def racks(run):
    return sorted(re.findall(r"in (rack\d)\.n\d", run.log(1)))


def test_segments_keep_a_jobs_nodes_together_in_racks(user, slurm):
    def submit(*settings):
        return user.submit(*NODES, "cluster.nodes_per_rack=2", *settings, "--", "bash", "-c", SAY_RACK)

    whole = submit("nodes=4")
    whole.end()
    assert "#SBATCH --segment=2\n" in (whole.folder / "job.sbatch").read_text()
    assert racks(whole) == ["rack1", "rack1", "rack2", "rack2"]

    # With one node free in each rack, a segment of two must wait, while segments of one can start.
    for node in ("n1", "n3"):
        slurm("scontrol", "update", f"NodeName={node}", "State=DRAIN", "Reason=test")
    scattered = submit("nodes=2", "cluster.segment=1")
    scattered.end()
    assert racks(scattered) == ["rack1", "rack2"]
    together = submit("nodes=2")
    until(lambda: slurm.job(together.job_id)["Reason"] != "None")
    assert slurm.job(together.job_id)["JobState"] == "PENDING"
    slurm("scontrol", "update", "NodeName=n3", "State=RESUME")
    together.end()
    assert racks(together) == ["rack2", "rack2"]


def test_the_doctor_crosses_racks_and_times_the_links_inside_each(user):
    printed = doctor(user, *NODES, "nodes=4", without_engines(user))
    assert printed.having("fail") == ["engines"], printed.texts
    assert printed.texts["racks"] == "the all-reduce over all ranks crossed rack1, rack2"
    assert printed.verdicts["NVLink"] == "pass" and "between the nodes of rack" in printed.texts["NVLink"]


def test_the_doctor_takes_two_nodes_from_two_racks_or_says_why_it_cannot(user, slurm):
    printed = doctor(user, *NODES, "nodes=2", without_engines(user), "cluster.sbatch.exclude=n1", "name=apart")
    assert printed.verdicts["racks"] == "pass" and "give nodes=4" in printed.texts["NVLink"]
    assert printed.texts["job"].endswith("n[2-3]")
    slurm("scontrol", "update", "NodeName=n[3-4]", "State=DRAIN", "Reason=test")
    printed = doctor(user, *NODES, "nodes=2", without_engines(user), "name=together")
    assert "no two racks" in printed.notices and printed.verdicts["NVLink"] == "pass"
    assert printed.texts["racks"] == "all nodes are in rack1, so the network between racks was not tried"
