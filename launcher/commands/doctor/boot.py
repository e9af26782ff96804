"""The first checks on each node, which then start `trainer.doctor`.

The nodes get this source through `python -c`, so it also runs under an old Python or without the run directory.
"""

import os
import sys


def say(check: str, verdict: str, text: str) -> None:
    """Print a check's result in the format that the launcher parses, and exit if it failed."""
    print(" | ".join(["doctor", os.environ["RANK"], os.environ["RL_NODE"], check, verdict, text]), flush=True)
    if verdict == "fail":
        sys.exit(1)


if __name__ == "__main__":
    python = f"{sys.executable} is Python {sys.version.split()[0]} on {os.uname().machine}"
    if sys.version_info < (3, 12):  # noqa: UP036
        say("Python", "fail", f"{python}; set cluster.python to a Python 3.12")
    say("Python", "pass", python)
    if not os.access(sys.argv[1], os.R_OK):
        say("nodes' folder", "fail", f"{sys.argv[1]} cannot be read; set runs_dir to a folder that all nodes share")
    # Under a block topology, Slurm's address of a node reads like rack3.node42.
    if os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").startswith("block."):
        level = os.environ["SLURM_TOPOLOGY_ADDR_PATTERN"].count("block") - 1
        os.environ["RL_RACK"] = os.environ["SLURM_TOPOLOGY_ADDR"].split(".")[level]
    os.environ["RL_HUB_MARK"] = sys.argv[2]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "trainer.doctor", sys.argv[1]])
