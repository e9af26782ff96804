"""The FSDP2 back end, over transformers' own models."""
