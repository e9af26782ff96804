"""Reports a run's metrics and samples."""
