"""What each command of `python -m launcher` does."""
