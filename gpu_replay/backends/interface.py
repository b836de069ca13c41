"""The narrow interface at which the backends meet. Both must give the same bits.

Noise and weighted draws match only in distribution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ..runtime.arrays import Array
from ..runtime.device import Fault
from ..sampling.recipes import Arguments, Recipe
from ..store.anchors import Anchors
from ..store.episodes import Index, Queue
from ..store.storage import Storage
from ..writing.forms import Form


class Faults(NamedTuple):
    """How a sample can fail."""

    empty: Fault
    """There are too few anchors to draw."""
    misfit: Fault
    """A given id starts no window, or a drawn episode is too long."""


type Indexes = tuple[Queue | None, Any]
"""The queue of `Anchors.rule`, then the sum tree or else the queue of `Anchors.turn_rule`."""

type Sampler = Callable[[Indexes, Arguments, list[torch.Tensor] | None], list[Array]]
"""Takes tensors to fill, if any, and returns the recipe's outputs: tensors or, on the host, NumPy
arrays in their place. Rows that failed have id -1, false flags, NaN in floats and zero elsewhere.
"""


class Backend(Protocol):
    """Values come from `Field.accept`: NumPy arrays are stored bits, and tensors are still to be
    judged by value and converted. If one is bad, the backend reports to `fault` and stores nothing.
    """

    storage: Storage
    defers: bool
    """Whether it leaves failures in their `Fault`, and does not raise them at once."""

    def append(self, form: Form, values: list[Array], steps: int | None, fault: Fault) -> None:
        """Append `steps` steps per env, or a single one whose values have no time dimension."""

    def update(self, form: Form, values: list[Array], ids: Array, fault: Fault) -> None:
        """Overwrite live rows. The last of duplicate ids wins."""

    def reweigh(self, ids: Array, priorities: Array, fault: Fault) -> None:
        """`update` for the storage's priorities. Both arguments are vectors."""

    def recover(self) -> None:
        """A call was cut short, as by Ctrl-C. Finish or undo any append, and repair the rest."""

    def tree(self, anchors: Anchors) -> Index:
        """A new sum tree over these anchors. It catches up with the rows whenever it draws."""

    def sampler(self, recipe: Recipe, batch_size: int, faults: Faults) -> Sampler:
        """Draw and gather, prepared once for many calls."""


type BackendFactory = Callable[[Storage], Backend]
