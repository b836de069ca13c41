"""The marks of a batch of windows, and the slots of its views."""

import numpy as np

from ...reads import View
from ...runtime.arrays import Array
from ...sampling.recipes import Recipe
from ...store.episodes import FIRST, LAST, TERMINAL
from ...store.storage import Storage
from .anchors import episode_end, episode_start
from .draw import Drawn, ids_of
from .gather import Rows, Views, runs_of

_RUN = 16
"""From so many rows on, NumPy copies a window faster whole than row by row."""


class Windows:
    def __init__(self, storage: Storage, recipe: Recipe, batch_size: int, small: bool) -> None:
        """`small` says that NumPy will copy every field as it is."""
        self.storage, self.recipe, self.anchors = storage, recipe, recipe.anchors
        self.xp, self.shape = storage.device.xp, recipe.lead(batch_size)
        self.bits = storage.flag_operands(0, FIRST, LAST, TERMINAL)
        self.runs, length = None, self.anchors.length
        whole = all(view.whole for view in recipe.views) and not recipe.burn_in
        if whole and small and not recipe.time_major and _RUN <= length <= storage.size:
            self.runs = runs_of(storage.flags, length), np.arange(length) * storage.num_envs

    def __call__(self, drawn: Drawn, gamma: float, words: Array) -> tuple[list[Array], Views]:
        marks, views = self._rows(drawn)
        if drawn.weight is not None:
            weight = drawn.weight if self.recipe.time_major else drawn.weight[:, None]
            marks.append(self.xp.full(self.shape, 1, "float32") * weight)
        return marks, views

    def _rows(self, drawn: Drawn) -> tuple[list[Array], Views]:
        xp, storage, recipe = self.xp, self.storage, self.recipe
        env, pos, ok, failed, _ = drawn
        end = episode_end(xp, storage, env, pos) if self.anchors.padded else None
        if end is not None and not xp.maybe(end - pos < self.anchors.length):
            end = None
        if self.runs and end is None and ok is None:
            size = xp.number(storage.size)
            offset = pos % size
            if not xp.maybe(offset > xp.number(storage.size - self.anchors.length)):
                return self._runs(env * size + offset, ids_of(storage, env, pos))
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

        slots, ids = storage.slot(env, pos), ids_of(storage, env, pos)
        flags = storage.flags[slots]
        views = [
            self._cut(view, env, pos, (slots, real if view.edge else valid, failed))
            for view in recipe.views
        ]
        return self._marks(ids, flags, valid), views

    def _runs(self, slots: Array, ids: Array) -> tuple[list[Array], Views]:
        """Windows that are each one block of memory need no slot but their first."""
        assert self.runs is not None
        flags, id_steps = self.runs
        return self._marks(ids[:, None] + id_steps, flags[slots], None), slots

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
            keep, failed = (None if x is None else x[part] for x in window[1:])
            pos, window = pos[part], (window[0][part], keep, failed)
        return self._moved(view, env, pos, window) if view.shift or view.stack else window

    def _moved(self, view: View, env: Array, pos: Array, rows: Rows) -> Rows:
        """The rows that a shift or a stack reads in place of those at `pos`."""
        xp, storage = self.xp, self.storage
        slots, keep, failed = rows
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
        return moved, keep, failed
