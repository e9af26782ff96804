"""What runs on the compute nodes. Knows nothing of Slurm; importing the package imports no torch."""
