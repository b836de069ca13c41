"""Vectorized index-gather, written once for NumPy on the CPU and for torch elsewhere."""

from collections import defaultdict

from ...errors import Key
from ...runtime.memory import Recycler
from ...sampling.recipes import Recipe
from ...store.anchors import Anchors
from ...store.storage import Storage
from ..interface import Faults, Sampler
from .append import Appender
from .overwrite import Overwriter
from .sample import PortableSampler
from .tree import Tree
from .words import Words


class PortableBackend:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.defers = storage, storage.device.remote
        self._words = Words(storage.device, storage.random)
        self._recyclers: dict[Key, Recycler] = defaultdict(lambda: Recycler(storage.device.torch))
        self._appender, overwriter = Appender(storage), Overwriter(storage)
        self.append = self._appender.append
        self.update, self.reweigh = overwriter.update, overwriter.reweigh

    def recover(self) -> None:
        self._appender.recover()

    def tree(self, anchors: Anchors) -> Tree:
        return Tree(self.storage, anchors)

    def sampler(self, recipe: Recipe, batch_size: int, faults: Faults) -> Sampler:
        return PortableSampler(
            self.storage, self._words, self._recyclers, recipe, batch_size, faults
        )
