"""Checks the parallel layouts and the memory that they need before a run is queued."""

from launcher import console
from launcher.checks import shapes
from launcher.checks.plan.fit import Fit
from launcher.config.planning import as_arguments
from launcher.config.settings import Training
from launcher.jobs.layout import Layout
from trainer.config import budgets
from trainer.core.errors import UserError
from trainer.models import Architecture, adapters, hub
from trainer.models.parallel import RolloutLayout, TrainLayout


def check(settings: Training, layout: Layout) -> None:
    """Check the parallel layouts and LoRA adapters against the models, whose configs `model.check` has fetched."""
    try:
        student, teacher_architecture = shapes.architectures(settings, dry=True)
    except hub.NotCachedError:  # only in a dry run, which has already printed a notice
        budgets.check_open_episodes(settings, layout.ranks)  # the only check of `layouts` that needs no model
        return
    ranks = layout.ranks
    training, rollout = layouts(settings, student, teacher_architecture, ranks)
    if not training:
        if layout.device == "cuda":
            _check_weights(Fit(settings, layout, student, None))
        return
    if layout.device == "cuda":
        fit = Fit(settings, layout, student, teacher_architecture)
        _check_weights(fit)
        for problem in fit.problems().values():
            console.notice(
                f"the run may not fit in memory: by estimate, {problem}; run `plan` with these settings to get a "
                "proposed change"
            )
    if training.replicas < ranks or training.ep > 1 or (rollout and rollout.replicas < ranks):
        console.notice(f"training with {training}" + (f"; generating with {rollout}" if rollout else ""))


def layouts(
    settings: Training, student: Architecture, teacher: Architecture | None, ranks: int
) -> tuple[TrainLayout | None, RolloutLayout | None]:
    """Return the layouts of training and of generation. Raise UserError if the run cannot be divided over `ranks`."""
    budgets.check_open_episodes(settings, ranks)
    adapters.for_backend(student, settings)
    rollout = RolloutLayout.of(settings, student, ranks) if settings.generates else None
    if settings.eval.only:
        return None, rollout
    training = TrainLayout.of(settings, student, ranks, teacher)
    if teacher:
        TrainLayout.of_teacher(settings, teacher, ranks)
    return training, rollout


def _check_weights(fit: Fit) -> None:
    if problem := fit.overweight():
        from launcher.checks.plan import search

        found = search.proposal(fit)
        remedy = f"add {' '.join(as_arguments(found.changes))}" if found else "use more GPUs or a smaller model"
        raise UserError(f"{problem}; {remedy}")
