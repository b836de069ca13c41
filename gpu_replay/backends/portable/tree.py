"""A sum tree over the slots, in which a slot counts only while a window starts there."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ...anchors import Anchors
from ...arrays import Array, Namespace, Scalars, modulo
from ...episodes import NEVER, Index
from ...priorities import PADDING
from ...storage import Storage
from ..rng import POSITIVE, SPREAD, UNIT
from .anchors import is_start, limits

WIDTH = PADDING
_BITS = WIDTH.bit_length() - 1
_ROOTS = 4096
"""The top level has no more nodes than this, and is searched whole."""
_CHUNK = 1 << 20
_FEW = 6
_LEAST = 5e-324


class Tree(Index):
    """Sums are always recomputed from their children: adding differences would drift."""

    def __init__(self, storage: Storage, anchors: Anchors) -> None:
        device, masses = storage.device, storage.prioritize().masses
        self._storage, self._anchors, self._xp = storage, anchors, device.xp
        self._single = storage.num_envs == 1 and not device.remote
        sizes = [len(masses) // WIDTH]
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
        self._leaves = masses.reshape(-1, WIDTH), self._starts.reshape(-1, WIDTH)
        self._groups = [level.reshape(-1, WIDTH) for level in self._levels]
        self._turnover = -NEVER

    def draw(self, words: Array) -> tuple[Array, Array, Array]:
        """A slot for each word, the slots' masses, and the total."""
        xp, remote = self._xp, self._storage.device.remote
        self._catch_up()
        ends = xp.running(self._levels[-1])
        total = ends[-1]
        if not remote and not total:
            return words, words, total
        targets = xp.minimum(
            xp.cast(words, "float64") * UNIT * total, total * (1 - 2.0**-52) - _LEAST
        )
        node = xp.search(ends, xp.maximum(targets, 0.0))
        for depth in reversed(range(len(self._levels))):
            # A fresh random number at each level, so rounding cannot lead to an empty child.
            words = (words * SPREAD) & POSITIVE
            if remote:  # An empty tree leads anywhere.
                node = node.clamp(
                    max=len(self._groups[depth - 1] if depth else self._leaves[0]) - 1
                )
            ends = xp.running(self._children(depth, node))
            targets = xp.maximum(xp.cast(words, "float64") * UNIT * ends[:, -1], _LEAST)
            node = node * WIDTH + xp.first(ends >= targets[:, None])
        return node, self._masses[node], total

    def resum(self, slots: Array | None) -> None:
        """Recompute the sums above these slots, or all."""
        xp = self._xp
        if slots is None or len(slots) > len(self._levels[0]):
            masses, starts = self._leaves
            self._levels[0][: len(masses)] = xp.row_sums(masses * starts)
            for (_, children), (level, _) in pairwise(zip(self._levels, self._groups, strict=True)):
                level[: len(children)] = xp.row_sums(children)
            return
        for depth, level in enumerate(self._levels):
            slots = slots >> _BITS
            level[slots] = xp.row_sums(self._children(depth, slots))

    def _children(self, depth: int, node: Array) -> Array:
        rows = self._xp.rows
        if depth:
            return rows(self._groups[depth - 1], node)
        return rows(self._leaves[0], node) * rows(self._leaves[1], node)

    def _catch_up(self) -> None:
        """Starts leave at each env's lower limit, and come within a window of its upper one."""
        storage, anchors = self._storage, self._anchors
        xp, env = (
            (Scalars, 0) if self._single else (self._xp, self._xp.arange(storage.num_envs)[:, None])
        )
        lower, upper = limits(xp, storage, anchors, env)
        was_lower, was_upper = xp.take(self._lower, env), xp.take(self._upper, env)
        new = xp.where(upper == was_upper, upper, xp.maximum(was_upper - (anchors.span - 1), lower))
        # A graph may have updated priorities without this tree.
        touched: list[Any] | None = None if storage.device.captured else []
        for start, stop, arriving in (
            (was_lower, xp.minimum(lower, was_upper), False),
            (new, upper, True),
        ):
            for each, pos in self._positions(start, stop):
                slot = each.where(pos < stop, storage.slot(env, pos), storage.spare)
                ok = arriving and is_start(each, storage, anchors, env, pos, lower, upper)
                each.put(self._starts, slot, ok)
                if touched is not None:
                    touched.append([slot] if each is Scalars else slot.reshape(-1))
                    touched = touched if sum(map(len, touched)) < len(self._levels[0]) else None
        xp.put(self._lower, env, lower)
        xp.put(self._upper, env, upper)
        self._turnover = storage.turnover
        if touched != []:
            self.resum(touched and self._xp.concatenate(touched))

    def _positions(self, start: Array, stop: Array) -> Iterator[tuple[Namespace, Array]]:
        """From each env's `start` to at least its `stop`, in pieces, each with its namespace."""
        storage, anchors = self._storage, self._anchors
        if storage.device.captured:
            span = storage.size
        elif storage.device.remote:
            margin = anchors.span + max(anchors.behind, anchors.ahead)
            span = min(storage.turnover - self._turnover + margin, storage.size)
        else:
            span = stop - start if self._single else int((stop - start).max())
        if self._single and span <= _FEW:
            yield from ((Scalars, pos) for pos in range(start, stop))
            return
        steps = max(_CHUNK // storage.num_envs, 1)
        for done in range(0, span, steps):
            yield self._xp, start + (self._xp.arange(min(steps, span - done)) + done)


def locate(storage: Storage, slot: Array) -> tuple[Array, Array]:
    """The env and the position of the live row in each slot."""
    env: Array = 0
    if storage.device.remote:  # An empty tree may lead past the last env.
        env = (slot // storage.size).clamp(max=storage.num_envs - 1)
    elif storage.num_envs > 1:
        env = slot // storage.size
    tail = storage.tail[env]
    return env, tail + modulo(slot - tail, storage.size)


def importance(xp: Namespace, chances: Array, beta: Any) -> Array:
    """`chances**-beta` over the largest such weight. A negative beta on the device gives NaN."""
    if isinstance(beta, torch.Tensor):
        beta = xp.where(beta >= 0, beta, np.nan)
    return (chances.min() / chances) ** beta
