"""Each row's priority, from which the backends build their sum trees."""

import sys

import torch

from ..runtime.device import Device

SCALE = 2.0**-40
"""So that no sum of masses overflows."""
TOP, ALPHA, CEILING = range(3)
"""The places in `Priorities.state`."""
PADDING = 16


class Priorities:
    """A row's mass is `priority**alpha * SCALE`, with an alpha of 1 until a sample names one."""

    def __init__(self, device: Device, slots: int) -> None:
        self.alpha: float | None = None
        self.ceiling = sys.float_info.max
        """The highest priority whose mass is finite."""
        self.masses_tensor = device.zeros((-(-slots // PADDING) * PADDING,), torch.float64)
        self.state_tensor = device.zeros((3,), torch.float64)
        """The highest mass so far, then alpha and the ceiling where a CUDA graph sees them."""
        self.masses, self.state = device.view(self.masses_tensor), device.view(self.state_tensor)
        self.masses_tensor.fill_(SCALE)
        self.adopt(None, SCALE)

    def adopt(self, alpha: float | None, top: float) -> None:
        """Take the masses to be those of `alpha`."""
        self.alpha = alpha
        power = 1.0 if alpha is None else alpha
        self.ceiling = _ceiling(power)
        for i, number in enumerate((top, power, self.ceiling)):
            self.state_tensor[i].fill_(number)

    def fix(self, alpha: float) -> None:
        """The first call sets alpha, and may wait for the device."""
        if self.alpha is None:
            highest = 1.0 if self.state_tensor.is_meta else float(self.state[TOP]) / SCALE
            if highest > _ceiling(alpha):
                raise ValueError(f"alpha: the priority {highest} to the power {alpha} is infinite")
            masses = self.masses_tensor
            zero = masses == 0
            masses.div_(SCALE).pow_(alpha).mul_(SCALE).masked_fill_(zero, 0)
            self.adopt(alpha, highest**alpha * SCALE)
        elif alpha != self.alpha:
            raise ValueError(f"alpha: a buffer has only one, here {self.alpha}, got {alpha}")


def _ceiling(alpha: float) -> float:
    return float((sys.float_info.max / 2) ** (1 / alpha)) if alpha > 1 else sys.float_info.max
