"""Reads what `doctor` prints."""

import re

from launcher.doctor.login import SLURM_CHECKS
from launcher.doctor.tally import CHECKS

EVERY = [*SLURM_CHECKS, "folder", "job", *CHECKS]
GPU_ONLY = ["driver", "compiler", "GPUs", "sleep", "offload"]
TWO_NODES = ("cluster=gb200", "cluster.device=cpu", "cluster.gpus_per_node=1", "gpus=2")


class Printed:
    def __init__(self, stdout):
        rows = re.findall(r"^(\S.*?) {2,}(pass|fail|not applicable|not run) *(.*(?:\n {32}.*)*)", stdout, re.MULTILINE)
        assert [check for check, _, _ in rows] == EVERY, stdout
        self.verdicts = {check: verdict for check, verdict, _ in rows}
        self.texts = {check: text for check, _, text in rows}

    def having(self, verdict):
        return [check for check in EVERY if self.verdicts[check] == verdict]

    def only_failure(self, check):
        """Its text. Nothing after it may have passed."""
        assert self.having("fail") == [check], self.texts
        assert not set(self.having("pass")) & set(list(CHECKS)[max(EVERY.index(check) - EVERY.index("job"), 0) :])
        return self.texts[check]


def doctor(user, *settings, code=1):
    return Printed(user("doctor", *settings, code=code).stdout)
