"""`parallelism=auto`: gives values to the keys that were left to it, and says which."""

import contextlib
import io
from collections.abc import Collection

from launcher import console
from launcher.checks import shapes
from launcher.checks.plan import search
from launcher.checks.plan.fit import Fit
from launcher.config import planning
from launcher.config.planning import as_arguments
from launcher.config.settings import Training
from launcher.jobs import layout
from launcher.jobs.layout import Mode
from trainer.core import schema
from trainer.core.errors import UserError
from trainer.models import adapters, hub

# If `resume` changes one of these, or the number of GPUs, the layout is chosen again.
JOB = (
    *("rollout.gpus", "plan.response_tokens", "plan.prompt_tokens", "plan.rounds", "plan.image_share"),
    *("cluster.rates", "cluster.segment"),
    *("cluster.gpus_per_node", "cluster.gpu_memory_gib", "cluster.compute_capability", "cluster.nodes_per_rack"),
)


def for_submit(settings: Training, mode: Mode) -> Training:
    """Return the settings of a new run with its layout, and print that layout."""
    if not (fit := _fit(settings, mode)):
        return settings
    return _announced(fit, "chose")


def for_resume(settings: Training, mode: Mode, before: Training, given: Collection[str]) -> Training:
    """Return the settings of a resumed run with its layout. `given` has the dotted keys of the command line.

    The stored values are kept, unless the job has changed or they no longer fit. So a user who saves memory with one
    setting does not find it spent on another.
    """
    if not (fit := _fit(settings, mode)):
        return settings
    same = before.plan.chosen_for_gpus == fit.layout.ranks and before.cluster.device == fit.layout.device
    same &= all(before.value(key) == settings.value(key) for key in JOB)
    if same and "parallelism" not in given and set(settings.plan.chosen) <= set(before.plan.chosen):
        kept = settings.changed({key: before.value(key) for key in (*settings.plan.chosen, "plan.chosen_for_gpus")})
        with contextlib.suppress(UserError):  # they may contradict a value that is given now
            schema.validate(Training, kept.model_dump(mode="json"))
            if not fit.problems(fit.estimator.whole(kept, fit.layout.ranks)):
                console.notice("the run keeps what parallelism=auto chose; to choose again, add parallelism=auto")
                return kept
    return _announced(fit, "chose again" if before.parallelism == "auto" else "chose")


def choose(fit: Fit, *, explain: bool = True) -> tuple[Training, search.Choice]:
    """Return the settings with the fastest layout, and that choice. Raise UserError if no layout fits.

    With `explain`, that error has the smallest change that helps, which takes further searches.
    """
    settings = fit.settings
    if fit.on_gpu and not fit.capacity:
        raise UserError(
            f"parallelism=auto: needs the size of a GPU's memory, which cluster={settings.cluster.name} does not give; "
            "set cluster.gpu_memory_gib"
        )
    if not (choice := search.fastest(fit, settings.plan.chosen)):
        raise UserError(_why_not(fit) if explain else "no layout fits")
    return settings.changed(choice.changes | {"plan.chosen_for_gpus": fit.layout.ranks}), choice


def describe(settings: Training, choice: search.Choice) -> str:
    """Return the chosen values as arguments, and then those that were given."""
    chosen = {key: value for key, value in choice.changes.items() if key in settings.plan.chosen}
    given = " ".join(as_arguments({key: value for key, value in choice.changes.items() if key not in chosen}))
    return (" ".join(as_arguments(chosen)) or "nothing") + f" (and kept your {given})" * bool(given)


def job_before_choice(settings: Training, mode: Mode) -> layout.Layout:
    """Return the job's size. The notices about it come later, when it is sized again for the chosen layout."""
    with contextlib.redirect_stderr(io.StringIO()):
        return layout.choose(settings, mode)


def _fit(settings: Training, mode: Mode) -> Fit | None:
    try:
        model, teacher = shapes.architectures(settings, dry=True)
    except hub.NotCachedError:  # only in a dry run
        console.notice("parallelism=auto needs the model's config.json, so this script is for the default layout")
        return None
    adapters.for_backend(model, settings)
    return Fit(settings, job_before_choice(settings, mode), model, teacher)


def _announced(fit: Fit, verb: str) -> Training:
    settings, choice = choose(fit)
    console.notice(f"for {fit.layout}, parallelism=auto {verb}: {describe(settings, choice)}")
    return settings


def _why_not(fit: Fit) -> str:
    """Return the error for a job that no layout fits, with the smallest change that helps."""
    settings = fit.settings
    problems = fit.problems()  # this raises the error of a given size that is invalid in every layout
    given = {key: settings.value(key) for key in planning.KEYS if key not in settings.plan.chosen}
    problem = f"parallelism=auto: no layout fits {settings.model.path} on {fit.layout}"
    problem += f" with {' '.join(as_arguments(given))}" * bool(given)
    if problems.keys() == {"host"}:
        problem += f" ({problems['host']})"
    elif "generate" in problems and {"rollout.gpu_memory_utilization"} == given.keys():
        problem += f" (in the default layout, {problems['generate']})"
    found = [search.proposal(fit, settings.plan.chosen)]
    if given:  # with other values for them, fewer GPUs may do
        fewer = found[0].changes["gpus"] - 1 if found[0] else search.MOST_GPUS
        found.append(search.proposal(fit, most_gpus=fewer))
    remedies = []
    for proposal in filter(None, found):
        # Only the size and the given keys need be changed, since `auto` finds the rest again.
        changes = {key: value for key, value in proposal.changes.items() if key not in settings.plan.chosen}
        remedies.append(f"add {' '.join(as_arguments(changes))}")
    return f"{problem}; {', or '.join(remedies) or 'use LoRA, shorter sequences or a smaller model'}"
