"""The element types that a field can have, and how NumPy and torch see each."""

import numpy as np
import torch

NUMPY = {
    getattr(torch, name): np.dtype(name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64"),
    )
}
TORCH = {numpy: dtype for dtype, numpy in NUMPY.items()}
SUPPORTED = {*NUMPY, torch.bfloat16}
DECODED = (torch.float32, torch.float16, torch.bfloat16)
"""What a gather can decode or convert to."""

_STAND_INS = {
    torch.bfloat16: torch.int16,  # NumPy lacks it.
    torch.uint16: torch.int16,  # torch cannot index these three.
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}


def check_decoded(name: str, dtype: object) -> None:
    if dtype not in DECODED:
        raise ValueError(f"{name}: expected float32, float16 or bfloat16, got {dtype!r}")


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The type in which both libraries can move the bits of `dtype`."""
    return _STAND_INS.get(dtype, dtype)


def carried(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` viewed as its carrier."""
    return tensor.view(_STAND_INS[tensor.dtype]) if tensor.dtype in _STAND_INS else tensor


def fits(given: torch.dtype, wanted: torch.dtype) -> bool:
    """Floats take any number. Integers and bools take the types whose every value they hold."""
    if wanted.is_floating_point or given.is_floating_point:
        return wanted.is_floating_point
    return bool(np.can_cast(NUMPY[given], NUMPY[wanted]))


def convert(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor` as `dtype`, in its carrier. Every device narrows to 16 bits by way of float32."""
    if tensor.dtype != dtype and dtype in (torch.float16, torch.bfloat16):
        tensor = tensor.to(torch.float32)
    return carried(tensor.to(dtype))


def label(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
