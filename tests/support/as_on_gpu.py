"""Closes the gaps between Triton's interpreter and a GPU that flash-linear-attention's kernels fall into."""

import builtins
import contextlib
import importlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def prepare_delta_rule():
    """Make a loop's counter a tensor, as it is when compiled, and invert each chunk's matrix as a GPU does."""

    def counters(*bounds):
        for counter in builtins.range(*bounds):
            yield tl.tensor(TensorHandle(np.array([counter], np.int64), tl.int64), tl.int64)

    importlib.import_module("trainer.backends.fused.delta_rule")
    importlib.import_module("fla.ops.common.chunk_delta_h").range = counters
    importlib.import_module("fla.ops.gated_delta_rule.chunk_fwd_intra").USE_RECURSIVE_DOUBLING = tl.constexpr(True)


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(handle):
    bits = torch.tensor(handle.data, dtype=torch.float32).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


@contextlib.contextmanager
def bfloat16_arithmetic():
    """Compute in bfloat16, and round to the nearest. The interpreter would take the bits for integers, and truncate."""

    def elementwise(operation):
        def run(builder, *operands):
            *handles, function = operands
            result = operation(builder, *map(_widened, handles), function)
            return _rounded(result) if handles[0].dtype.scalar == tl.bfloat16 else result

        return run

    def cast(builder, source, target, original=InterpreterBuilder.cast_impl):
        return _rounded(source) if target.scalar == tl.bfloat16 else original(builder, _widened(source), target)

    def dot(builder, left, right, *more, original=InterpreterBuilder.create_dot):
        return original(builder, _widened(left), _widened(right), *more)

    changes = {name: elementwise(getattr(InterpreterBuilder, name)) for name in ("binary_op", "unary_op")}
    with mock.patch.multiple(interpreter.InterpreterBuilder, cast_impl=cast, create_dot=dot, **changes):
        yield
