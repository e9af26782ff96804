"""Turns `gpus` or `nodes` into nodes, tasks, and each task's share of CPUs and memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from launcher import console, slurm
from launcher.config.profiles import Profile
from launcher.config.settings import Resources, Training
from launcher.jobs import node_sizes
from trainer.core.errors import UserError

# A job of its own, a step in the user's allocation, or processes on this machine.
Mode = Literal["batch", "here", "local"]


@dataclass(frozen=True)
class Layout:
    """The size of a job. Users' templates can read every field."""

    nodes: int
    tasks_per_node: int
    device: str
    gpus_per_node: int = 0  # the number to request from Slurm
    whole: bool = False  # the job takes its nodes exclusively
    cpus_per_task: int | None = None  # None: the job's CPUs are divided among its tasks when it starts
    memory_mib: int | None = None
    segment: int | None = None
    nvlink_nodes: int = 1  # adjacent nodes that are sure to share an NVLink domain
    node_counts: tuple[int, ...] = ()  # of an elastic job, the sizes that it asks for; `nodes` is the smallest
    service_gpus: int = 0  # of each node, beside those of its ranks

    @property
    def ranks(self) -> int:
        return self.nodes * self.tasks_per_node

    @property
    def most_ranks(self) -> int:
        return max(self.node_counts, default=self.nodes) * self.tasks_per_node

    @property
    def gpus(self) -> int:
        """The GPUs of the ranks and of the services."""
        return self.ranks + self.nodes * self.service_gpus

    @property
    def most_gpus(self) -> int:
        return max(self.node_counts, default=self.nodes) * (self.tasks_per_node + self.service_gpus)

    def __str__(self) -> str:
        return self._ranks_on_nodes() + f", and {self.service_gpus} GPU(s) per node for services" * bool(
            self.service_gpus
        )

    def _ranks_on_nodes(self) -> str:
        kind = "GPU" if self.device == "cuda" else "CPU"
        if self.node_counts:
            return f"{self.ranks} to {self.most_ranks} {kind} ranks on {self.nodes} to {self.node_counts[-1]} nodes"
        return f"{self.ranks} {kind} rank{'s' * (self.ranks > 1)} on {self.nodes} node{'s' * (self.nodes > 1)}"


def mode_of(cluster: Profile, *, here: bool = False) -> Mode:
    return "here" if here else "local" if cluster.scheduler == "local" else "batch"


def choose(settings: Resources, mode: Mode) -> Layout:
    """Return the layout of a run in this mode."""
    if mode == "local":
        layout = _on_this_machine(settings)
    elif mode == "here":
        layout = _in_allocation(settings)
    else:
        assert settings.cluster.gpus_per_node
        nodes, tasks = _spread(settings, _left_by_services(settings, settings.cluster.gpus_per_node))
        layout = request(settings.cluster, nodes, tasks, tasks + settings.service_gpus, _group_sizes(settings))
    for name, service in getattr(settings, "services", {}).items():
        if service.shared and service.gpus and (layout.nodes > 1 or (settings.elastic and mode == "batch")):
            raise UserError(
                f"services.{name}.shared=true: its {service.gpus} GPU(s) would be set aside on every node, and used on "
                "only one; remove this setting, so that each node has its own"
            )
    return replace(layout, service_gpus=settings.service_gpus)


def _left_by_services(settings: Resources, gpus: int, ranks: int = 1) -> int:
    """Return how many of a node's `gpus` the services leave, which must be enough for `ranks`."""
    if isinstance(settings, Training) and settings.service_gpus and gpus - settings.service_gpus < ranks:
        name = max(settings.services, key=lambda name: settings.services[name].gpus)
        raise UserError(
            f"services.{name}.gpus={settings.services[name].gpus}: the services take {settings.service_gpus} of a "
            f"node's {gpus} GPU(s), which leaves too few for {ranks} rank(s); lower it{', or lower gpus' * (ranks > 1)}"
        )
    return gpus - settings.service_gpus


def request(cluster: Profile, nodes: int, tasks: int, gpus: int, groups: Sequence[int] = ()) -> Layout:
    """Return the layout to request from Slurm, given the tasks and GPUs per node and the parallel group sizes."""
    assert cluster.gpus_per_node
    layout = Layout(nodes, tasks, cluster.device, gpus if cluster.device == "cuda" else 0)
    layout = _with_segment(replace(layout, cpus_per_task=cluster.cpus_per_task), cluster, groups)
    if cluster.memory_gib_per_gpu:
        layout = replace(layout, memory_mib=1024 * cluster.memory_gib_per_gpu * gpus or None)
    # Without --exclusive, a job that names no CPUs gets one for each task.
    if gpus == cluster.gpus_per_node and str(cluster.sbatch.get("exclusive")).lower() != "false":
        node_sizes.notice_idle_gpus(cluster)
        return replace(layout, whole=True)
    if layout.cpus_per_task and layout.memory_mib:
        return layout
    cpus, memory = node_sizes.share(cluster, tasks, gpus)
    return replace(layout, cpus_per_task=cpus or None, memory_mib=layout.memory_mib or memory or None)


def _spread(settings: Resources, per_node: int) -> tuple[int, int]:
    """Return the number of nodes and the ranks per node."""
    gpus = settings.gpus or (settings.nodes or 1) * per_node
    rest = f" (besides {settings.service_gpus} for services)" * bool(settings.service_gpus)
    if gpus > per_node and gpus % per_node:
        below = gpus - gpus % per_node
        raise UserError(f"gpus={gpus}: does not fill nodes of {per_node} GPUs{rest}; use {below} or {below + per_node}")
    nodes = -(-gpus // per_node)
    if settings.nodes not in (None, nodes):
        raise UserError(
            f"nodes={settings.nodes}: gpus={gpus} takes {nodes} node(s) of {per_node} GPUs{rest}; give only one of them"
        )
    return nodes, gpus // nodes


def _group_sizes(settings: Resources) -> list[int]:
    """Return the sizes of the groups of adjacent ranks that should each stay within one NVLink domain."""
    if not isinstance(settings, Training):
        return []
    train = settings.train
    training = [] if settings.eval.only and settings.generates else [train.tp, train.tp * train.cp, train.ep]
    return training + [settings.rollout.tp] * settings.generates


def _largest_safe_segment(rack: int) -> int:
    """Return the largest segment that a rack can still hold with a few nodes drained: 16 for a rack of 18."""
    return rack - max(1, rack // 9)


def wanted_segment(cluster: Profile, nodes: int, tasks: int = 1, groups: Sequence[int] = ()) -> int | None:
    """Return the segment for `nodes` nodes of `tasks` ranks each, whose parallel groups have the sizes `groups`.

    In order of importance, it splits no group, has more than one node, leaves spare nodes in a rack, and is large.
    """
    fitting = [size for size in range(1, min(nodes, cluster.nodes_per_rack or nodes) + 1) if nodes % size == 0]
    if cluster.segment and cluster.segment not in fitting:
        raise UserError(
            f"cluster.segment={cluster.segment}: must divide the job's {nodes} node(s) and fit in a rack; "
            f"use one of {', '.join(map(str, fitting))}"
        )
    if cluster.segment is not None or not cluster.nodes_per_rack or nodes == 1:
        return cluster.segment or None
    largest_safe = _largest_safe_segment(cluster.nodes_per_rack)

    def preference(size: int) -> tuple[int, bool, bool, int]:
        unsplit_groups = sum(size == nodes or size * tasks % group == 0 for group in groups)
        return unsplit_groups, size > 1, size <= largest_safe, size

    return max(fitting, key=preference)


def _with_segment(layout: Layout, cluster: Profile, groups: Sequence[int]) -> Layout:
    nodes, rack = layout.nodes, cluster.nodes_per_rack
    if (segment := wanted_segment(cluster, nodes, layout.tasks_per_node, groups)) is None:
        return layout
    if slurm.installed() and not slurm.has_segment():
        console.notice(f"this Slurm has no --segment, so --segment={segment} is left out and the job may span racks")
        return layout
    if slurm.has_block_topology(cluster.slurm_cluster) is False:
        console.notice(
            f"this Slurm has no block topology, so --segment={segment} has no effect and the job may span racks"
        )
        return replace(layout, segment=segment)
    if rack and not cluster.segment and segment == 1:
        console.notice(
            f"{nodes} nodes cannot be split into equal segments for racks of {rack}, so they may be scattered over "
            "racks"
        )
    elif rack and not cluster.segment and segment > _largest_safe_segment(rack):
        console.notice(
            f"--segment={segment} needs {segment} of a rack's {rack} nodes, so drained nodes may keep the job waiting; "
            "change the number of nodes, or set a smaller cluster.segment"
        )
    return replace(layout, segment=segment, nvlink_nodes=segment if rack else 1)


def _on_this_machine(settings: Resources) -> Layout:
    cluster = settings.cluster
    if (settings.nodes or 1) > 1:
        raise UserError(
            f"nodes={settings.nodes}: cluster={cluster.name} is one machine; set gpus instead, or choose another "
            "cluster"
        )
    found = _local_gpus()
    device = cluster.device if cluster.device != "auto" else "cuda" if found else "cpu"
    whole = max(found - settings.service_gpus, 1) if settings.nodes and device == "cuda" else 1
    ranks = settings.gpus or settings.ranks_per_node or whole
    if cluster.gpus_per_node and ranks > cluster.gpus_per_node:
        raise UserError(f"gpus={ranks}: is more than cluster.gpus_per_node={cluster.gpus_per_node}; lower it")
    if device == "cuda" and ranks > found:
        key = f"gpus={ranks}" if found else "cluster.device=cuda"
        raise UserError(f"{key}: this machine has {found} GPU(s); use at most that many, or set cluster.device=cpu")
    if limit := min(found, cluster.gpus_per_node or found) if device == "cuda" else cluster.gpus_per_node:
        _left_by_services(settings, limit, ranks)
    return Layout(1, ranks, device, cpus_per_task=cluster.cpus_per_task)


def _local_gpus() -> int:
    found = sum(line.startswith("GPU ") for line in (slurm.ask("nvidia-smi", "-L") or "").splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return found
    return min(found, len([entry for entry in visible.split(",") if entry not in ("", "-1")]))


def _in_allocation(settings: Resources) -> Layout:
    cluster, job_id = settings.cluster, os.environ.get("SLURM_JOB_ID")
    if not job_id:
        raise UserError("--here: this shell is not in a Slurm allocation; run salloc first, or remove --here")
    allocated_nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    gpus = slurm.allocated_gpus(job_id) // allocated_nodes
    device = cluster.device if cluster.device != "auto" else "cuda" if gpus else "cpu"
    if device == "cuda" and cluster.gres and not gpus:
        raise UserError(
            f"cluster.device=cuda: allocation {job_id} has no GPUs; request some from salloc, or set cluster.device=cpu"
        )
    if device == "cuda" and gpus:
        per_node = _left_by_services(settings, min(gpus, cluster.gpus_per_node or gpus))
    elif cluster.gpus_per_node:
        per_node = _left_by_services(settings, cluster.gpus_per_node)
    else:
        per_node = -(-(settings.gpus or 1) // (settings.nodes or allocated_nodes))
    nodes, tasks = _spread(settings, per_node) if settings.gpus or settings.nodes else (allocated_nodes, per_node)
    if nodes > allocated_nodes:
        raise UserError(
            f"gpus={nodes * tasks}: allocation {job_id} has {allocated_nodes} node(s) of {per_node} GPUs; request fewer"
        )
    return Layout(nodes, tasks, device, cpus_per_task=cluster.cpus_per_task)
