"""Overwriting the fields and priorities of live rows."""

import torch

from ...runtime.arrays import THREADED, Array
from ...runtime.device import Fault
from ...store.priorities import ALPHA, CEILING, SCALE, TOP
from ...store.storage import Storage
from ...writing.forms import Form
from .ingest import ingest, refuse


class Overwriter:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.device = storage, storage.device

    def update(self, form: Form, values: list[Array], ids: Array, fault: Fault) -> None:
        problems: list[Array] = []
        if self.device.remote:
            (*values, ids), problems = ingest(self.device, form, [*values, ids])
        slots = self._slots(ids.reshape(-1), refuse(problems, fault) if problems else None)
        if self.device.remote or any(value.nbytes >= THREADED for value in values):
            slots = self._last_of_each(slots)
        for put, value in zip(form.puts, values, strict=True):
            column = self.storage.columns[put.key]
            rows = value.reshape(len(slots), *column.field.packed)
            self.device.xp.put_rows(column.array, slots, rows)

    def reweigh(self, ids: Array, given: Array, fault: Fault) -> None:
        storage, xp = self.storage, self.device.xp
        priorities = storage.prioritize()
        masses, state = priorities.masses, priorities.state
        if self.device.remote:
            ids, given = self.device.upload([ids, given], [torch.int64, torch.float64])
            given = given.to(torch.float64)
            good = (given >= 0) & (given <= state[CEILING])
            slots = self._last_of_each(
                self._slots(ids, refuse([(~good & (ids >= 0)).any()], fault))
            )
        else:
            slots = self._slots(ids, None)
        mass = given ** state[ALPHA, ...]
        if self.device.remote or priorities.alpha == 0:
            mass *= given > 0
        mass *= SCALE
        masses[slots] = mass
        xp.clear(masses[storage.spare :])
        mass = masses[slots]  # Without those that were dropped.
        state[TOP] = xp.larger(xp.most(mass), state[TOP])
        for tree in storage.trees.values():
            tree.captured |= self.device.capturing
            tree.update(slots, mass)

    def _slots(self, ids: Array, refused: Array | None) -> Array:
        """The slot of each id, or the spare one if its row is not live."""
        storage, xp = self.storage, self.device.xp
        env, pos = 0, ids
        if not storage.single:
            pos = ids // xp.number(storage.num_envs)
            env = ids - pos * xp.number(storage.num_envs)
        elif storage.tail.item() <= xp.least(pos) and xp.most(pos) < storage.head.item():
            return storage.slot(env, pos)
        dead = (pos < storage.tail[env]) | (pos >= storage.head[env])
        if refused is not None:
            dead = dead | refused
        slots = storage.slot(env, pos)
        return xp.where(dead, storage.spare, slots) if xp.maybe(dead) else slots

    def _last_of_each(self, slots: Array) -> Array:
        """Of writes to one index NumPy keeps the last, but torch any. So the others are spared."""
        storage, xp = self.storage, self.device.xp
        turn = xp.cast(xp.arange(len(slots)) + 1, "int32")
        xp.put_max(storage.claims, slots, turn)
        winners = xp.where(storage.claims[slots] == turn, slots, storage.spare)
        xp.put(storage.claims, slots, 0)
        return winners
