"""The narrow interface at which the backends meet. Both must give the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ..arrays import Array
from ..device import Fault
from ..episodes import Queue
from ..forms import Form
from ..recipes import Recipe
from ..storage import Storage


class Faults(NamedTuple):
    """How a sample can fail."""

    empty: Fault
    """There are too few anchors to draw."""
    misfit: Fault
    """A given id starts no window, or a drawn episode is too long."""


Sampler = Callable[[Queue | None, Any, list[torch.Tensor] | None], list[torch.Tensor]]
"""Takes the anchors' queue, gamma or the given ids, and tensors to fill, if any; returns the
recipe's outputs. Rows that failed have id -1, false flags, NaN in floats and zero elsewhere."""


class Backend(Protocol):
    """Values come from `Field.accept`: NumPy arrays are stored bits, and tensors are still to be
    judged by value and converted. If one is bad, the backend reports to `fault` and stores nothing.
    """

    storage: Storage

    def append(self, form: Form, values: list[Array], steps: int | None, fault: Fault) -> None:
        """Append `steps` steps per env, or a single one whose values have no time dimension."""

    def update(self, form: Form, values: list[Array], ids: Array, fault: Fault) -> None:
        """Overwrite live rows. The last of duplicate ids wins."""

    def sampler(self, recipe: Recipe, batch_size: int, faults: Faults) -> Sampler:
        """Draw and gather, prepared once for many calls."""


BackendFactory = Callable[[Storage], Backend]
