"""Which CPUs a rank should run on, so that its pinned memory is near its GPU."""

from pathlib import Path

from trainer.files import read_text


def choose_cpus(gpu: str, local_rank: int, local_ranks: int, allowed: set[int], sysfs: Path = Path("/sys")) -> set[int]:
    """The allowed CPUs of the NUMA node beside the GPU at PCI address `gpu`.

    On GB200 a GPU's memory is a NUMA node of its own, with no CPUs; such nodes are never chosen. A rank that Slurm has
    already bound elsewhere keeps what it has.
    """
    folders = sorted((sysfs / "devices/system/node").glob("node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = {folder.name[4:]: cpus for folder in folders if (cpus := _cpu_list(read_text(folder / "cpulist")))}
    if not nodes:
        return allowed
    reported = read_text(sysfs / "bus/pci/devices" / gpu / "numa_node").strip()
    near = nodes.get(reported) or list(nodes.values())[local_rank * len(nodes) // local_ranks]
    machine = sum(map(len, nodes.values()))
    share = min(len(allowed), machine // local_ranks, len(near))
    return near & allowed if len(near & allowed) >= max(share, 1) else allowed


def _cpu_list(text: str) -> set[int]:
    spans = [span.split("-") for span in text.strip().split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
