"""`plan`: prints a run's layout and its estimates of memory and time, as text or JSON."""

import json
from collections.abc import Sequence
from typing import Any

from launcher import console
from launcher.checks import auto_layout, elastic, fetch, hub_cache, images, length, shapes
from launcher.checks.plan import search, step_time
from launcher.checks.plan.fit import Fit
from launcher.checks.plan.memory import GIB
from launcher.checks.plan.step_time import StepTime, Timer
from launcher.config import duration
from launcher.config.planning import KEYS, as_arguments
from launcher.config.settings import NO_DATA, Training
from launcher.jobs import layout
from trainer.core.errors import UserError
from trainer.data import SplitRows, open_sources
from trainer.models import adapters, hub, positions, vision

WORTH_PROPOSING = 0.9  # a layout that fits gets a proposal if that takes at most this share of its time


def print_plan(arguments: Sequence[str], as_json: bool) -> None:
    """Print the estimates for the run that `submit` would make of the same arguments."""
    settings = fetch.training_settings(arguments, needs_data=False)
    settings = images.with_vision(settings, shapes.architectures(settings)[0], hub_cache.for_submit(settings, dry=True))
    model, teacher = shapes.architectures(settings)
    adapters.for_backend(model, settings)
    positions.check(settings, model)
    vision.check_settings(settings, model)
    rows, data = _training_data(settings)
    settings = settings.with_rows(len(rows)) if rows else settings
    mode, chosen, choice = layout.mode_of(settings.cluster), "", None
    if settings.elastic:
        smallest = elastic.resolve(settings, mode)[1][0].settings
        assert isinstance(smallest, Training)
        settings = smallest
        console.notice("the estimates are for the first of those sizes; for another, give that number alone")
    if settings.parallelism == "auto":
        settings, choice = auto_layout.choose(
            Fit(settings, auto_layout.job_before_choice(settings, mode), model, teacher)
        )
        chosen = auto_layout.describe(settings, choice)
    fit = Fit(settings, layout.choose(settings, mode), model, teacher)
    estimates = _estimates(fit) | length.facts(settings, rows)
    timer = Timer(fit, fit.layout)
    time = timer.step(settings)
    estimates |= _time_estimates(fit, timer, time, estimates["steps"]) | _proposals(fit, time)
    estimates["chosen"] = choice and as_arguments(
        {k: v for k, v in choice.changes.items() if k in settings.plan.chosen}
    )
    data = f"\n{'':14}".join(length.lines(settings, rows)) if rows else data
    shown = _memory_rows(fit, estimates, data, chosen) | _time_rows(fit, time, estimates) | _proposal_rows(estimates)
    text = "\n".join(f"{label:13} {text}" for label, text in shown.items() if text)
    print(json.dumps(estimates, indent=1) if as_json else console.plain(text))


def _training_data(settings: Training) -> tuple[SplitRows | None, str]:
    """Return the training data, or why it is not counted. A plan needs none, and so downloads none."""
    if settings.data.train == NO_DATA:
        return None, "not counted, because data.train is not set"
    try:
        cache = hub_cache.for_submit(settings, dry=True)
        return None if settings.eval.only else open_sources(settings, "train", cache=cache, keep=False), ""
    except hub.NotCachedError as error:
        return None, f"not counted, because {error.repository} is not in the hub's cache; `fetch` downloads it"
    except UserError as error:
        return None, f"not counted: {error}"


def _estimates(fit: Fit) -> dict[str, Any]:
    memory, problems = fit.memory, list(fit.problems().values())
    return {
        "fits": not problems,
        "peak_gib": memory.peak / GIB,
        "gpu_gib": fit.capacity / GIB or None,
        "problems": problems,
        "nodes": fit.layout.nodes,
        "gpus": fit.layout.gpus,
        "service_gpus": fit.layout.gpus - fit.layout.ranks,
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


def _time_estimates(fit: Fit, timer: Timer, time: StepTime, steps: int | None) -> dict[str, Any]:
    """Return the fields about time. An evaluation has no steps, so all but its assumptions are None."""
    work, trains = timer.workload, not fit.settings.eval.only
    tokens = fit.settings.algorithm.samples_per_step * (work.prompt + work.response)
    times = {
        "seconds_per_step": time.seconds,
        "gpu_hours": steps and steps * time.seconds * fit.layout.gpus / 3600,
        "tokens_per_second_per_gpu": tokens / time.seconds / fit.layout.ranks,
        "step_seconds": {name: time.terms[name] for name in step_time.TERMS if name in time.terms},
        "limited_by": time.limit,
    }
    assumed = {"prompt_tokens": work.prompt, "response_tokens": work.response, "rounds": work.rounds}
    return (times if trains else dict.fromkeys(times)) | {"assumed": assumed | {"rates": timer.hardware.speeds.name}}


def _proposals(fit: Fit, time: StepTime) -> dict[str, Any]:
    """Return `proposal` for a run that does not fit, and `faster` for one that fits and could be much faster."""
    fields: dict[str, Any] = dict.fromkeys(("proposal", "faster", "proposed_seconds_per_step"))
    settings, name, found = fit.settings, "proposal" if fit.problems() else "faster", None
    if name == "proposal":
        found = search.proposal(fit)
    elif fit.capacity and len(settings.plan.chosen) < len(KEYS):  # otherwise `auto` has made the same search
        found = search.proposal(fit, most_gpus=fit.layout.ranks)
        found = found if found and found.time.seconds <= WORTH_PROPOSING * time.seconds else None
    if found:
        seconds = None if settings.eval.only else found.time.seconds
        fields |= {name: as_arguments(found.changes), "proposed_seconds_per_step": seconds}
    return fields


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


def _count(parameters: int) -> str:
    unit, letter = (1e12, "T") if parameters >= 999.5e9 else (1e9, "B") if parameters >= 999.5e6 else (1e6, "M")
    return f"{parameters / unit:.3g}{letter}"


def _gib(size: float) -> str:
    return f"{size:,.0f} GiB" if size >= 9999.5 else f"{size:.4g} GiB"


def _memory_rows(fit: Fit, estimates: dict[str, Any], data: str, chosen: str) -> dict[str, Any]:
    settings, memory, algorithm = fit.settings, fit.memory, fit.settings.algorithm
    samples, longest = algorithm.samples_per_step, settings.longest(fit.sizes.model.max_positions)
    total, trained, updates = _count(fit.sizes.total), _count(fit.sizes.trained), algorithm.updates_per_step
    # On a cluster with racks, the job's nodes may still happen to share one.
    crosses = "may cross racks" if settings.cluster.nodes_per_rack else "crosses nodes"
    turns = max((view.rollout.max_turns for view in settings.views if view.multi_turn), default=0)
    episodes = f" (the prompt, and up to {turns} turns with their observations)" if turns else ""
    rows = {
        "model": f"{settings.model.path}: {total} parameters, {trained} trained",
        "job": f"{fit.layout} (cluster={settings.cluster.name})",
        "services": ", ".join(
            f"{name} ({'shared' if each.shared else 'on each node'}, {each.gpus or 'no'} GPU{'s' * (each.gpus != 1)})"
            for name, each in settings.services.items()
        ),
        "chosen": chosen,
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
    if fit.sizes.model.tower and memory.training:
        share = settings.plan.image_share
        rows["images"] = (
            f"the vision encoder's activations are counted for {share:.0%} of a micro-batch's tokens (plan.image_share)"
            if share
            else "the vision encoder's activations are not counted; to count them, set plan.image_share"
        )
    rows["host"] = f"{estimates['host_gib_per_node']:.0f} GiB per node"
    rows["checkpoint"] = f"{_gib(estimates['checkpoint_gib'])} each" if memory.checkpoint else ""
    if not estimates["fits"]:
        rows["DOES NOT FIT"] = "; ".join(estimates["problems"])
    elif fit.capacity:
        rows["fits"] = f"{estimates['peak_gib']:.1f} of {estimates['gpu_gib']:.1f} GiB, by estimate"
    else:
        rows["not checked"] = (
            "the GPU memory is unknown; set cluster.gpu_memory_gib" if fit.on_gpu else "it runs on CPUs"
        )
    return rows


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}"


def _time_rows(fit: Fit, time: StepTime, estimates: dict[str, Any]) -> dict[str, str]:
    """Return the rows about time. A run that does not fit would take none."""
    settings, assumed = fit.settings, estimates["assumed"]
    if settings.eval.only or not estimates["fits"]:
        return {}
    parts = {"generation": step_time.GENERATION_TERMS, "training": step_time.TRAINING_TERMS}
    parts["switching"] = step_time.SYNC_TERMS
    lines = [f"about {_seconds(time.seconds)} s, by estimate" + "; generation and training overlap" * time.overlapped]
    for label, names in parts.items():
        terms = {name: time.terms[name] for name in names if time.terms.get(name, 0) >= time.seconds / 1000}
        if terms:
            listed = " + ".join(f"{_seconds(seconds)} {name.replace('_', ' ')}" for name, seconds in terms.items())
            lines.append(f"{label} {_seconds(time.part(names))} s = {listed}")
    rows = {"step": f"\n{'':14}".join(lines)}
    rows["limited by"] = f"{step_time.TERMS[time.limit]} ({time.terms[time.limit] / time.seconds:.0%} of the step)"
    if steps := estimates["steps"]:
        rows["run"] = (
            f"about {_seconds(estimates['gpu_hours'])} GPU-hours and {duration.readable(round(steps * time.seconds))} "
            f"for {steps:,} steps, by estimate, without start-up, scoring, evaluation and saving"
        )
    rows["assuming"] = (
        f"responses of {assumed['response_tokens']:,.0f} tokens (plan.response_tokens) and prompts of "
        f"{assumed['prompt_tokens']:,.0f} (plan.prompt_tokens) on average, "
        + f"{assumed['rounds']:g} round(s) per step (plan.rounds), " * settings.algorithm.dynamic_sampling
        + f"and {assumed['rates']} rates"
        + " with those of cluster.rates" * bool(settings.cluster.rates.model_dump(exclude_none=True))
    )
    return rows


def _proposal_rows(estimates: dict[str, Any]) -> dict[str, str]:
    if estimates["fits"] and not estimates["faster"]:
        return {}
    label, seconds = "faster" if estimates["fits"] else "proposal", estimates["proposed_seconds_per_step"]
    rows = {label: " ".join(estimates[label] or ["none, as no layout fits; try LoRA or shorter sequences"])}
    return rows | ({"its step": f"about {_seconds(seconds)} s, by estimate"} if seconds else {})
