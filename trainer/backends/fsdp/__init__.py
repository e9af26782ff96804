"""The FSDP2 back end, which trains transformers' own model classes."""
