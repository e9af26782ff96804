"""Combines the ranks' reports into one finding per check."""

from collections import defaultdict
from collections.abc import Iterator

from launcher.runs.attempts import Failure
from trainer.records.findings import Finding, Report, failed

# The checks in the order in which a rank runs them, each with the remedy to show if a rank dies during it.
CHECKS = {
    "Python": "check cluster.python, cluster.container and cluster.wrapper, and that all nodes see runs_dir",
    "nodes' folder": "set runs_dir to a folder that all nodes share",
    "packages": "reinstall slurm-rl's `train` extra for the nodes",
    "hub cache": "set cluster.env.HF_HUB_CACHE to another folder",
    "hub": "set cluster.offline=true",
    "driver": "look at nvidia-smi on the node",
    "compiler": "set cluster.env.CC to another compiler",
    "GPUs": "look at nvidia-smi on the node",
    "collectives": "see the log with cluster.env.NCCL_DEBUG=INFO",
    "NVLink": "see the log with cluster.env.NCCL_DEBUG=INFO",
    "racks": "see the log",
    "engines": "see the log, with cluster.env.VLLM_LOGGING_LEVEL=INFO for more",
    "kernels": "see the log",
    "sleep": "see the log, with cluster.env.VLLM_LOGGING_LEVEL=INFO for more",
    "offload": "see the log",
    "training": "see the log",
}
# The ranks continue after one of these has failed, so such a failure does not explain why a job ended early.
NOT_FATAL = ("hub cache", "hub", "NVLink", "kernels")


class Tally:
    """Collects the reports that the ranks print to the job's log."""

    def __init__(self) -> None:
        self._reports: dict[str, dict[int, Report]] = {check: {} for check in CHECKS}
        self._waiting = list(CHECKS)

    def add(self, line: str) -> None:
        """Record the report in a log line, if it holds one."""
        if (report := Report.parse(line)) and report.check in CHECKS:
            self._reports[report.check][report.rank] = report

    @property
    def has_reports(self) -> bool:
        return any(self._reports.values())

    @property
    def explains_failure(self) -> bool:
        fatal = (found for check, found in self._reports.items() if check not in NOT_FATAL)
        return any(report.finding.verdict == "fail" for found in fatal for report in found.values())

    def blame(self, failure: Failure) -> bool:
        """Fail the check that the failed rank was running. Return False if there is no such check."""
        rank = failure.rank
        if rank is None or not (check := next((name for name in CHECKS if rank not in self._reports[name]), None)):
            return False
        self._reports[check][rank] = Report(rank, failure.node or "", check, failed(failure.error, CHECKS[check]))
        return True

    def settled(self, ranks: int, *, final: bool) -> Iterator[tuple[str, Finding]]:
        """Yield each check once, as soon as all ranks have reported on it. The `final` call yields all the rest."""
        while self._waiting and (final or len(self._reports[self._waiting[0]]) == ranks):
            check = self._waiting.pop(0)
            yield check, _combined([report for _, report in sorted(self._reports[check].items())], ranks)


def _combined(reports: list[Report], ranks: int) -> Finding:
    for verdict in ("fail", "warning"):
        nodes: dict[str, dict[str, None]] = defaultdict(dict)
        for report in reports:
            if report.finding.verdict == verdict:
                nodes[report.finding.text][report.node] = None
        if nodes:
            return Finding(verdict, "\n".join(f"on {', '.join(names)}: {text}" for text, names in nodes.items()))
    if reports and len(reports) == ranks:
        return reports[0].finding
    return Finding("not run", f"only {len(reports)} of {ranks} ranks got this far" if reports else "")
