"""Checks all runs of a suite, estimates their cost, and submits them."""

from collections.abc import Sequence

from launcher import console, slurm
from launcher.checks import scheduler
from launcher.commands import cancel, submit
from launcher.commands.submit import Prepared
from launcher.commands.suite import verdicts
from launcher.commands.suite.cases import Case
from launcher.commands.suite.record import Member, Record
from launcher.config import duration
from trainer.core.errors import UserError


def prepare(record: Record, cases: Sequence[Case], arguments: Sequence[str], *, dry: bool) -> dict[str, Prepared]:
    """Check every case and return the prepared runs by label. All mistakes are reported, not only the first."""
    members = {member.label: member for member in record.members}
    ready, errors = {}, []
    for case in cases:
        member = members.get(case.label) or Member(case.label)
        name = f"{record.name}-{case.label}" + f"-rerun{len(member.folders)}" * bool(member.folders)
        console.say(f"checking {case.label}")
        try:
            given = [*case.arguments, *record.arguments, *arguments, f"name={name}"]
            prepared = submit.prepare(given, record.command, dry=dry, here=False, suite=case.suite)
            if prepared.job.mode == "batch" and not dry:
                scheduler.check_it_would_run(prepared.job, prepared.text)
        except slurm.OutageError:
            raise
        except UserError as error:
            errors += [f"{case.label}: {line}" for line in str(error).split("\n")]
            continue
        ready[case.label] = prepared
        speeds = [case.published[name] for name in prepared.settings.cluster.lineage if name in case.published]
        member.compared, member.published = bool(case.published), speeds[-1].model_dump() if speeds else None
        if case.label not in members:
            record.members.append(member)
    if errors:
        raise UserError("\n".join([*errors, "nothing was submitted"]))
    return ready


def cost(ready: dict[str, Prepared]) -> list[str]:
    """Return lines with the most GPU-hours that one attempt of each run can take: its GPUs times its time limit.

    After a dry run, each line also says when Slurm expects the run to start.
    """
    lines, hours, width = [], [], max(map(len, ready))
    for label, prepared in ready.items():
        limit, ranks = prepared.settings.time, prepared.job.layout.most_gpus
        if seconds := limit and duration.seconds(limit):
            hours.append(ranks * seconds / 3600)
            lines.append(
                f"{label:{width}}  {ranks:4} GPU(s) x {duration.readable(seconds):>7} = {hours[-1]:.1f} GPU-hours"
            )
        else:
            lines.append(f"{label:{width}}  {ranks:4} GPU(s), with no time limit set")
    column = max(map(len, lines))
    starts = (prepared.start for prepared in ready.values())
    lines = [f"{line:{column}}  starts {start}" if start else line for line, start in zip(lines, starts, strict=True)]
    if not hours:
        return [*lines, f"{len(ready)} run(s): the GPU-hours are unknown; set `time` to get an upper bound"]
    unknown = len(ready) - len(hours)
    total = f"{len(ready)} run(s): up to {sum(hours):,.1f} GPU-hours for one attempt of each"
    return [*lines, total + f", not counting {unknown} run(s) with no time limit set" * bool(unknown)]


def launch(record: Record, ready: dict[str, Prepared]) -> None:
    """Submit the prepared runs. Local runs go one at a time, because they would compete for this machine's GPUs."""
    members = {member.label: member for member in record.members}
    for count, (label, prepared) in enumerate(ready.items()):
        try:
            started = submit.launch(prepared)
        except UserError as error:
            rest = f"{count} run(s) were submitted; `suite {record.name} --rerun` submits the rest"
            raise UserError(f"{label}: {error}\n{rest}") from None
        members[label].folders.append(str(started.run.folder))
        record.save()
        console.say(started.summary.partition("\n")[0])
        if prepared.job.mode == "local":
            try:
                verdicts.wait([members[label]])
            except KeyboardInterrupt:
                cancel.cancel_run(started.run)
                raise
