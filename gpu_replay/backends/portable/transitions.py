"""The marks of a batch of transitions, and the slots of its views."""

import math

import numpy as np

from ...hindsight import COIN_BITS
from ...reads import View
from ...runtime.arrays import Array, against
from ...sampling.recipes import Recipe
from ...store.episodes import LAST, TERMINAL
from ...store.storage import Storage
from .anchors import episode_end, episode_start, pushes_through
from .draw import Drawn, ids_of
from .gather import Rows


class Transitions:
    def __init__(self, storage: Storage, recipe: Recipe) -> None:
        self._storage, self._recipe, self._xp = storage, recipe, storage.device.xp
        views, goals = recipe.views, recipe.goals
        self._needs_first = any(view.earliest < 0 for view in views)
        self._needs_first |= bool(goals and goals.strategy == "episode")
        self._bounded = self._needs_first or goals or recipe.n_step > 1 or recipe.anchors.ahead
        self._rewards = [fetch.column.array for fetch in recipe.sums]
        self._bits = storage.flag_operands(0, LAST, TERMINAL)

    def __call__(self, drawn: Drawn, gamma: float, words: Array) -> tuple[list[Array], list[Rows]]:
        xp, storage, recipe = self._xp, self._storage, self._recipe
        env, pos, ok, failed, weight = drawn
        one, first, last = xp.number(1), None, None
        if self._bounded:
            number = pushes_through(xp, storage, storage.table, env, pos)
            last = episode_end(xp, storage, env, pos, number) - one
            first = episode_start(xp, storage, env, pos, number) if self._needs_first else None
        sums: list[Array] = []
        if recipe.n_step > 1:
            later = xp.minimum(pos + xp.number(recipe.n_step), last)
            discount, sums = self._returns(env, pos, later - pos, np.float32(gamma))
        else:
            later, discount = pos + one, gamma
        origins, slots = [pos, later], [storage.slot(env, pos), storage.slot(env, later)]

        zero, ended, terminal = self._bits
        ids, flags = ids_of(storage, env, pos), storage.flags[slots[1]]
        valid = flags >= zero  # True everywhere, in one operation.
        if ok is not None:
            valid, ids, flags = valid & ok, xp.where(ok, ids, -1), flags * ok
        terminated = flags >= terminal
        bootstrap = xp.cast(~terminated, "float32")
        bootstrap *= discount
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
            chosen = words & xp.number(2**COIN_BITS - 1) < xp.number(goals.threshold)
            marks.append(chosen if ok is None else chosen & ok)
            goal, after = last, pos
            if goals.strategy == "episode":
                after = xp.maximum(first, storage.tail[env])
            if goals.strategy != "final":
                goal = last - (words >> xp.number(COIN_BITS)) % xp.maximum(last - after, one)
            slots.append(storage.slot(env, goal))
        if recipe.with_steps:
            marks.append((later - pos) * valid)
        if weight is not None:
            marks.append(weight)
        return marks + sums, [
            self._moved(view, drawn, origins[view.origin], first, last)
            if view.shift or view.stack
            else (slots[view.origin], ok, failed)
            for view in recipe.views
        ]

    def _moved(self, view: View, drawn: Drawn, pos: Array, first: Array, last: Array) -> Rows:
        """The rows of a shift or a stack, worked out transposed: NumPy is slow on short rows."""
        xp, (env, _, keep, failed, _) = self._xp, drawn
        wanted = nearest = pos + xp.steps(view.earliest, view.shift + 1)
        if view.earliest < 0:
            nearest = xp.maximum(nearest, first)
        if view.shift > 0:
            nearest = xp.minimum(nearest, last)
        if not view.clamp and xp.maybe(beyond := nearest != wanted):
            keep = ~beyond if keep is None else keep & ~beyond
        slots = self._storage.slot(env, nearest)
        if keep is not None:
            keep = xp.broadcast_to(keep, slots.shape).T
        if failed is not None:
            failed = xp.broadcast_to(failed, slots.shape).T
        if not view.stack:
            keep, failed = (x if x is None else x[:, 0] for x in (keep, failed))
            return (slots[0], keep, failed)
        return (slots.T, keep, failed)

    def _returns(
        self, env: Array, pos: Array, steps: Array, gamma: np.float32
    ) -> tuple[Array, list[Array]]:
        """`gamma**steps`, and each reward's discounted sum, in the kernel's order of operations."""
        xp, storage = self._xp, self._storage
        fewest, most = 1, min(self._recipe.n_step, storage.size)
        if not storage.device.remote:
            fewest, most = xp.least(steps), xp.most(steps)
        slots = storage.slot(env, pos + xp.number(1))
        sums, weight = [xp.rows(reward, slots) for reward in self._rewards], gamma
        discount: Array = float(gamma)
        for step in range(2, most + 1):
            slots = storage.slot(env, pos + xp.number(step))
            going = None if step <= fewest else steps >= step
            for i, reward in enumerate(self._rewards):
                more = sums[i] + xp.rows(reward, slots) * float(weight)
                sums[i] = more if going is None else xp.where(against(going, more), more, sums[i])
            weight = weight * gamma
            discount = float(weight) if going is None else xp.where(going, float(weight), discount)
        return discount, sums
