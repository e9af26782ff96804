"""What a run will need, worked out before the queue."""
