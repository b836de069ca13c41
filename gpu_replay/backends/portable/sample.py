"""A batch: draw anchors, work out each view's slots, and gather the fields."""

from collections.abc import Mapping

import torch

from ...errors import Key
from ...runtime.arrays import Array
from ...runtime.memory import Recycler
from ...sampling.recipes import Arguments, Recipe
from ...store.storage import Storage
from ..interface import Faults, Indexes
from .draw import Drawer
from .gather import Gather, deliver
from .transitions import Transitions
from .windows import Windows
from .words import Noise, Words


class PortableSampler:
    def __init__(
        self,
        storage: Storage,
        words: Words,
        recyclers: Mapping[Key, Recycler],
        recipe: Recipe,
        batch_size: int,
        faults: Faults,
    ) -> None:
        self.device, self.words, self.recipe = storage.device, words, recipe
        self.draw = Drawer(storage, words, recipe, batch_size, faults)
        outputs = recipe.outputs(batch_size)[len(recipe.marks) + len(recipe.sums) :]
        self.gather = Gather(self.device, recipe.fetches, outputs, recyclers)
        small = not (self.gather.groups or self.device.remote)
        self.expand = (
            Transitions(storage, recipe)
            if recipe.n_step
            else Windows(storage, recipe, batch_size, small)
        )

    def __call__(
        self, indexes: Indexes, arguments: Arguments, out: list[torch.Tensor] | None
    ) -> list[Array]:
        words = self.words.peek(self.draw.used)
        marks, views = self.expand(self.draw(indexes, arguments, words), arguments.gamma, words)
        noise = Noise(words[-1:]) if self.recipe.noisy else None
        if out is None:
            values = marks + [None] * len(self.recipe.fetches)
        else:
            values = [*map(deliver, marks, out), *out[len(marks) :]]
        self.gather(values, views, noise)
        return values
