"""Launching a kernel at a fraction of the host time that `kernel[grid](...)` takes."""

from functools import partial, reduce
from operator import or_
from typing import Any

import torch

from ...runtime.device import ALIGNMENT, Device

WARPS = 4
THREADS = 32 * WARPS
MAX_PLANS = 256
"""So many sets of launches are kept for writes of different shapes."""

_OPTIONS = {
    "num_warps": WARPS,
    "enable_fp_fusion": False,  # So floats get the bits that the portable backend gives them.
    "maxnreg": 128,  # Left to pick its own budget, ptxas spills to save a register or two.
}

_address = torch.Tensor.data_ptr


def _addresses(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_addresses, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


class Launch:
    """A kernel with its grid, and all arguments but the leading ones that change between calls.

    The first argument is a tuple of tensors, whose dtypes never change. Any other changing
    argument must be marked `do_not_specialize`. That leaves alignment as the only thing that can
    call for another compiled variant.
    """

    def __init__(
        self, device: Device, kernel: Any, programs: int, *fixed: Any, **options: Any
    ) -> None:
        self._device, self._kernel, self._grid = device, kernel, (max(programs, 1), 1, 1)
        self._fixed = fixed
        self._options = _OPTIONS | options
        # Given an address, the launcher does not ask the driver about each pointer.
        self._fixed_addresses = _addresses(fixed)
        self._variants: dict[tuple[int, ...], tuple[Any, ...]] = {}

    def __call__(self, tensors: tuple[torch.Tensor, ...], *changing: Any) -> None:
        addresses = tuple(map(_address, tensors))
        variant: tuple[int, ...] = ()
        if reduce(or_, addresses) % ALIGNMENT:
            variant = tuple([not address % ALIGNMENT for address in addresses])
        known = self._variants.get(variant)
        if known is not None:
            run, handles, _ = known
            run(self._device.stream, *handles, addresses, *changing, *self._fixed_addresses)
            return
        compiled = self._kernel[self._grid](tensors, *changing, *self._fixed, **self._options)
        if compiled is not None:  # The interpreter compiles nothing.
            # The launcher, as Inductor calls it: with none of the hooks of Triton's own profiler.
            # `compiled` is kept since it unloads its function when it is freed.
            handles = (compiled.function, compiled.packed_metadata, None, None, None)
            self._variants[variant] = partial(compiled.run, *self._grid), handles, compiled
