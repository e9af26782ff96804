"""Keeps `resume` from overwriting what a run has already produced."""

from launcher import console
from launcher.runs import Run
from trainer.core.errors import UserError
from trainer.core.files import link_tree
from trainer.records import catalog, products


def check_resumable(run: Run, completed_step: int | None) -> None:
    """Refuse a resume that would train again, and so replace, steps whose checkpoints have been lost."""
    catalog.check_none_lost(run.folder)
    newest = catalog.newest_step(run.folder)
    if completed_step is not None and (newest or 0) < completed_step:
        fork = f"fork step {newest} with `submit from={run.name}`, " if newest else ""
        raise UserError(
            f"{run.name}: completed step {completed_step}, but has no checkpoint of it to continue from, so a resume "
            f"would replace its results; {fork}restore the checkpoint, or submit a new run with "
            f"model.path={run.folder}/hf"
        )


def keep_model(run: Run, step: int) -> None:
    """Keep a completed run's model where `export` would put it, because training further replaces `hf/`."""
    target = run.folder / "exports" / catalog.name_of(step, 0)
    if (run.folder / "hf").is_dir() and not target.exists():
        products.link_final_model(run.folder, target)
        console.notice(f"hf/ will hold the new model, and the model of step {step} is kept in {target}")
    alone = target.with_name(f"{target.name}-adapter")
    if not (run.folder / "hf").is_dir() and (run.folder / "adapter").is_dir() and not alone.exists():
        link_tree(run.folder / "adapter", alone)
        console.notice(f"adapter/ will hold the new adapter, and that of step {step} is kept in {alone}")
