"""The implementation of each command of `python -m launcher`."""
