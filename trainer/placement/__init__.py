"""Where generation and training run: in turns on the same GPUs, or at the same time on different ones."""
