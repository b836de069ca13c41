"""Lets Triton's interpreter run a mask such as `(lane < lanes) & (verdict == 0)`.

In Triton 3.9 it spreads a comparison of scalars over a block in the type of the operands, and its
loads and stores then refuse that as a mask. Compiled kernels are not affected.
"""

from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder


def _splat(block: Any, scalar: Any) -> Any:
    if scalar.data.dtype == bool:
        scalar = TensorHandle(scalar.data, tl.int1)
    return InterpreterBuilder.create_splat(interpreter_builder, block, scalar)


def keep_masks_boolean() -> None:
    interpreter_builder.create_splat = _splat
