"""Picking a batch's anchors."""

import math
from typing import NamedTuple

import torch

from ...runtime.arrays import Array, Namespace, Scalars, modulo
from ...sampling.recipes import Arguments, Recipe
from ...store.anchors import EPOCHS, ONLINE, ORDERED, PRIORITIZED, RECENT
from ...store.episodes import Queue
from ...store.storage import EVERY, Storage
from ..interface import Faults, Indexes
from ..rng import RECENT_SCALE, ROUNDS, UNIT, words_used
from .anchors import episode_end, is_start, limits, offer
from .tree import Tree, importance, locate
from .turns import Shuffler, allot
from .words import Words, shuffled


class Drawn(NamedTuple):
    env: Array
    pos: Array
    ok: Array | None = None
    """Which anchors are real. None is all."""
    failed: Array | None = None
    """Which of the others are not mere padding. None on the host, where a failure raises."""
    weight: Array | None = None


def ids_of(storage: Storage, env: Array, pos: Array) -> Array:
    envs = storage.num_envs
    return pos if envs == 1 else pos * storage.device.xp.number(envs) + env


class Drawer:
    def __init__(
        self, storage: Storage, words: Words, recipe: Recipe, count: int, faults: Faults
    ) -> None:
        self.storage, self.words, self.recipe, self.faults = storage, words, recipe, faults
        self.device, self.anchors, self.count = storage.device, recipe.anchors, count
        self.xp: Namespace = storage.device.xp
        self.used, self.needed = words_used(recipe, count), recipe.needed(count)
        self.shuffler = Shuffler(storage, self.anchors) if self.anchors.by == EPOCHS else None

    def __call__(self, indexes: Indexes, arguments: Arguments, words: Array) -> Drawn:
        """Takes the next `used` words of the stream, and moves it past them."""
        by = self.anchors.by
        if self.anchors.given:
            return self._given(arguments.ids)
        if by == PRIORITIZED:
            return self._weighted(indexes[1], arguments.beta, words)
        drawn = self._ranked(indexes[0], words)
        return self._in_turn(indexes[1], drawn, words) if by in (ONLINE, ORDERED) else drawn

    def _given(self, ids: Array) -> Drawn:
        xp, storage, anchors = self.xp, self.storage, self.anchors
        if self.device.remote:
            (ids,) = self.device.upload([ids], [torch.int64])
        env, pos = ids % storage.num_envs, ids // storage.num_envs
        ok = is_start(xp, storage, anchors, env, pos, *limits(xp, storage, anchors, env))
        self.words.advance(self.used)
        self.faults.misfit.report(~ok.all())
        return Drawn(env, pos, ok, ~ok) if self.device.remote else Drawn(env, pos)

    def _begin(self, short: Array) -> Array | None:
        """Fail if there are too few anchors, or else use up the words. Returns `Drawn.ok`."""
        self.faults.empty.report(short)
        if not self.device.remote:
            self.words.advance(self.used)
            return None
        self.words.advance(~short * self.used)
        return (~short).expand(self.count)

    def _weighted(self, tree: Tree, beta: Array, words: Array) -> Drawn:
        xp = self.xp
        slots, masses, total = tree.draw(words[: self.count])
        ok = self._begin(total == 0)
        weight = xp.cast(
            masses / total if beta is None else importance(xp, masses, beta), "float32"
        )
        env, pos = locate(self.storage, slots)
        if ok is None:
            return Drawn(env, pos, None, None, weight)
        return Drawn(env, pos, ok, ~ok, xp.where(ok, weight, math.nan))

    def _in_turn(self, queue: Queue | None, drawn: Drawn, words: Array) -> Drawn:
        xp, ordered = self.xp, self.anchors.by == ORDERED
        allotted = allot(self.storage, self.anchors, queue, self.count, words[-1:])
        if allotted is None:
            return drawn._replace(ok=drawn.pos < drawn.pos) if ordered else drawn
        env, pos, served = allotted
        env, pos = xp.where(served, env, drawn.env), xp.where(served, pos, drawn.pos)
        return Drawn(env, pos, served if ordered else drawn.ok, drawn.failed)

    def _ranked(self, queue: Queue | None, words: Array) -> Drawn:
        """Pick an env and a rank among its starts, which are in time order."""
        xp, storage, anchors, count = self.xp, self.storage, self.anchors, self.count
        recent = anchors.by == RECENT
        if storage.single:
            lower, upper, lowest, number, fits = offer(Scalars, storage, anchors, queue, 0)
            total = number
        else:
            envs = xp.arange(storage.num_envs) if self.device.remote else EVERY
            lower, upper, lowest, number, fits = offer(xp, storage, anchors, queue, envs)
            shares = number
            if recent:
                scale = RECENT_SCALE / math.expm1(-self.recipe.number)
                shares = xp.cast(self._decayed(number) * scale, "int64")
            ends = xp.cumsum(shares)
            total = ends[-1] if self.device.remote else ends.item(-1)
        ok = self._begin(total < self.needed)
        if ok is not None:
            total = total.clamp(min=1)

        if self.shuffler:
            rank = self.shuffler.ranks(count, total, True if ok is None else ok[0])
        elif self.recipe.replace:
            rank = modulo(words[:count], total)
        else:
            rank = shuffled(xp, xp.arange(count) % total, total, words[:ROUNDS, None])
        env = 0 if storage.single else xp.search(ends, rank)
        if recent:
            if not storage.single:
                lowest, number = lowest[env], number[env]
            part = xp.cast(words[count : 2 * count], "float64") * UNIT * self._decayed(number)
            age = xp.cast(xp.log1p(part) / -self.recipe.number, "int64")
            pos = lowest + xp.maximum(number - 1 - age, 0)
        else:
            pos = rank + (lowest if storage.single else (lowest + number - ends)[env])
        if queue is not None:
            entry, pos = pos, queue.entries[storage.slot(env, pos)]
        if anchors.per_episode:
            if not storage.single:
                lower, upper, lowest, fits = lower[env], upper[env], lowest[env], fits[env]
            pos = xp.where((entry == lowest) & fits, lower, pos)
            rows = xp.minimum(episode_end(xp, storage, env, pos), upper) - pos
            if anchors.whole:
                long = rows > anchors.length if ok is None else (rows > anchors.length) & ok
                self.faults.misfit.report(long.any())
                ok = None if ok is None else ok & ~long
            else:
                pos = pos + words[count : 2 * count] % xp.maximum(rows - (anchors.span - 1), 1)
        return Drawn(env, pos) if ok is None else Drawn(env, pos, ok, ~ok)

    def _decayed(self, number: Array) -> Array:
        """The weight of the window that has `number` newer ones, minus 1."""
        number = number if self.storage.single else self.xp.cast(number, "float64")
        return self.xp.expm1(number * -self.recipe.number)
