"""The login node's side of slurm-rl: settings, the batch script, Slurm and runs. It never imports torch."""
