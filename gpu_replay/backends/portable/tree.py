"""A sum tree over the slots, in which a slot counts only while a window starts there."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch

from ...runtime.arrays import Array, Namespace, Scalars, modulo
from ...store.anchors import Anchors
from ...store.episodes import NEVER, Index
from ...store.priorities import PADDING
from ...store.storage import Storage
from ..rng import POSITIVE, SPREAD, UNIT
from .anchors import is_start, limits

WIDTH = PADDING
_BITS = WIDTH.bit_length() - 1
_ROOTS = 4096
"""The top level has no more nodes than this, and is searched whole."""
_CHUNK = 1 << 20
_DRAWS = 1024
"""So many descend at a time on the host, where their rows then stay in the cache."""
_FEW = 6
_PIECES = 64
_LEAST = 5e-324
_BELOW_ONE = UNIT * (1 - 2.0**-40)
"""Scales a word to so far below 1 that no rounding of a short sum makes up for it."""


class Tree(Index):
    """Sums are always recomputed from their children: adding differences would drift."""

    def __init__(self, storage: Storage, anchors: Anchors) -> None:
        device, masses = storage.device, storage.prioritize().masses
        self._storage, self._anchors, self._xp = storage, anchors, device.xp
        sizes = [len(masses), len(masses) // WIDTH]
        while sizes[-1] > _ROOTS:
            sizes.append(-(-sizes[-1] // WIDTH))
        self.tensors = (
            device.zeros((2, storage.num_envs), torch.int64),
            device.zeros((len(masses),), torch.bool),
            *(device.zeros((-(-n // WIDTH) * WIDTH,), torch.float64) for n in sizes),
        )
        (self._lower, self._upper), self._starts, *self._levels = map(device.view, self.tensors)
        """`_lower` and `_upper` are the `limits` that `_starts` was last brought up to."""
        self._masses = masses
        self._children = [level.reshape(-1, WIDTH) for level in self._levels[:-1]]
        self._stale: list[Array] | None = []
        """The slots whose sums are out of date. None is all."""
        self._turnover = -NEVER

    def draw(self, words: Array) -> tuple[Array, Array, Array]:
        """A slot for each word, the slots' masses, and the total."""
        xp, remote = self._xp, self._storage.device.remote
        self._catch_up()
        self._resum()
        ends = xp.rising(self._levels[-1])
        total = ends[-1] if remote else ends.item(-1)
        if not remote and not total:
            return words, words, total
        if remote or len(words) <= _DRAWS:
            node = self._descend(ends, total, words)
        else:
            parts = np.array_split(words, len(words) // _DRAWS + 1)
            node = np.concatenate([self._descend(ends, total, part) for part in parts])
        return node, self._levels[0][node], total

    def _descend(self, ends: Array, total: Array, words: Array) -> Array:
        xp, remote = self._xp, self._storage.device.remote
        # A fresh random number at each level, so that rounding cannot lead to an empty child.
        units = xp.cast(words * self._spread() & xp.number(POSITIVE), "float64") * _BELOW_ONE
        node = xp.search(ends, units[0] * (total - _LEAST))
        for level, children in enumerate(self._children[::-1], 1):
            # An empty tree leads anywhere.
            masses = xp.rows(children, node.clamp(max=len(children) - 1) if remote else node)
            ends = xp.running_sums(masses)
            hits = ends >= (units[level] * ends[:, -1])[:, None]
            node = node * xp.number(WIDTH) + xp.first(hits & xp.cast(masses, "bool"))
        return node.clamp(max=self._storage.spare - 1) if remote else node

    def reset(self) -> None:
        """Be as new, so that the next draw builds everything again."""
        for tensor in self.tensors:
            tensor.zero_()
        self._stale, self._turnover = [], -NEVER

    def update(self, slots: Array, masses: Array) -> None:
        """The masses of these slots have changed."""
        self._levels[0][slots] = masses * self._starts[slots]
        self._touch(slots)
        if self._storage.device.remote:  # A graph that replays this would not replay a later call.
            self._resum()

    def _spread(self) -> Array:
        xp, count = self._xp, len(self._levels)
        return (
            xp.full((count, 1), SPREAD, "int64").cumprod(0)
            if self._storage.device.remote
            else _powers(count)
        )

    def _touch(self, slots: Array) -> None:
        if self._stale is not None:
            self._stale.append(slots)
            if len(self._stale) > _PIECES or len(slots) > len(self._children[0]):
                self._stale = None

    def _resum(self) -> None:
        xp, stale, self._stale = self._xp, self._stale, []
        if stale is None:
            for children, level in zip(self._children, self._levels[1:], strict=True):
                level[: len(children)] = xp.row_sums(children)
        elif stale:
            node = xp.concatenate(stale)
            for children, level in zip(self._children, self._levels[1:]):  # noqa: B905
                node = node >> xp.number(_BITS)
                level[node] = xp.row_sums(xp.rows(children, node))

    def _catch_up(self) -> None:
        """Starts leave at each env's lower limit, and come within a window of its upper one."""
        storage, anchors, leaves = self._storage, self._anchors, self._levels[0]
        xp, env = (
            (Scalars, 0) if storage.single else (self._xp, self._xp.steps(0, storage.num_envs))
        )
        lower, upper = limits(xp, storage, anchors, env)
        was_lower, was_upper = xp.take(self._lower, env), xp.take(self._upper, env)
        new = xp.where(upper == was_upper, upper, xp.maximum(was_upper - (anchors.span - 1), lower))
        gone, few = xp.minimum(lower, was_upper), []
        reached = upper if anchors.padded else upper - (anchors.span - 1)
        for start, stop, arriving in ((was_lower, gone, False), (new, reached, True)):
            each, pieces = self._positions(start, stop)
            for pos in pieces:
                slot = each.where(pos < stop, storage.slot(env, pos), storage.spare)
                ok = arriving and is_start(each, storage, anchors, env, pos, lower, upper)
                each.put(self._starts, slot, ok)
                each.put(leaves, slot, each.take(self._masses, slot) * ok)
                if each is Scalars:
                    few.append(slot)
                else:
                    self._touch(slot.reshape(-1))
        if few:
            self._touch(few)
        xp.put(self._lower, env, lower)
        xp.put(self._upper, env, upper)
        self._turnover = storage.turnover
        if storage.device.captured:  # A graph may have updated priorities without this tree.
            leaves[:], self._stale = self._masses * self._starts, None

    def _positions(self, start: Array, stop: Array) -> tuple[Namespace, Iterable[Array]]:
        """A namespace, and in pieces the positions from each env's `start` to at least `stop`."""
        storage, anchors, xp = self._storage, self._anchors, self._xp
        if storage.single:
            if (span := stop - start) <= _FEW:
                return Scalars, range(start, stop)
        elif storage.device.captured:
            span = storage.size
        elif storage.device.remote:
            margin = anchors.span + max(anchors.behind, anchors.ahead)
            span = min(storage.turnover - self._turnover + margin, storage.size)
        else:
            span = xp.most(stop - start)
        most = max(_CHUNK // storage.num_envs, 1)
        starts = range(0, span, most)
        return xp, (start + (xp.arange(min(most, span - done)) + done) for done in starts)


@cache
def _powers(count: int) -> np.ndarray:
    return np.full((count, 1), SPREAD).cumprod(0)


def locate(storage: Storage, slot: Array) -> tuple[Array, Array]:
    """The env and the position of the live row in each slot."""
    env = 0 if storage.single else slot // storage.size
    tail = storage.tail[env]
    return env, tail + modulo(slot - tail, storage.device.xp.number(storage.size))


def importance(xp: Namespace, chances: Array, beta: Any) -> Array:
    """`chances**-beta` over the largest such weight. A negative beta on the device gives NaN."""
    if isinstance(beta, torch.Tensor):
        beta = xp.where(beta >= 0, beta, np.nan)
    return (xp.least(chances) / chances) ** beta
