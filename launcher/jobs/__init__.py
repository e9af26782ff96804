"""Turns settings into a Slurm job: its size, its container and its batch script."""
