"""The command line.

Each command imports only what it needs, because imports take most of its time.
"""

import errno
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from launcher import console
from launcher.runs import InterruptError
from trainer.core import secrets
from trainer.core.errors import FatalError, UserError


class Commands(click.Group):
    """A command group that prints a user's mistake or a file error without a traceback, and exits with 2."""

    def main(self, args: Any = None, *more: Any, **options: Any) -> Any:
        secrets.learn([args or sys.argv[1:], os.environ])
        with console.masking_secrets():
            return super().main(args, *more, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InterruptError as error:
            console.say(f"\n{error}")
            sys.exit(130)
        except FatalError as error:
            message = str(error)
        except BrokenPipeError:
            raise
        except OSError as error:
            message = _explain(error)
        for line in message.split("\n"):
            console.say(f"error: {line}")
        sys.exit(2)


def _explain(error: OSError) -> str:
    """Return the message for a file that cannot be read or written."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        problem = "the disk is full" if error.errno == errno.ENOSPC else "the disk is full for you (quota exceeded)"
        return f"{error.filename}: " * bool(error.filename) + f"{problem}; free some space, then try again"
    return f"{error.filename or 'a file'}: {error.strerror or error}; check its permissions and the free disk space"


class TakesCommand(click.Command):
    """A command that passes the words after `--` as `command`. click itself would discard the separator."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        if split == len(args) - 1:
            raise click.UsageError("`--` needs a command after it", ctx)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = args[split + 1 :]
        return rest


def start_options[F: Callable[..., Any]](function: F) -> F:
    """Add the arguments and options that all commands which start a run share."""
    options = [
        click.argument("settings", nargs=-1, metavar="[KEY=VALUE]..."),
        click.option("--dry-run", is_flag=True, help="Print the batch script and submit nothing."),
        click.option("--here", is_flag=True, help="Run inside this shell's Slurm allocation, and wait."),
        click.option("--wait", is_flag=True, help="Wait until the run ends. Exits with 1 if it or a gate fails."),
        click.option("--follow", is_flag=True, help="Like --wait, and print the run's progress."),
        click.option("--json", "as_json", is_flag=True, help="Print run, run_dir and job_id as JSON."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Reinforcement-learning post-training of language models, native to Slurm.

    RUN is a run's name, its directory or any of its job ids.
    """


@main.command()
@click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--json", "as_json", is_flag=True, help="Print the estimates as one JSON object.")
def plan(settings: tuple[str, ...], as_json: bool) -> None:
    """Estimate the memory, step time and GPU-hours of a run, and propose a layout that fits or is faster."""
    from launcher.commands.plan import print_plan

    print_plan(settings, as_json)


@main.command("list")
def list_names() -> None:
    """List the recipes and cluster profiles."""
    from launcher.commands import display

    display.recipes_and_profiles()


@main.command("submit", cls=TakesCommand)
@start_options
@click.option("--tiny", is_flag=True, help="Try the recipe with a tiny model of its family, on two CPU ranks.")
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=A,B,...",
    help="Submit one run per value. Repeat it for every combination of several keys.",
)
def submit_command(
    settings: tuple[str, ...],
    command: list[str],
    sweep: tuple[str, ...],
    dry_run: bool,
    here: bool,
    tiny: bool,
    **report: bool,
) -> None:
    """Start a run.

    \b
    submit cluster=gb200 recipe=mine.yaml gpus=64 time=4:00:00
    submit from=RUN@STEP train.lr=5e-7
    submit recipe=mine.yaml --sweep train.lr=1e-6,3e-6 --sweep seed=0,1
    submit cluster=h100 nodes=2 -- python my_program.py
    """
    from launcher.commands.started import announce
    from launcher.commands.submit import submit

    _check_flags(dry_run, report)
    if tiny:
        from launcher.commands.tiny import tiny_arguments

        settings = tuple(tiny_arguments(settings))
    if sweep:
        from launcher.commands.suite import run_sweep

        if here:
            raise click.UsageError(
                "--here: an allocation takes one run, but --sweep makes several; remove one of the two flags"
            )
        wait = report["wait"] or report["follow"]
        sys.exit(run_sweep(sweep, settings, command, dry=dry_run, wait=wait, as_json=report["as_json"]))
    if started := submit(settings, command, dry=dry_run, here=here):
        announce(started, here, **report)


@main.command()
@click.argument("run")
@start_options
@click.option("--refresh-code", is_flag=True, help="Use the current trainer and reward code, not the run's own copy.")
def resume(run: str, settings: tuple[str, ...], refresh_code: bool, dry_run: bool, here: bool, **report: bool) -> None:
    """Continue a run that has stopped, from its newest checkpoint."""
    from launcher.commands.resume import resume_run
    from launcher.commands.started import announce
    from launcher.runs import registry

    _check_flags(dry_run, report)
    found = registry.find(run, to_change=True)
    if started := resume_run(found, settings, refresh=refresh_code, dry=dry_run, here=here):
        announce(started, here, **report)


@main.command("eval")
@start_options
def evaluate(settings: tuple[str, ...], dry_run: bool, here: bool, **report: bool) -> None:
    """Evaluate a model, or a checkpoint of a run, in a job of its own.

    \b
    eval cluster=h100 model.path=Qwen/Qwen3-4B data.eval=aime.parquet eval.samples_per_prompt=32
    eval RUN@STEP gpus=8 --follow
    """
    from launcher.commands.started import announce
    from launcher.commands.submit import submit_evaluation
    from launcher.config.paths import SUFFIXES

    sources = [word for word in settings if word.startswith("from=") or not ("=" in word or word.endswith(SUFFIXES))]
    if len(sources) > 1:
        raise UserError(f"{' '.join(sources)}: an evaluation takes one run; use `eval` once for each")
    _check_flags(dry_run, report)
    if started := submit_evaluation(settings, dry=dry_run, here=here):
        announce(started, here, **report)


@main.command()
@click.argument("run", metavar="RUN[@STEP|@best|@last]")
@click.argument("settings", nargs=-1, metavar="[after=RUN] [KEY=VALUE]...")
@click.option(
    "--to", type=click.Path(path_type=Path), help="A new folder. Default: exports/step-N in the run directory."
)
@click.option("--adapter-only", is_flag=True, help="Write only the LoRA adapter, by default to exports/step-N-adapter.")
def export(run: str, settings: tuple[str, ...], to: Path | None, adapter_only: bool) -> None:
    """Export a checkpoint as a Hugging Face model. This needs no GPU, and the run can keep training.

    With settings, such as after=RUN, the export is a job of its own.
    """
    from launcher.commands.export import export_checkpoint

    if settings and adapter_only:
        raise UserError(f"--adapter-only: is not available with {settings[0]}; a finished LoRA run has adapter/ anyway")
    if settings:
        from launcher.commands.queued_export import submit_export

        started, target = submit_export(run, to, settings)
        console.say(started.summary)
        print(console.plain(str(target)))
        return
    print(console.plain(str(export_checkpoint(run, to, adapter_only=adapter_only))))


@main.command()
@click.argument("run")
@click.option("--dry-run", "dry", is_flag=True, help="Print what would be removed, and remove nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is asked.")
@click.option("--abandon", is_flag=True, help="Also free the checkpoint from which an unfinished run would resume.")
@click.option("--snapshots", is_flag=True, help="Also remove the weights-only snapshots, and make no new ones.")
def clean(run: str, **options: bool) -> None:
    """Free a stopped run's optimizer state and old checkpoints. Its model, metrics and logs stay."""
    from launcher.commands.clean import clean_run
    from launcher.runs import registry

    clean_run(registry.find(run, to_change=True), **options)


@main.command()
@click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
def fetch(settings: tuple[str, ...]) -> None:
    """Download a run's models and data into the hub cache, for compute nodes that are offline."""
    from launcher.checks.fetch import fetch_all

    fetch_all(settings)


@main.command()
@click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--rows", type=click.IntRange(1), default=3, show_default=True, help="How many rows to show.")
@click.option(
    "--answer",
    multiple=True,
    help="A response to score, or a turn of an episode. Can be repeated. Default: one made from the ground truth.",
)
def preview(settings: tuple[str, ...], rows: int, answer: tuple[str, ...]) -> None:
    """Show prompts as the model will see them, and score a response or an episode. This needs no GPU."""
    from launcher.commands.preview import print_preview

    print_preview(settings, rows, answer)


@main.command()
@click.argument("spec", metavar="NAME|FILE")
@click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--only", multiple=True, metavar="LABEL", help="Submit only this run of the suite. Can be repeated.")
@click.option("--dry-run", is_flag=True, help="Check every recipe, print the GPU-hours and submit nothing.")
@click.option("--wait/--no-wait", default=None, help="Wait for the verdicts. Default: wait, except with --show.")
@click.option("--show", is_flag=True, help="Print the results of the suite's latest submission, and submit nothing.")
@click.option("--rerun", is_flag=True, help="Submit the failed runs of the suite's latest submission again.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdicts as JSON.")
def suite(
    spec: str,
    settings: tuple[str, ...],
    only: tuple[str, ...],
    dry_run: bool,
    wait: bool | None,
    show: bool,
    rerun: bool,
    as_json: bool,
) -> None:
    """Run a suite of recipes and check their gates.

    Exits with 0 if all runs pass, 1 if any fails, and 3 if --show finds unfinished runs.

    \b
    suite release cluster=gb200 cluster.account=research
    suite release --show
    suite release --rerun
    """
    from launcher.commands.suite import rerun_suite, run_suite, show_suite

    _check_flags(dry_run, {"wait": bool(wait), "as_json": as_json, "show": show})
    if show and (extra := [*settings, *["--only"] * bool(only), *["--rerun"] * rerun]):
        raise click.UsageError(
            f"{extra[0]}: cannot be used with --show, which only prints an earlier submission; remove one of them"
        )
    if show:
        sys.exit(show_suite(spec, wait=bool(wait), as_json=as_json))
    start = rerun_suite if rerun else run_suite
    sys.exit(start(spec, settings, only, dry=dry_run, wait=wait is not False, as_json=as_json))


@main.command("report")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--to",
    type=click.Path(path_type=Path),
    help="The file to write. Default: report.html, in the run directory if there is one run.",
)
def write_report(runs: tuple[str, ...], to: Path | None) -> None:
    """Write an HTML report of runs: diagnosis, tuning advice, curves, phases, attempts, gates and responses."""
    from launcher.commands.report import write_page

    print(console.plain(str(write_page(runs, to))))


def _check_flags(dry_run: bool, report: dict[str, bool]) -> None:
    if dry_run and (given := [name.removeprefix("as_") for name, value in report.items() if value]):
        raise click.UsageError(
            f"--{given[0]}: cannot be used with --dry-run, which submits nothing; remove one of them"
        )


@main.command()
@click.argument("run", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for RUN, or a list of them for all runs.")
def status(run: str | None, as_json: bool) -> None:
    """List runs, or show one with its attempts, GPU-hours and size, and the reason why it does not learn."""
    from launcher.commands.status import print_status

    print_status(run, as_json)


@main.command()
@click.argument("run")
@click.option("--rank", type=click.IntRange(0), help="Only this rank's lines.")
@click.option("--attempt", type=click.IntRange(1), help="Only this attempt, counted from 1.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing, across requeues, until the run ends.")
@click.option(
    "--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines, and with --follow the new ones."
)
@click.option("--service", metavar="NAME", help="The log of this service, instead of that of the ranks.")
def logs(run: str, rank: int | None, attempt: int | None, follow: bool, tail: int | None, service: str | None) -> None:
    """Print a run's log, over all its attempts."""
    from launcher.commands.logs import print_logs
    from launcher.commands.service_logs import print_service_logs
    from launcher.runs import registry

    if service is None:
        print_logs(registry.find(run), rank=rank, attempt=attempt, follow=follow, last=tail)
    elif rank is None:
        print_service_logs(registry.find(run), service, attempt=attempt, follow=follow, last=tail)
    else:
        raise UserError(f"--rank {rank}: a service's log has no ranks; remove the flag")


@main.command()
@click.argument("run")
@click.option("--step", type=click.IntRange(0), metavar="N", help="Only this step. Default: the latest.")
@click.option("--eval", "evaluation", is_flag=True, help="The samples of evaluation, not those of training.")
@click.option("--worst", is_flag=True, help="The lowest rewards first.")
@click.option("--best", is_flag=True, help="The highest rewards first.")
@click.option("--failed", is_flag=True, help="Only those that failed, of all steps unless --step is given.")
@click.option(
    "--end",
    type=click.Choice(["stop", "length", "done", "truncated", "max_turns", "max_episode_tokens", "failed"]),
    help="Only those that ended for this reason.",
)
@click.option("--source", metavar="NAME", help="Only those of this data source.")
@click.option("--count", "-n", type=click.IntRange(1), metavar="COUNT", help="How many. Default: 3.")
@click.option("--all", "everything", is_flag=True, help="Print every sample that matches.")
@click.option(
    "--json", "as_json", is_flag=True, help="One JSON object per line, by default for all samples of all steps."
)
def samples(run: str, **options: Any) -> None:
    """Print the responses and episodes that a run has logged."""
    from launcher.commands.samples import Query, print_samples
    from launcher.runs import registry

    query = Query(**options)
    print_samples(registry.find(run), query)


@main.command()
@click.argument("settings", nargs=-1, metavar="[KEY=VALUE]...")
def doctor(settings: tuple[str, ...]) -> None:
    """Check a cluster, from the login node to one training step.

    \b
    doctor cluster=gb200 cluster.account=research nodes=2
    """
    from launcher.commands.doctor import run_doctor

    sys.exit(run_doctor(settings))


@main.command()
@click.argument("run")
def cancel(run: str) -> None:
    """Stop a run. `resume` can continue it."""
    from launcher.commands.cancel import cancel_run
    from launcher.runs import registry

    cancel_run(registry.find(run, to_change=True))
