"""Fused versions of the operations in `ops/`, one module each. `trainer/backends/kernels.py` lists and checks them.

The Triton kernels compute in float32 and round once. They use no atomics and no autotuning, and their offsets have 64
bits. None is specialised on a number of rows, so a new micro-batch compiles nothing. Only the delta rule, which
comes from a library, rounds some of its intermediate values.
"""
