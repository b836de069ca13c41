"""The selectors that remember how far they have come."""

import numpy as np

from ...runtime.arrays import Array
from ...store.anchors import ORDERED, Anchors
from ...store.episodes import Queue
from ...store.storage import Storage
from ..rng import POSITIVE, ROUNDS, hashed
from .anchors import offer
from .words import shuffled

_AHEAD = 1 << 13


def allot(
    storage: Storage, anchors: Anchors, queue: Queue | None, count: int, word: Array
) -> tuple[Array, Array, Array] | None:
    """Hand out up to `count` windows that are still to be served, each env's oldest first.

    Returns `count` envs and positions and which of them were handed out, or None if none was.
    """
    xp, progress = storage.device.xp, storage.device.view(storage.progress[anchors])
    envs = xp.arange(storage.num_envs)
    _, _, lowest, number, _ = offer(xp, storage, anchors, queue, envs, progress)
    step = anchors.stride if queue is None else 1
    ends = xp.cumsum((number + (step - 1)) // step)
    total = ends[-1:]
    if anchors.by == ORDERED:
        ends = xp.minimum(ends, count)
    else:  # In proportion, rounded at a random offset so that no env is always left out.
        whole = xp.maximum(total, 1)
        ends = (ends * xp.minimum(total, count) + word % whole) // whole
    begins = xp.concatenate([total * 0, ends[:-1]])

    def start(env: Array, rank: Array) -> Array:
        entry = lowest[env] + (rank - begins[env]) * step
        return entry if queue is None else queue.entries[storage.slot(env, entry)]

    moved = xp.where(ends > begins, start(envs, ends - 1) + anchors.stride, progress)
    progress[:] = moved * (total > count) if anchors.by == ORDERED else moved
    if not xp.maybe(total):
        return None
    rank = xp.arange(count)
    served = rank < ends[-1:]
    rank = rank * served
    env = xp.search(ends, rank)
    return env, start(env, rank), served


class Shuffler:
    """`Epochs`: the ranks that come next."""

    def __init__(self, storage: Storage, anchors: Anchors) -> None:
        self._storage, self._xp = storage, storage.device.xp
        self._state = storage.device.view(storage.progress[anchors])
        self._key = storage.device.view(storage.random)[:1]
        self._block: tuple[int, int, Array] = (-1, 0, np.empty(0, np.int64))

    def ranks(self, count: int, total: Array, enough: Array) -> Array:
        xp, storage, state = self._xp, self._storage, self._state
        rows = (storage.head + storage.tail).sum()
        changed = state[2] != rows
        served, epoch = state[0] * ~changed, state[1] + changed
        moved = xp.stack([(served + count) % total, epoch + (served + count) // total, rows])
        state[:] = xp.where(enough, moved, state)
        if storage.device.remote or served + count > total:
            place = xp.arange(count) + served
            return shuffled(xp, place % total, total, self._keys(epoch + place // total))
        # A shuffle costs hundreds of operations however few the ranks, so the host works ahead.
        known, start, block = self._block
        if known != epoch or not start <= served <= start + len(block) - count:
            place = np.arange(served, min(served + max(count, _AHEAD if served else 0), total))
            start, block = served, shuffled(xp, place, total, self._keys(epoch[None]))
            self._block = epoch, start, block
        return block[served - start :][:count]

    def _keys(self, epochs: Array) -> Array:
        return hashed(hashed(self._key, ~epochs), self._xp.steps(0, ROUNDS)) & POSITIVE
