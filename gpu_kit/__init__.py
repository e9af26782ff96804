"""A kit that tests and measures the trainer on a machine with one GPU, an older torch and no network."""
