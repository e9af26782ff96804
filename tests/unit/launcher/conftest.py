"""These tests run the launcher in their own process, with no Slurm."""

from tests.support.launcher import user

__all__ = ["user"]
