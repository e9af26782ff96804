"""Samples, the batch of a training step, and packed micro-batches."""
