"""Reads torch's flight recorder, which lists this process's latest collectives for gloo and for NCCL.

This module does not import torch.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

DUMP_FUNCTIONS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


class Operation(NamedTuple):
    """A collective, or a batch of sends and receives. A collective looks the same on all ranks that take part."""

    name: str
    group: str
    members: tuple[int, ...]  # ranks of the job; empty if the group is not known to torch.distributed
    number: int  # counts the group's collectives, or this rank's sends and receives in it
    point_to_point: bool


def _c10d() -> Any:
    """Return torch's module of process groups, or None if this process has not started one yet."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d if hasattr(c10d, "is_initialized") and c10d.is_initialized() else None


def dumps() -> dict[str, str]:
    """Return the JSON text of each back end's recorder. A build of torch without NCCL has only gloo's."""
    if not _c10d():
        return {}
    native = sys.modules["torch"]._C._distributed_c10d
    return {name: getattr(native, dump)().decode() for name, dump in DUMP_FUNCTIONS.items() if hasattr(native, dump)}


def group_members(rank: int) -> dict[str, list[int]]:
    """Return the job-wide ranks of each of this process's groups, by group name. `rank` is this process's own.

    The dumps do not say this. gloo's lacks the members, and in a one-step-off run torch numbers both the training and
    the generator ranks from 0.
    """
    if not (c10d := _c10d()):
        return {}
    shift, world = rank - c10d.get_rank(), c10d._world
    return {
        name: [member + shift for member in world.pg_group_ranks.get(group, ())]
        for group, name in list(world.pg_names.items())
    }


def waiting_in(records: Iterable[Mapping[str, Any]], members: Mapping[str, Sequence[int]]) -> Operation | None:
    """Return the oldest operation that this rank has entered and not finished, from its parsed dumps."""
    unfinished = [entry for record in records for entry in _unfinished(record.get("entries", []))]
    if not unfinished:
        return None
    entry = min(unfinished, key=lambda entry: entry["time_created_ns"])
    group, point_to_point = entry["process_group"][0], entry["is_p2p"]
    number = entry["p2p_seq_id" if point_to_point else "collective_seq_id"]
    return Operation(entry["profiling_name"], group, tuple(members.get(group, ())), number, point_to_point)


def _unfinished(entries: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    # NCCL lists each part of a batch and then the batch, under the same numbers, and updates only the last of them.
    operations = {(entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]): entry for entry in entries}
    # gloo leaves every state at "scheduled", and marks the end of a collective only by retiring its entry.
    unfinished = [entry for entry in operations.values() if not entry["retired"] and entry["state"] != "completed"]
    # With TORCH_NCCL_ENABLE_TIMING=1 the recorder also knows which kernels the GPU has reached. A rank whose GPU has
    # reached none of its queued collectives is not waiting for the others.
    if any(entry["time_discovered_started_ns"] for entry in entries):
        return [entry for entry in unfinished if entry["state"] == "started"]
    return unfinished
