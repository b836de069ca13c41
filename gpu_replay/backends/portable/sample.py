"""A batch: draw anchors, work out each view's slots, and gather the fields."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from ...arrays import Array, Namespace, against
from ...episodes import FIRST, LAST, TERMINAL
from ...errors import Key
from ...hindsight import COIN_BITS, Goals
from ...memory import Recycler
from ...reads import View
from ...recipes import Arguments, Recipe
from ...storage import Storage
from ..interface import Faults, Indexes
from .anchors import episode_end, episode_start
from .draw import Drawer, Drawn
from .gather import Gather, Rows, deliver, runs_of
from .words import Noise, Words

_RUN = 16
"""From so many rows on, NumPy copies a window faster whole than row by row."""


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
        self.storage, self.words, self.recipe = storage, words, recipe
        self.device, self.anchors = storage.device, recipe.anchors
        self.xp: Namespace = storage.device.xp
        self.shape = recipe.lead(batch_size)
        self.draw = Drawer(storage, words, recipe, batch_size, faults)
        # NumPy takes longer to convert a Python number than to compare a small batch with it.
        bits = (0, FIRST, LAST, TERMINAL)
        self.bits: list[Array] = [b if self.device.remote else np.array(b, np.uint8) for b in bits]
        outputs = recipe.outputs(batch_size)[len(recipe.marks) + len(recipe.sums) :]
        self.gathers = [
            (Gather(self.device, fetch, output, recyclers[fetch.key]), fetch.view)
            for fetch, output in zip(recipe.fetches, outputs, strict=True)
        ]
        self.runs, length = None, self.anchors.length
        whole = all(view.whole for view in recipe.views) and not recipe.burn_in
        small = all(gather.small for gather, _ in self.gathers) and not self.device.remote
        if whole and small and not recipe.time_major and _RUN <= length <= storage.size:
            self.runs = runs_of(storage.flags, length), np.arange(length) * storage.num_envs

    def __call__(
        self, indexes: Indexes, arguments: Arguments, out: list[torch.Tensor] | None
    ) -> list[torch.Tensor]:
        words = self.words.peek(self.draw.used)
        drawn = self.draw(indexes, arguments, words)
        if self.recipe.n_step:
            marks, views = self._transitions(drawn, arguments.gamma, words)
        else:
            marks, views = self._windows(drawn)
            if drawn.weight is not None:
                weight = drawn.weight if self.recipe.time_major else drawn.weight[:, None]
                marks.append(self.xp.full(self.shape, 1, "float32") * weight)
        noise = Noise(words[-1:]) if self.recipe.noisy else None
        if out is None:
            tensors = marks if self.device.remote else list(map(torch.from_numpy, marks))
            return tensors + [gather(views[view], noise, None) for gather, view in self.gathers]
        for mark, tensor in zip(marks, out):  # noqa: B905
            deliver(mark, tensor)
        for (gather, view), tensor in zip(self.gathers, out[len(marks) :], strict=True):
            gather(views[view], noise, tensor)
        return out

    def _ids(self, env: Array, pos: Array) -> Array:
        envs = self.storage.num_envs
        return pos if envs == 1 else pos * self.xp.number(envs) + env

    def _windows(self, drawn: Drawn) -> tuple[list[Array], list[Rows]]:
        xp, storage, recipe = self.xp, self.storage, self.recipe
        env, pos, ok, failed, _ = drawn
        end = episode_end(xp, storage, env, pos) if self.anchors.padded else None
        if end is not None and not xp.maybe(end - pos < self.anchors.length):
            end = None
        if self.runs and end is None and ok is None:
            size = xp.number(storage.size)
            offset = pos % size
            if not xp.maybe(offset > xp.number(storage.size - self.anchors.length)):
                return self._runs(env * size + offset, self._ids(env, pos))
        steps = xp.arange(recipe.length)
        if recipe.time_major:
            steps = steps[:, None]
        else:
            env, pos, end, ok, failed = [
                x if x is None or type(x) is int else x[:, None]
                for x in (env, pos, end, ok, failed)
            ]
        anchor, pos = pos, pos + steps
        if recipe.burn_in:
            pos -= recipe.burn_in
            through = storage.table.through
            begun = through[storage.slot(env, pos)] == through[storage.slot(env, anchor)]
            begun = (begun & (pos >= storage.tail[env])) | (pos >= anchor)
            ok = begun if ok is None else ok & begun
        valid = real = None if ok is None else xp.broadcast_to(ok, self.shape)
        failed = None if failed is None else xp.broadcast_to(failed, self.shape)
        if end is not None:
            valid = pos < end if ok is None else (pos < end) & ok
            pos = xp.minimum(pos, end - 1)

        slots, ids = storage.slot(env, pos), self._ids(env, pos)
        flags = storage.flags[slots]
        views = [
            self._cut(view, env, pos, Rows(slots, real if view.edge else valid, failed))
            for view in recipe.views
        ]
        return self._marks(ids, flags, valid), views

    def _runs(self, slots: Array, ids: Array) -> tuple[list[Array], list[Rows]]:
        """Windows that are each one block of memory need no slot but their first."""
        assert self.runs is not None
        flags, id_steps = self.runs
        marks = self._marks(ids[:, None] + id_steps, flags[slots], None)
        return marks, [Rows(slots, None, None, True)] * len(self.recipe.views)

    def _marks(self, ids: Array, flags: Array, kept: Array | None) -> list[Array]:
        zero, first, last, terminal = self.bits
        valid = flags >= zero  # True everywhere, in one operation.
        if kept is not None:
            valid &= kept
            ids, flags = self.xp.where(valid, ids, -1), flags * valid
        return [ids, valid, (flags & first) > zero, (flags & last) > zero, flags >= terminal]

    def _cut(self, view: View, env: Array, pos: Array, window: Rows) -> Rows:
        if view.front or view.back:
            time = slice(view.front, self.recipe.length - view.back)
            part = (time,) if self.recipe.time_major else (slice(None), time)
            keep, failed = (None if x is None else x[part] for x in window[1:3])
            pos, window = pos[part], Rows(window.slots[part], keep, failed)
        return self._moved(view, env, pos, window) if view.shift or view.stack else window

    def _moved(self, view: View, env: Array, pos: Array, rows: Rows) -> Rows:
        """The rows that a shift or a stack reads in place of those at `pos`."""
        xp, storage = self.xp, self.storage
        slots, keep, failed, _ = rows
        other = pos + view.earliest
        if view.stack:
            env, pos, slots, keep, failed = (
                x if x is None or type(x) is int else x[..., None]
                for x in (env, pos, slots, keep, failed)
            )
            other = other[..., None] + xp.arange(view.stack)
        moved = storage.slot(env, other)
        there = storage.table.through[moved] == storage.table.through[slots]
        if view.earliest < 0:
            there &= other >= storage.tail[env]
        if view.shift > 0:
            there &= other < storage.head[env]
        if xp.maybe(~there) and view.clamp:
            start, end = (f(xp, storage, env, pos) for f in (episode_start, episode_end))
            moved = xp.where(there, moved, storage.slot(env, xp.where(other < pos, start, end - 1)))
        elif xp.maybe(~there):
            keep = there if keep is None else there & keep
        keep, failed = (x if x is None else xp.broadcast_to(x, moved.shape) for x in (keep, failed))
        return Rows(moved, keep, failed)

    def _transitions(
        self, drawn: Drawn, gamma: float, words: Array
    ) -> tuple[list[Array], list[Rows]]:
        xp, storage, recipe = self.xp, self.storage, self.recipe
        env, pos, ok, failed, weight = drawn
        steps, discount = 1, float(np.float32(gamma))
        sums: list[Array] = []
        if recipe.n_step > 1:
            steps = xp.minimum(episode_end(xp, storage, env, pos) - 1 - pos, recipe.n_step)
            discount, sums = self._returns(env, pos, steps, np.float32(gamma))
        origins = [pos, pos + steps]
        slots = [storage.slot(env, pos), storage.slot(env, origins[1])]
        ids, flags = self._ids(env, pos), storage.flags[slots[1]]
        valid = xp.full(self.shape, True, "bool")
        if ok is not None:
            valid, ids, flags = valid & ok, xp.where(ok, ids, -1), flags * ok
        terminated = flags >= TERMINAL
        bootstrap = xp.cast(~terminated, "float32") * discount
        for rows, filler in ((None if ok is None else ~ok, 0.0), (failed, math.nan)):
            if rows is not None:
                bootstrap, *sums = (
                    xp.where(against(rows, x), filler, x) for x in (bootstrap, *sums)
                )
        marks = [ids, valid, bootstrap, terminated, (flags & (LAST | TERMINAL)) == LAST]
        if recipe.goals:
            words = words[-1 - len(valid) : -1]
            marks.append(((words & (2**COIN_BITS - 1)) < recipe.goals.threshold) & valid)
            origins.append(self._goal(recipe.goals, env, pos, words >> COIN_BITS))
            slots.append(storage.slot(env, origins[2]))
        if weight is not None:
            marks.append(weight)
        views = []
        for view in recipe.views:
            rows = Rows(slots[view.origin], ok, failed)
            moves = view.shift or view.stack
            views.append(self._moved(view, env, origins[view.origin], rows) if moves else rows)
        return marks + sums, views

    def _returns(
        self, env: Array, pos: Array, steps: Array, gamma: np.float32
    ) -> tuple[Array, list[Array]]:
        """`gamma**steps`, and each reward's discounted sum, in the kernel's order of operations."""
        xp, storage = self.xp, self.storage
        rewards = [fetch.column.array for fetch in self.recipe.sums]
        sums = [reward[storage.slot(env, pos + 1)] for reward in rewards]
        discount, weight = xp.full(self.shape, float(gamma), "float32"), gamma
        for step in range(2, min(self.recipe.n_step, storage.size) + 1):
            going = steps >= step
            if not xp.maybe(going):
                break
            slots = storage.slot(env, pos + step)
            for i, reward in enumerate(rewards):
                more = sums[i] + reward[slots] * float(weight)
                sums[i] = xp.where(against(going, more), more, sums[i])
            weight = weight * gamma
            discount = xp.where(going, float(weight), discount)
        return discount, sums

    def _goal(self, goals: Goals, env: Array, pos: Array, words: Array) -> Array:
        """The row whose achieved goal replaces the goal at `pos`."""
        xp, storage = self.xp, self.storage
        last = episode_end(xp, storage, env, pos) - 1
        if goals.strategy == "final":
            return last
        if goals.strategy == "episode":
            pos = xp.maximum(episode_start(xp, storage, env, pos), storage.tail[env])
        return last - words % xp.maximum(last - pos, 1)
