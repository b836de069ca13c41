"""Vectorized index-gather, written once for NumPy on the CPU and for torch elsewhere."""

from collections import defaultdict

from ...errors import Key
from ...runtime.arrays import Array
from ...runtime.device import Fault
from ...runtime.memory import Recycler
from ...sampling.recipes import Recipe
from ...store.anchors import Anchors
from ...store.storage import Storage
from ...writing.forms import Form
from ..interface import Faults, Sampler
from .sample import PortableSampler
from .tree import Tree
from .words import Words
from .write import PortableWriter


class PortableBackend:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.defers = storage, storage.device.remote
        self._words = Words(storage.device, storage.random)
        self._recyclers: dict[Key, Recycler] = defaultdict(lambda: Recycler(storage.device.torch))
        self._writer = PortableWriter(storage)

    def append(self, form: Form, values: list[Array], steps: int | None, fault: Fault) -> None:
        self._writer.append(form, values, steps, fault)

    def update(self, form: Form, values: list[Array], ids: Array, fault: Fault) -> None:
        self._writer.update(form, values, ids, fault)

    def reweigh(self, ids: Array, priorities: Array, fault: Fault) -> None:
        self._writer.reweigh(ids, priorities, fault)

    def recover(self) -> None:
        self._writer.recover()

    def tree(self, anchors: Anchors) -> Tree:
        return Tree(self.storage, anchors)

    def sampler(self, recipe: Recipe, batch_size: int, faults: Faults) -> Sampler:
        return PortableSampler(
            self.storage, self._words, self._recyclers, recipe, batch_size, faults
        )
