"""`doctor`: checks a cluster from the login node, and then in a short job."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher import console
from launcher.commands.doctor import job, login, racks, tally
from launcher.config import overrides
from launcher.config.settings import Training, compose
from launcher.config.size_range import SizeRange
from launcher.jobs import layout
from trainer.core import schema
from trainer.core.errors import UserError
from trainer.records.findings import Finding

FIXED_KEYS = (
    *("recipe", "from", "command", "model.path", "model.revision", "data.", "reward", "services.", "retry."),
    *("log.wandb.", "log.mlflow.", "parallelism", "plan.", "after"),
)
INDENT = 32


def run_doctor(arguments: Sequence[str]) -> int:
    """Run the checks, print a line for each, and return the exit code."""
    settings = _settings(arguments)
    try:
        verdicts = _show(login.checks(settings))
        if "fail" in verdicts:
            verdicts += _show((name, Finding("not run", "")) for name in ("job", *tally.CHECKS))
        else:
            with contextlib.closing(job.checks(_across_racks(settings))) as checks:
                verdicts += _show(checks)
    except KeyboardInterrupt:
        return 130
    print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts)))
    return int("fail" in verdicts or "not run" in verdicts)


def _settings(arguments: Sequence[str]) -> Training:
    """Return the settings of the doctor's job, sized for the number of ranks."""
    given = overrides.from_arguments(arguments)
    for key, value in schema.flatten(given).items():
        if any(key.startswith(fixed) if fixed.endswith(".") else key == fixed for fixed in FIXED_KEYS):
            raise UserError(
                f"{key}={value}: doctor makes one attempt with its own model and task, so this cannot be set; remove it"
            )
    settings = compose(given | {"recipe": str(Path(__file__).with_name("doctor.yaml"))})
    assert isinstance(settings, Training)
    for key in ("gpus", "nodes"):
        if isinstance(size := settings.value(key), SizeRange):
            raise UserError(f"{key}={size}: doctor checks one size; give a number, such as {key}={size.largest}")
    if os.path.lexists(settings.run_dir):
        raise UserError(f"name={settings.name}: {settings.run_dir} exists; choose another name")
    # Every rank needs a sample, or a faulty GPU could go unnoticed by having no work.
    ranks = _ranks(settings)
    prompts = max(settings.algorithm.prompts_per_step, -(-ranks // settings.algorithm.samples_per_prompt))
    algorithm = settings.algorithm.model_copy(update={"prompts_per_step": prompts})
    model = settings.model.model_copy(update={"path": str(settings.run_dir / "model")})
    # Tensor parallelism uses kernels and collectives that a single rank never loads.
    tp = 2 if ranks % 2 == 0 and "rollout.tp" not in schema.flatten(given) else settings.rollout.tp
    rollout = settings.rollout.model_copy(update={"tp": tp})
    return settings.model_copy(update={"model": model, "algorithm": algorithm, "rollout": rollout})


def _ranks(settings: Training) -> int:
    if settings.cluster.scheduler == "local":
        with contextlib.suppress(UserError):  # the job's own check reports it
            return layout.choose(settings, "local").ranks
    return settings.gpus or (settings.nodes or 1) * (settings.cluster.gpus_per_node or 1)


def _across_racks(settings: Training) -> Training:
    nodes = -(-_ranks(settings) // (settings.cluster.gpus_per_node or 1))
    return settings.model_copy(update={"cluster": racks.spread(settings.cluster, nodes)})


def _show(findings: Iterable[tuple[str, Finding]]) -> list[str]:
    verdicts: list[str] = []
    for check, finding in findings:
        text = console.plain(finding.text).replace("\n", "\n" + " " * INDENT)
        print(f"{check:16}{finding.verdict:16}{text}".rstrip(), flush=True)
        verdicts.append(finding.verdict)
    return verdicts
