"""Generates responses with an inference engine, scores them in environments, and collects them into a batch."""
