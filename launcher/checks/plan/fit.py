"""Checks whether a run fits the memory of its GPUs and nodes, and finds the cheapest change that would make it fit."""

import contextlib
from collections.abc import Iterator
from itertools import product
from typing import Any

from launcher.checks.plan import memory
from launcher.checks.plan.memory import GIB, Memory
from launcher.checks.plan.sizes import Sizes
from launcher.config.settings import Training
from launcher.jobs.layout import Layout
from trainer.config import Lora
from trainer.config.budgets import GPU_TOKENS
from trainer.core.errors import UserError
from trainer.models import Architecture

MOST_GPUS = 4096
# A model without a family is counted as if every layer had attention and a gated MLP. That overcounts a hybrid model,
# whose layers have only one of the two, by up to these factors.
DENSE_OVERCOUNT, MOE_OVERCOUNT = 2, 4
Changes = dict[str, Any]


class Fit:
    """A run's estimated memory, compared with what its cluster has."""

    def __init__(self, settings: Training, layout: Layout, model: Architecture, teacher: Architecture | None) -> None:
        self.settings, self.layout, train, cluster = settings, layout, settings.train, settings.cluster
        self.sizes = Sizes(model, settings.lora, train.freeze_router, train.freeze_vision)
        self._teacher = Sizes(teacher, Lora(), False, False) if teacher else None
        self.on_gpu = layout.device == "cuda"
        # Unknown limits are not checked.
        self.capacity = int((cluster.gpu_memory_gib or 0) * GIB) * self.on_gpu
        self.host_capacity = (
            (cluster.memory_gib_per_node or 0) * GIB // (cluster.gpus_per_node or layout.tasks_per_node)
        )
        self.memory = self._estimate({})

    def problems(self, found: Memory | None = None) -> dict[str, str]:
        """Return a sentence for each phase that does not fit, by phase. The host's memory is under `host`."""
        found, problems = found or self.memory, {}
        for phase, parts in found.phases.items() if self.capacity else ():
            if (needed := sum(parts.values())) > self.capacity:
                problems[phase] = f"{phase} needs {needed / GIB:.1f} GiB of a GPU's {self.capacity / GIB:.1f}"
        if self.capacity and found.sequences == 0:
            needed = found.phases["generate"]["vLLM"] + found.phases["generate"]["cache"]
            problems["generate"] = (
                f"vLLM needs {needed / GIB:.1f} GiB for one sequence, more than rollout.gpu_memory_utilization allows"
            )
        if self.host_capacity and found.host > self.host_capacity:
            problems["host"] = (
                f"a rank needs {found.host / GIB:.0f} GiB on the host, but has only {self.host_capacity / GIB:.0f}"
            )
        return problems

    def check_weights(self) -> None:
        """Check that a rank's weights alone fit its GPU. Unlike the rest of the estimate, they are simply counted."""
        for holder, size in self.memory.weights.items():
            teacher = self._teacher if holder == "the teacher" else None
            model = (teacher or self.sizes).model
            doubt = 1 if model.has_family else MOE_OVERCOUNT if model.experts else DENSE_OVERCOUNT
            if 0 < doubt * self.capacity < size:
                setting = (
                    f"teacher.path={self.settings.teacher.path}"
                    if teacher
                    else f"model.path={self.settings.model.path}"
                )
                changes = self.proposal()
                remedy = f"add {' '.join(as_arguments(changes))}" if changes else "use more GPUs or a smaller model"
                raise UserError(
                    f"{setting}: in {holder}, its weights alone take {size / GIB:.1f} GiB of a GPU that has "
                    f"{self.capacity / GIB:.1f} (cluster.gpu_memory_gib); {remedy}"
                )

    def proposal(self) -> Changes | None:
        """Return the cheapest change of settings with which the run fits, or None if none was found.

        Adding GPUs is the last resort. For each number of GPUs, the rollout settings are chosen before the trainer's.
        """
        ranks, per_node = self.layout.ranks, self.settings.cluster.gpus_per_node or self.layout.ranks
        for gpus in (ranks << doubling for doubling in range(13) if ranks << doubling <= max(MOST_GPUS, ranks)):
            if gpus > per_node and (gpus % per_node or self.settings.cluster.scheduler == "local"):
                continue
            size: Changes = {"gpus": gpus, "rollout.gpus": self.settings.generators * gpus // ranks}
            if self.settings.nodes:  # which would contradict the new number
                size["nodes"] = -(-gpus // per_node)
            engines = [size | change for change in self._engine_changes()]
            engines = [
                each for each in engines if (found := self._problems_with(each)) is not None and "generate" not in found
            ]
            for change in self._trainer_changes():
                for engine in engines[:4]:
                    if (found := self._problems_with(engine | change)) == {}:
                        return {key: value for key, value in (engine | change).items() if value != self._value(key)}
                    if found is None or found.keys() - {"hand-over"}:  # no rollout setting would fix it
                        break
        return None

    def _engine_changes(self) -> Iterator[Changes]:
        """Yield rollout settings in order of cost: a larger share of the GPU's memory, then more tensor parallelism."""
        rollout = self.settings.rollout
        for tp in (rollout.tp << doubling for doubling in range(8 if self.settings.generates else 1)):
            for share in dict.fromkeys([rollout.gpu_memory_utilization, max(rollout.gpu_memory_utilization, 0.85)]):
                yield {
                    "rollout.tp": tp,
                    "rollout.ep": tp if rollout.ep > 1 else 1,
                    "rollout.gpu_memory_utilization": share,
                }

    def _trainer_changes(self) -> list[Changes]:
        """Return trainer settings in order of cost.

        That order is: optimizer state on the host, smaller micro-batches, more parallelism, and recomputation last.
        """
        train, model, megatron = self.settings.train, self.sizes.model, self.settings.train.backend == "megatron"
        longest = self.settings.longest(model.max_positions)
        tokens = train.micro_batch_tokens or GPU_TOKENS * train.cp
        halves = (max(tokens >> n, longest) for n in range(1, 13) if tokens > longest)
        budgets = [train.micro_batch_tokens, *dict.fromkeys(halves)]
        options: dict[str, list[Any]] = {
            "train.recompute": [train.recompute, True],
            "train.pp": [train.pp << n for n in range(5 if megatron else 1)],
            "train.cp": [
                train.cp << n for n in range(4) if n == 0 or (megatron and GPU_TOKENS * train.cp << n <= longest)
            ],
            "train.tp": [train.tp << n for n in range(4) if n == 0 or train.tp << n <= 8],
            "train.ep": [train.ep << n for n in range(7 if model.experts and megatron else 1)],
            "train.micro_batch_tokens": budgets,
            "train.optimizer_on_host": [train.optimizer_on_host, megatron],
        }

        def cost(values: tuple[Any, ...]) -> tuple[Any, ...]:
            recompute, pp, cp, tp, ep, budget, on_host = values
            return recompute, pp * cp * tp * ep, pp, cp, tp, budgets.index(budget), on_host

        changes = [dict(zip(options, one, strict=True)) for one in sorted(set(product(*options.values())), key=cost)]
        chosen = dict.fromkeys(("train.first_stage_layers", "train.last_stage_layers"))  # reset if train.pp changes
        return [change | (chosen if change["train.pp"] != train.pp else {}) for change in changes]

    def _value(self, key: str) -> Any:
        section, _, name = key.partition(".")
        if not name:
            return self.layout.nodes if key == "nodes" else self.layout.ranks
        return getattr(getattr(self.settings, section), name)

    def _problems_with(self, changes: Changes) -> dict[str, str] | None:
        """Return the problems that remain after the changes, or None if they give an invalid layout."""
        with contextlib.suppress(UserError):
            return self.problems(self._estimate(changes))
        return None

    def _estimate(self, changes: Changes) -> Memory:
        sections = {
            name: getattr(self.settings, name).model_copy(
                update={key.partition(".")[2]: value for key, value in changes.items() if key.startswith(f"{name}.")}
            )
            for name in ("train", "rollout")
        }
        settings, ranks = self.settings.model_copy(update=sections), changes.get("gpus", self.layout.ranks)
        return memory.estimate(settings, self.sizes, self._teacher, ranks, self.capacity, self.on_gpu)


def as_arguments(changes: Changes) -> list[str]:
    """Return the changes as `key=value` arguments for the command line."""
    return [f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items()]
