"""Users' tools and environments, and the worker processes that run them. This package does not import torch."""
