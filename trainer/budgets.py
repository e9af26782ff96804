"""Sizes that bound the trainer's memory. `plan` needs them too, without torch."""

GPU_TOKENS, CPU_TOKENS = 4096, 1024  # in a micro-batch by default, before `train.cp`
CHUNK_LOGITS = 1 << 26  # that the head computes at a time
