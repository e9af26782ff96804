"""How the ranks of a node divide its CPUs."""

import itertools

import pytest

from trainer.devices import numa


def machine(sysfs, nodes, distances=None, siblings_apart=0):
    """Write a sysfs tree with a GPU `on-N` beside each NUMA node N. `nodes` holds each node's list of CPUs."""
    files = {}
    for node, cpus in enumerate(nodes):
        files[f"devices/system/node/node{node}/cpulist"] = cpus
        files[f"bus/pci/devices/on-{node}/numa_node"] = node
        if distances:
            files[f"devices/system/node/node{node}/distance"] = distances[node]
    for cpu in range(2 * siblings_apart):
        core = cpu % siblings_apart
        files[f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{core},{core + siblings_apart}"
    for name, text in files.items():
        (sysfs / name).parent.mkdir(parents=True, exist_ok=True)
        (sysfs / name).write_text(f"{text}\n")
    return sysfs


def divide(sysfs, homes, allowed, wanted):
    shares = numa.divide_cpus([f"on-{node}" for node in homes], set(allowed), wanted, sysfs)
    # No CPU is given out twice, and none that is not allowed.
    assert sum(map(len, shares)) == len(set().union(*shares) & set(allowed))
    return shares


@pytest.mark.parametrize("homes", sorted(set(itertools.permutations([0, 0, 1, 1]))))
def test_each_rank_gets_an_equal_share_of_its_gpus_socket_in_any_order_of_the_gpus(tmp_path, homes):
    shares = divide(machine(tmp_path, ["0-71", "72-143", "", ""]), homes, range(144), 36)
    assert [(len(share), {cpu // 72 for cpu in share}) for share in shares] == [(36, {home}) for home in homes]


def test_the_threads_of_a_core_go_to_one_rank(tmp_path):
    sysfs = machine(tmp_path, ["0-55,112-167", "56-111,168-223"], siblings_apart=112)
    shares = divide(sysfs, [0] * 4 + [1] * 4, range(224), 28)
    assert [(len(share), len({cpu % 112 for cpu in share})) for share in shares] == [(28, 14)] * 8


def test_on_part_of_a_node_every_rank_gets_its_share_with_as_many_near_cpus_as_there_are(tmp_path):
    shares = divide(machine(tmp_path, ["0-71", "72-143"]), [0, 0, 1], range(18, 126), 36)
    assert [(len(share), sum(cpu < 72 for cpu in share)) for share in shares] == [(36, 27), (36, 27), (36, 0)]


def test_a_job_that_slurm_does_not_confine_keeps_to_its_gpus_socket(tmp_path):
    assert divide(machine(tmp_path, ["0-71", "72-143"]), [1], range(144), 36) == [set(range(72, 144))]


def test_a_socket_of_several_numa_nodes_fills_a_share_before_the_other_socket_does(tmp_path):
    distances = ["10 12 32 32", "12 10 32 32", "32 32 10 12", "32 32 12 10"]
    shares = divide(machine(tmp_path, ["0-15", "16-31", "32-47", "48-63"], distances), [3, 3, 1, 1], range(64), 16)
    assert [(len(share), {cpu // 32 for cpu in share}) for share in shares] == [(16, {1})] * 2 + [(16, {0})] * 2


def test_ranks_that_outnumber_the_cpus_share_them_all(tmp_path):
    assert numa.divide_cpus(["on-0", "on-1"], {0}, 1, machine(tmp_path, ["0", "1"])) == [{0}, {0}]
