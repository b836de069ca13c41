"""The marks of a batch of transitions, and the slots of its views."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from ...hindsight import COIN_BITS
from ...runtime.arrays import Array, against
from ...sampling.recipes import Recipe
from ...store.episodes import LAST, TERMINAL
from ...store.storage import Storage
from .anchors import episode_end, episode_start, pushes_at
from .draw import Drawn, ids_of
from .gather import Rows

_AT_ONCE = 8
"""So many steps of a return are fetched together."""


class Transitions:
    def __init__(self, storage: Storage, recipe: Recipe) -> None:
        self._storage, self._recipe, self._xp = storage, recipe, storage.device.xp
        goals = recipe.goals
        self._moved = {i: view for i, view in enumerate(recipe.views) if not view.whole}
        self._back = any(view.earliest < 0 for view in recipe.views)
        self._forth = any(view.shift > 0 for view in recipe.views)
        self._needs_first = self._back or bool(goals and goals.strategy == "episode")
        self._bounded = self._needs_first or self._forth or goals or recipe.n_step > 1
        self._rewards = [fetch.column.array for fetch in recipe.sums]
        self._bits = storage.flag_operands(0, LAST, TERMINAL)
        self._threshold = goals and self._xp.number(goals.threshold)
        # A device makes these anew in each call, since a plan may be made under a CUDA graph.
        self._reach = self._reaches() if self._moved and not storage.device.remote else None

    def __call__(self, drawn: Drawn, gamma: float, words: Array) -> tuple[list[Array], list[Rows]]:
        xp, storage, recipe = self._xp, self._storage, self._recipe
        env, pos, ok, failed, weight = drawn
        one, slot, first, last = xp.number(1), storage.slot(env, pos), None, None
        if self._bounded:
            number = pushes_at(xp, storage.table, env, slot)
            last = episode_end(xp, storage, env, pos, number) - one
            first = episode_start(xp, storage, env, pos, number) if self._needs_first else None
        sums: list[Array] = []
        if recipe.n_step > 1:
            later = xp.minimum(pos + xp.number(recipe.n_step), last)
            discount, sums = self._returns(env, pos, later - pos, gamma)
        else:
            later, discount = pos + one, _powers(xp.real, gamma, 1)[0]
        slots = [slot, storage.slot(env, later)]

        zero, ended, terminal = self._bits
        ids, flags = ids_of(storage, env, pos), storage.flags[slots[1]]
        valid = flags >= zero  # True everywhere, in one operation.
        if ok is not None:
            valid, ids, flags = valid & ok, xp.where(ok, ids, -1), flags * ok
        terminated = flags >= terminal
        bootstrap = xp.cast(flags < terminal, "float32") * discount
        if ok is not None:
            bootstrap, *sums = (xp.where(against(ok, x), x, 0.0) for x in (bootstrap, *sums))
        if failed is not None:
            bootstrap, *sums = (
                xp.where(against(failed, x), math.nan, x) for x in (bootstrap, *sums)
            )
        # The row after an anchor is never a first one, so its flags are these two at most.
        marks = [ids, valid, bootstrap, terminated, flags == ended]
        if goals := recipe.goals:
            words = words[-1 - len(valid) : -1]
            chosen = words & xp.number(2**COIN_BITS - 1) < self._threshold
            marks.append(chosen if ok is None else chosen & ok)
            goal, after = last, pos
            if goals.strategy == "episode":
                after = xp.maximum(first, storage.tail[env])
            if goals.strategy != "final":
                choices = last - after if ok is None else xp.maximum(last - after, one)
                goal = last - (words >> xp.number(COIN_BITS)) % choices
            slots.append(storage.slot(env, goal))
        if recipe.with_steps:
            marks.append((later - pos) * valid)
        if weight is not None:
            marks.append(weight)
        views = [(slots[view.origin], ok, failed) for view in recipe.views]
        if self._moved:
            self._move(drawn, first, last, views)
        return marks + sums, views

    def _reaches(self) -> tuple[Array, Array]:
        """Two columns, with a line for each row that a shift or a stack reads.

        That row is so far after the anchor, and at most so far after the episode's last row.
        """
        ahead, limits, n_step = [], [], self._recipe.n_step
        for view in self._moved.values():
            steps = self._xp.steps(view.earliest, view.shift + 1)
            ahead.append(steps + view.origin * n_step)
            limits.append(steps)
        return self._xp.concatenate(ahead), self._xp.concatenate(limits)

    def _move(self, drawn: Drawn, first: Array, last: Array, views: list[Rows]) -> None:
        """Put in the views with a shift or a stack. Transposed, as NumPy is slow on short rows."""
        xp, (env, pos, ok, failed, _) = self._xp, drawn
        ahead, limits = self._reach or self._reaches()
        wanted = pos + ahead
        if self._recipe.n_step > 1:
            wanted = xp.minimum(wanted, last + limits)
        nearest = xp.maximum(wanted, first) if self._back else wanted
        if self._forth:
            nearest = xp.minimum(nearest, last)
        slots, end = self._storage.slot(env, nearest), 0
        for i, view in self._moved.items():
            start, end = end, end + view.depth
            lines = slice(start, end) if view.stack else start
            keep, lost, own = ok, failed, slots[lines]
            if not view.clamp and xp.maybe(beyond := nearest[lines] != wanted[lines]):
                keep = ~beyond if ok is None else ok & ~beyond
            if view.stack:
                if keep is not None:
                    keep, lost = (
                        x if x is None else xp.broadcast_to(x, own.shape).T for x in (keep, lost)
                    )
                own = own.T
            views[i] = own, keep, lost

    def _returns(
        self, env: Array, pos: Array, steps: Array, gamma: float
    ) -> tuple[Array, list[Array]]:
        """`gamma**steps`, and each reward's discounted sum, in the kernel's order of operations."""
        xp, storage = self._xp, self._storage
        fewest, most = 1, min(self._recipe.n_step, storage.size)
        if not storage.device.remote and (fewest := xp.least(steps)) < most:
            most = xp.most(steps)
        powers = _powers(xp.real, gamma, most)
        discount = powers[fewest - 1]
        if fewest < most:
            discount = xp.full(steps.shape, discount, "float32")
        ahead = self._rewards_ahead(env, pos, most)
        sums = next(ahead)
        for step, rewards in enumerate(ahead, 1):
            going = None if step < fewest else steps > step
            for i, reward in enumerate(rewards):
                more = sums[i] + reward * powers[step - 1]
                sums[i] = more if going is None else xp.where(against(going, more), more, sums[i])
            if going is not None:
                discount = xp.where(going, powers[step], discount)
        return discount, sums

    def _rewards_ahead(self, env: Array, pos: Array, count: int) -> Iterator[list[Array]]:
        """The rewards of each of the `count` rows after `pos`."""
        xp = self._xp
        for done in range(0, count, _AT_ONCE):
            ahead = xp.steps(done + 1, min(done + _AT_ONCE, count) + 1)
            slots = self._storage.slot(env, pos + ahead)
            blocks = [xp.rows(reward, slots) for reward in self._rewards]
            for line in range(len(slots)):
                yield [block[line] for block in blocks]


@lru_cache(16)
def _powers(real: Callable[..., Array], gamma: float, count: int) -> list[Array]:
    """`gamma**1` to `gamma**count` as operands, each rounded to float32 before the next."""
    return list(map(real, np.full(count, gamma, np.float32).cumprod()))
