"""Makes NCCL allocate its communicators while the GPU is still empty.

NCCL creates a group's communicator at the group's first collective. For the gradients, that is after the first backward
pass, when torch's cache may hold all free memory and NCCL cannot make torch release any.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from trainer.models import Architecture


def warm_up(groups: Iterable[Any], device: torch.device) -> None:
    """Run two tiny collectives on each group that has several ranks. None stands for a group that this rank is not in.

    All members of the groups call it at the same point, with the groups in the same order. Name only groups that will
    be used, because each communicator costs memory.
    """
    for group in groups:
        if group is not None and group.size() > 1:
            own = torch.zeros(1, device=device)
            # NCCL connects each algorithm at its first use. It sums small tensors over a tree, and gathers over a ring.
            dist.all_reduce(own, group=group)
            dist.all_gather([torch.empty_like(own) for _ in range(group.size())], own, group=group)


def used_by_megatron(groups: Any, model: Architecture) -> list[Any]:
    """Return those of Megatron's `ProcessGroupCollection` that a training step uses, and the default group."""
    used = [dist.group.WORLD, groups.tp, groups.cp, groups.pp, groups.intra_dp_cp]
    if model.experts:
        used += [groups.ep, groups.tp_ep, groups.intra_expt_dp]
    if model.tied:  # the first and the last stage sum the gradient of the embedding
        used.append(groups.embd)
    return used
