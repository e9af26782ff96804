"""`export RUN after=RUN`: an export as a job of its own, which waits for a run."""

from collections.abc import Sequence
from pathlib import Path

from launcher.checks import chain, hub_cache, inputs
from launcher.checks.chain import Chain
from launcher.commands import export, submit
from launcher.commands.starting import Started
from launcher.config import overrides
from launcher.config.overrides import Layer
from launcher.config.settings import Training, fresh_name
from launcher.runs import fork, registry
from trainer.core.errors import UserError

SCRIPT = 'PYTHONPATH=$0 exec "$RL_PYTHON" -P -m trainer.export.awaited "$@"'


def submit_export(spec: str, to: Path | None, arguments: Sequence[str]) -> tuple[Started, Path]:
    """Queue the export of `spec` with one rank on the run's own cluster. Return its run, and the model's folder."""
    name, point = fork.split(spec)
    run, after = registry.find(name, to_change=True), overrides.from_arguments(arguments).get("after")
    code = run.folder / "code" / str(run.record()["code"])
    source = chain.training_settings(run, spec)
    if not (code / "trainer/export/awaited.py").exists():
        raise UserError(f"{spec}: its copy of the trainer is too old to export in a job; use `export {spec}` alone")
    links = Chain.of(after)
    step = links.point(spec, run, point or "last")
    target = export.new_folder(to or chain.export_folder(spec, run, step))
    if to:
        target.parent.mkdir(parents=True, exist_ok=True)
    mounts = [*links.folders(source), *([target.parent] if to else [])]
    command = ["bash", "-c", SCRIPT, str(code), str(run.folder), step, str(target)]
    suite = [(Path.cwd(), _like(source, fresh_name(f"export-{run.name}"), mounts))]
    return submit.launch(submit.prepare(arguments, command, dry=False, here=False, suite=suite, links=links)), target


def _like(source: Training, name: str, mounts: Sequence[Path]) -> Layer:
    """Return the settings of a command that sees the same files and variables as a run's trainer."""
    source = source.changed(chain.stand_ins(source))
    cluster = source.cluster.model_dump(mode="json")
    cluster["env"] |= hub_cache.environment(source)
    if source.cluster.container.image:
        cluster["container"]["mounts"] += map(str, [*mounts, *inputs.paths(source)])
    for option in ("dependency", "hold", "begin"):  # these were meant for the run's own job
        cluster["sbatch"].pop(option, None)
    return {"name": name, "runs_dir": source.runs_dir, "gpus": 1, "time": source.time, "cluster": cluster}
