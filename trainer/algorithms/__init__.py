"""Advantages, losses and the learning-rate clock, as pure functions."""
