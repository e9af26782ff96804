"""The checks and estimates that are made before a job is queued."""
