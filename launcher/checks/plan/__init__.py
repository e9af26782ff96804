"""Estimates the memory and the time that a run will need before it is queued, and searches for the fastest layout."""
