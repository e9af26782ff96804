"""Estimates the memory that a run will need, before it is queued."""
