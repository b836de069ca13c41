"""A batch: draw anchors, work out each view's slots, and gather the fields."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ...arrays import Array, Namespace, Scalars, modulo
from ...episodes import FIRST, LAST, TERMINAL, Queue
from ...errors import Key
from ...memory import Recycler
from ...reads import View
from ...recipes import MARKS, Recipe
from ...storage import Storage
from ..interface import Faults
from ..rng import ROUNDS, words_used
from .anchors import episode_end, episode_start, is_finished, limits, offer
from .gather import Gather, Rows, deliver, runs_of
from .words import Noise, Words, shuffled

_RUN = 16
"""From so many rows on, NumPy copies a window faster whole than row by row."""


class Drawn(NamedTuple):
    env: Array
    pos: Array
    ok: Array | None
    """Which anchors are real. None on the host, where a failure raises."""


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
        self.storage, self.words, self.recipe, self.faults = storage, words, recipe, faults
        self.device, self.anchors, self.batch_size = storage.device, recipe.anchors, batch_size
        self.xp: Namespace = storage.device.xp
        self.shape = recipe.lead(batch_size)
        self.used = words_used(recipe, batch_size)
        self.needed = recipe.needed(batch_size)
        self.single = storage.num_envs == 1 and not self.device.remote
        # NumPy takes longer to convert a Python number than to compare a small batch with it.
        bits = (0, FIRST, LAST, TERMINAL)
        self.bits: list[Array] = [b if self.device.remote else np.array(b, np.uint8) for b in bits]
        outputs = recipe.outputs(batch_size)[MARKS + len(recipe.sums) :]
        self.gathers = [
            (Gather(self.device, fetch.column, output, recyclers[fetch.key]), fetch.view)
            for fetch, output in zip(recipe.fetches, outputs, strict=True)
        ]
        self.runs, length = None, self.anchors.length
        whole = all(view.whole for view in recipe.views)
        small = all(gather.small for gather, _ in self.gathers) and not self.device.remote
        if whole and small and not recipe.time_major and _RUN <= length <= storage.size:
            self.runs = runs_of(storage.flags, length), np.arange(length) * storage.num_envs

    def __call__(
        self, queue: Queue | None, argument: Any, out: list[torch.Tensor] | None
    ) -> list[torch.Tensor]:
        words = self.words.peek(self.used)
        drawn = self._given(argument) if self.anchors.given else self._draw(queue, words)
        if self.recipe.n_step:
            marks, views = self._transitions(drawn, argument)
        else:
            marks, views = self._windows(drawn)
        noise = Noise(words[-1:]) if self.recipe.noisy else None
        if out is None:
            tensors = marks if self.device.remote else list(map(torch.from_numpy, marks))
            return tensors + [gather(views[view], noise, None) for gather, view in self.gathers]
        for mark, tensor in zip(marks, out):  # noqa: B905
            deliver(mark, tensor)
        for (gather, view), tensor in zip(self.gathers, out[len(marks) :], strict=True):
            gather(views[view], noise, tensor)
        return out

    def _given(self, ids: Array) -> Drawn:
        xp, storage, anchors = self.xp, self.storage, self.anchors
        if self.device.remote:
            (ids,) = self.device.upload([ids], [torch.int64])
        env, pos = ids % storage.num_envs, ids // storage.num_envs
        lower, upper = limits(xp, storage, anchors, env)
        ok = (pos >= lower) & (pos < upper)
        if anchors.inside:
            fits = pos + anchors.length <= xp.minimum(episode_end(xp, storage, env, pos), upper)
            if anchors.padded:
                fits = fits | (pos < storage.opened[env]) | is_finished(xp, storage, env)
            ok = ok & fits
        self.words.advance(self.used)
        self.faults.misfit.report(~ok.all())
        return Drawn(env, pos, ok if self.device.remote else None)

    def _draw(self, queue: Queue | None, words: Array) -> Drawn:
        xp, storage, anchors, count = self.xp, self.storage, self.anchors, self.batch_size
        if self.single:
            lower, upper, lowest, total, fits = offer(Scalars, storage, anchors, queue, 0)
        else:
            envs = xp.arange(storage.num_envs)
            lower, upper, lowest, number, fits = offer(xp, storage, anchors, queue, envs)
            ends = xp.cumsum(number)
            total = ends[-1]
        self.faults.empty.report(total < self.needed)
        ok = None
        if self.device.remote:
            ok, total = (total >= self.needed).expand(count), total.clamp(min=1)
        self.words.advance(self.used if ok is None else ok[0] * self.used)

        if self.recipe.replace:
            rank = modulo(words[:count], total)
        else:
            rank = shuffled(xp, count, total, words[:ROUNDS])
        if self.single:
            env, pos = 0, rank + lowest
        else:
            env = xp.search(ends, rank)
            pos = rank + (lowest + number - ends)[env]
        if queue is None:
            return Drawn(env, pos, ok)
        entry, pos = pos, queue.entries[storage.slot(env, pos)]
        if anchors.per_episode:
            if not self.single:
                lower, upper, lowest, fits = lower[env], upper[env], lowest[env], fits[env]
            pos = xp.where((entry == lowest) & fits, lower, pos)
            rows = xp.minimum(episode_end(xp, storage, env, pos), upper) - pos
            if anchors.whole:
                long = rows > anchors.length if ok is None else (rows > anchors.length) & ok
                self.faults.misfit.report(long.any())
                ok = None if ok is None else ok & ~long
            else:
                pos = pos + words[count : 2 * count] % xp.maximum(rows - (anchors.span - 1), 1)
        return Drawn(env, pos, ok)

    def _ids(self, env: Array, pos: Array) -> Array:
        envs = self.storage.num_envs
        return pos if envs == 1 else pos * self.xp.number(envs) + env

    def _windows(self, drawn: Drawn) -> tuple[list[Array], list[Rows]]:
        xp, storage, recipe = self.xp, self.storage, self.recipe
        env, pos, ok = drawn
        end = episode_end(xp, storage, env, pos) if self.anchors.padded else None
        if end is not None and not xp.maybe(end - pos < self.anchors.length):
            end = None
        if self.runs and end is None:
            size = xp.number(storage.size)
            offset = pos % size
            if not xp.maybe(offset > xp.number(storage.size - self.anchors.length)):
                return self._runs(env * size + offset, self._ids(env, pos))
        steps = xp.arange(self.anchors.length)
        if recipe.time_major:
            steps = steps[:, None]
        else:
            env, pos, end, ok = [
                x if x is None or type(x) is int else x[:, None] for x in (env, pos, end, ok)
            ]
        pos = pos + steps
        valid = failed = None
        if ok is not None:
            valid = xp.broadcast_to(ok, self.shape)
            failed = ~valid
        real = valid
        if end is not None:
            valid = pos < end if ok is None else (pos < end) & ok
            pos = xp.minimum(pos, end - 1)

        slots, ids = storage.slot(env, pos), self._ids(env, pos)
        flags = storage.flags[slots]
        views = [
            self._view(view, env, pos, Rows(slots, real if view.edge else valid, failed))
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

    def _view(self, view: View, env: Array, pos: Array, window: Rows) -> Rows:
        xp, storage = self.xp, self.storage
        if view.whole:
            return window
        time = slice(view.front, self.anchors.length - view.back)
        lead = (time, slice(None)) if self.recipe.time_major else (slice(None), time)
        part = (*lead, None) if view.stack else lead
        pos, slots, keep, failed = (None if x is None else x[part] for x in (pos, *window[:3]))
        if not (view.shift or view.stack):
            return Rows(slots, keep, failed)
        other = pos + view.earliest
        if view.stack:
            other, env = other + xp.arange(view.stack), env if type(env) is int else env[..., None]
        moved = storage.slot(env, other)
        there = storage.table.through[moved] == storage.table.through[slots]
        if view.earliest < 0:
            there &= other >= storage.tail[env]
        if view.shift > 0:
            there &= other < storage.head[env]
        if view.clamp:
            start, end = (f(xp, storage, env, pos) for f in (episode_start, episode_end))
            moved = xp.where(there, moved, storage.slot(env, xp.where(other < pos, start, end - 1)))
        else:
            keep = there if keep is None else there & keep
        keep, failed = (x if x is None else xp.broadcast_to(x, moved.shape) for x in (keep, failed))
        return Rows(moved, keep, failed)

    def _transitions(self, drawn: Drawn, gamma: float) -> tuple[list[Array], list[Rows]]:
        xp, storage, n_step = self.xp, self.storage, self.recipe.n_step
        env, pos, ok = drawn
        factor = np.float32(gamma)
        steps, discount, sums = 1, factor, []
        if n_step > 1:
            steps = xp.minimum(episode_end(xp, storage, env, pos) - 1 - pos, n_step)
            rewards = [fetch.column.array for fetch in self.recipe.sums]
            sums = [reward[storage.slot(env, pos + 1)] for reward in rewards]
            discount, weight = xp.full(self.shape, float(factor), "float32"), factor
            for step in range(2, min(n_step, storage.size) + 1):
                going = steps >= step
                if not xp.maybe(going):
                    break
                slots = storage.slot(env, pos + step)
                for i, reward in enumerate(rewards):
                    more = sums[i] + reward[slots] * float(weight)
                    sums[i] = xp.where(_against(going, more), more, sums[i])
                weight = weight * factor
                discount = xp.where(going, float(weight), discount)

        slots, later = storage.slot(env, pos), storage.slot(env, pos + steps)
        ids, flags = self._ids(env, pos), storage.flags[later]
        valid, failed = xp.full(self.shape, True, "bool"), None
        if ok is not None:
            valid, failed = valid & ok, ~ok
            ids, flags = xp.where(ok, ids, -1), flags * ok
        terminated = flags >= TERMINAL
        bootstrap = xp.cast(~terminated, "float32") * (discount if n_step > 1 else float(factor))
        if failed is not None:
            bootstrap, *sums = (
                x.masked_fill(_against(failed, x), torch.nan) for x in (bootstrap, *sums)
            )
        marks = [ids, valid, bootstrap, terminated, (flags & (LAST | TERMINAL)) == LAST, *sums]
        return marks, [Rows(slots, ok, failed), Rows(later, ok, failed)]


def _against(mask: Array, values: Array) -> Array:
    """`mask`, shaped to select whole rows of `values`."""
    return mask.reshape(*mask.shape, *(1,) * (values.ndim - mask.ndim))
