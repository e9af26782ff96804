"""`plan`: prints a run's layout and memory estimates, as text or JSON."""

import json
from collections.abc import Sequence
from typing import Any

from launcher import console
from launcher.checks import fetch, hub_cache, length, shapes
from launcher.checks.plan.fit import Fit, as_arguments
from launcher.checks.plan.memory import GIB
from launcher.config.settings import Training
from launcher.jobs import layout
from trainer.core.errors import UserError
from trainer.data import SplitRows, open_sources
from trainer.models import adapters, hub, positions, vision


def print_plan(arguments: Sequence[str], as_json: bool) -> None:
    """Print the estimates for the run that `submit` would make of the same arguments."""
    settings = fetch.training_settings(arguments)
    model, teacher = shapes.architectures(settings)
    adapters.for_backend(model, settings)
    positions.check(settings, model)
    vision.check_settings(settings, model)
    rows, data = _training_data(settings)
    settings = settings.with_rows(len(rows)) if rows else settings
    fit = Fit(
        settings, layout.choose(settings, "local" if settings.cluster.scheduler == "local" else "batch"), model, teacher
    )
    estimates = _estimates(fit) | length.facts(settings, rows)
    data = f"\n{'':14}".join(length.lines(settings, rows)) if rows else data
    print(json.dumps(estimates, indent=1) if as_json else console.plain("\n".join(_lines(fit, estimates, data))))


def _training_data(settings: Training) -> tuple[SplitRows | None, str]:
    """Return the training data, or why it is not counted. A plan needs none, and so downloads none."""
    try:
        cache = hub_cache.for_submit(settings, dry=True)
        return None if settings.eval.only else open_sources(settings, "train", cache=cache, keep=False), ""
    except hub.NotCachedError as error:
        return None, f"not counted, because {error.repository} is not in the hub's cache; `fetch` downloads it"
    except UserError as error:
        return None, f"not counted: {error}"


def _estimates(fit: Fit) -> dict[str, Any]:
    memory, problems = fit.memory, list(fit.problems().values())
    proposal = fit.proposal() if problems else None
    return {
        "fits": not problems,
        "peak_gib": memory.peak / GIB,
        "gpu_gib": fit.capacity / GIB or None,
        "problems": problems,
        "proposal": proposal and as_arguments(proposal),
        "nodes": fit.layout.nodes,
        "gpus": fit.layout.ranks,
        "parameters": fit.sizes.total,
        "trained_parameters": fit.sizes.trained,
        "stage_layers": memory.training and memory.training.stages,
        "within_nvlink": _within_nvlink(fit),
        "phases_gib": {
            phase: {name: size / GIB for name, size in parts.items()} for phase, parts in memory.phases.items()
        },
        "cache_sequences": memory.sequences,
        "host_gib_per_node": memory.host * fit.layout.tasks_per_node / GIB,
        "checkpoint_gib": memory.checkpoint / GIB,
    }


def _domain(fit: Fit) -> int:
    """Return how many of the job's GPUs are guaranteed to share an NVLink domain."""
    return fit.layout.tasks_per_node * fit.layout.nvlink_nodes


def _within_nvlink(fit: Fit) -> dict[str, bool]:
    """Return, for each kind of parallel group, whether it stays in one NVLink domain. A group's ranks are adjacent."""
    training, rollout, domain = fit.memory.training, fit.memory.rollout, _domain(fit)
    groups = {"train.tp": (training.tp, training.ranks), "train.ep": (training.ep, training.ranks)} if training else {}
    groups |= {"rollout.tp": (rollout.tp, rollout.ranks)} if rollout else {}
    return {
        key: domain % size == 0 or ranks <= domain for key, (size, ranks) in groups.items() if size > 1 and fit.on_gpu
    }


def _lines(fit: Fit, estimates: dict[str, Any], data: str) -> list[str]:
    settings, memory, algorithm = fit.settings, fit.memory, fit.settings.algorithm
    samples, longest = algorithm.samples_per_step, settings.longest(fit.sizes.model.max_positions)
    total, trained, updates = fit.sizes.total / 1e9, fit.sizes.trained / 1e9, algorithm.updates_per_step
    # On a cluster with racks, the job's nodes may still happen to share one.
    crosses = "may cross racks" if settings.cluster.nodes_per_rack else "crosses nodes"
    turns = max((view.rollout.max_turns for view in settings.views if view.multi_turn), default=0)
    episodes = f" (the prompt, and up to {turns} turns with their observations)" if turns else ""
    rows = {
        "model": f"{settings.model.path}: {total:.3g}B parameters, {trained:.3g}B trained",
        "job": f"{fit.layout} (cluster={settings.cluster.name})",
        "training": memory.training
        and f"{memory.training.ranks} rank(s): {memory.training} ({settings.train.backend})",
        "generation": memory.rollout
        and f"{memory.rollout.ranks} rank(s): {memory.rollout}; the KV cache of each vLLM replica holds "
        f"{memory.sequences} full-length sequences at once (more is faster)",
        "batch": memory.training
        and f"{algorithm.prompts_per_step} x {algorithm.samples_per_prompt} = {samples} samples of up to {longest} "
        f"tokens{episodes}, in {updates} update(s); each update has {samples / updates / memory.training.replicas:.4g} "
        "samples per data-parallel rank",
        "data": data,
        "NVLink": ", ".join(
            f"{key} stays in an NVLink domain of {_domain(fit)} GPUs" if inside else f"{key} {crosses} (slower)"
            for key, inside in estimates["within_nvlink"].items()
        ),
    }
    for phase, parts in sorted(estimates["phases_gib"].items()):  # the alphabetical order is also that of a step
        terms = " + ".join(f"{size:.1f} {name}" for name, size in parts.items() if size)
        rows[phase] = f"{sum(parts.values()):5.1f} GiB = {terms}"
    rows["host"] = f"{estimates['host_gib_per_node']:.0f} GiB per node"
    rows["checkpoint"] = f"{estimates['checkpoint_gib']:.4g} GiB each" if memory.checkpoint else ""
    if not estimates["fits"]:
        remedy = " ".join(
            estimates["proposal"] or ["none, as no change that was tried helps; try LoRA or shorter sequences"]
        )
        rows |= {"DOES NOT FIT": "; ".join(estimates["problems"]), "proposal": remedy}
    elif fit.capacity:
        rows["fits"] = f"{estimates['peak_gib']:.1f} of {estimates['gpu_gib']:.1f} GiB, by estimate"
    else:
        rows["not checked"] = (
            "the GPU memory is unknown; set cluster.gpu_memory_gib" if fit.on_gpu else "it runs on CPUs"
        )
    return [f"{label:13} {text}" for label, text in rows.items() if text]
