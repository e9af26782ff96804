"""The part of slurm-rl that runs on the login node: settings, batch scripts, Slurm and runs.

It never imports torch.
"""
