"""The checks that `doctor` runs in each rank of its job."""
