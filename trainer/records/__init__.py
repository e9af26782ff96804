"""The formats in a run directory that both the launcher and the trainer read. Imports no torch."""
