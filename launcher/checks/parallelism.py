"""Checks the parallel layouts and the memory that they need before a run is queued."""

from launcher import console
from launcher.checks import shapes
from launcher.checks.plan.fit import Fit
from launcher.config.planning import as_arguments
from launcher.config.settings import Training
from launcher.jobs.layout import Layout
from trainer.config import budgets
from trainer.core.errors import UserError
from trainer.models import adapters, hub
from trainer.models.parallel import RolloutLayout, TrainLayout


def check(settings: Training, layout: Layout) -> None:
    """Check the parallel layouts and LoRA adapters against the models, whose configs `model.check` has fetched."""
    budgets.check_open_episodes(settings, layout.ranks)
    try:
        student, teacher_architecture = shapes.architectures(settings, dry=True)
    except hub.NotCachedError:  # only in a dry run, which has already printed a notice
        return
    ranks = layout.ranks
    adapters.for_backend(student, settings)
    rollout = RolloutLayout.of(settings, student, ranks) if settings.generates else None
    if settings.eval.only:
        if layout.device == "cuda":
            _check_weights(Fit(settings, layout, student, None))
        return
    training = TrainLayout.of(settings, student, ranks, teacher_architecture)
    if teacher_architecture:
        TrainLayout.of_teacher(settings, teacher_architecture, ranks)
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


def _check_weights(fit: Fit) -> None:
    if problem := fit.overweight():
        from launcher.checks.plan import search

        found = search.proposal(fit)
        remedy = f"add {' '.join(as_arguments(found.changes))}" if found else "use more GPUs or a smaller model"
        raise UserError(f"{problem}; {remedy}")
