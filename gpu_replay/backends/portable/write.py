"""Appending and overwriting rows."""

from typing import Any

import torch

from ...runtime import dtypes
from ...runtime.arrays import THREADED, Array, Namespace, Numpy, Scalars, against
from ...runtime.device import Fault
from ...store.episodes import BROKEN
from ...store.priorities import ALPHA, CEILING, SCALE, TOP
from ...store.schema import Flag, not_binary
from ...store.storage import EVERY, Storage
from ...writing.forms import Form, inner_ends, stack_error
from .anchors import pushes_through
from .continuity import continuity, frame
from .record import Instant, Timeline, record


class PortableWriter:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.device = storage, storage.device
        self._timeline = Timeline(self.device.xp)
        self._undo: tuple[Array, int] | None = None
        """While an append is under way: the cursors before it, and the most rows that it adds."""
        self._cursors = self.device.view(storage.cursors_tensor)
        with torch.inference_mode(False):
            self._envs = self.device.xp.arange(storage.num_envs)

    def append(self, form: Form, values: list[Array], steps: int | None, fault: Fault) -> None:
        storage, xp = self.storage, self.device.xp
        time: Any = Instant if steps is None else self._timeline
        env = self._envs
        storage.turnover += 2 * (steps or 1)
        if form.episode:
            env = storage.head.argmin().reshape(1)
        # Give all values the leading shape of `env`, whether or not the caller has envs.
        probe = form.first if form.last is None else form.last
        has_envs = not form.episode and values[probe or 0].ndim > (steps is not None)
        problems: list[Array] = []
        if self.device.remote:
            values, problems = self._ingest(form, values)
        if storage.single and steps is None:
            xp, env = Scalars, 0
            values = [value[0] for value in values] if has_envs else values
        elif not has_envs:
            values = [value[None] for value in values]

        flag: Any = bool if xp is Scalars else _same
        named = (form.first, form.last, form.terminal, form.mask)
        flags: list[Any] = [None if i is None else flag(values[i]) for i in named]
        first, last, terminal, present = flags
        if steps is not None:
            env = env[:, None]
            everywhere = xp.full((len(env), steps), True, "bool")
            present = everywhere if present is None else everywhere & present[:, None]
            if form.episode:
                step = xp.arange(steps)[None]
                first, last = step == 0, step == steps - 1
            elif last is None:
                last = ~everywhere
        terminal = False if terminal is None else terminal
        if form.links:
            last = last | terminal
        if form.links or form.stacks:
            first, wrong = continuity(xp, time, storage, form, values, env, first, last)
            if xp.maybe(wrong) and xp.maybe(wrong := wrong if present is None else wrong & present):
                if not self.device.remote:
                    raise stack_error(form)
                problems.append(wrong.any())
        if problems:
            refused = _refuse(problems, fault)
            present = xp.full(env.shape, True, "bool") if present is None else present
            broken = refused & time.final(present)
            xp.put(storage.closed, env, xp.take(storage.closed, env) | broken * BROKEN)
            present = present & ~refused
        self._undo = self.device.xp.copy(self._cursors), (steps or 1) * (2 if form.links else 1)
        if form.links:
            targets = self._transitions(xp, time, env, first, last, terminal, present)
        else:
            first, last = (False if x is None else x for x in (first, last))
            env = EVERY if xp is Numpy and steps is None else env
            targets = (record(xp, time, storage, env, first, last, terminal, present)[1],)

        for key, before, after in form.stacks:
            values = list(values)
            for i in {before, after}:
                values[i] = frame(storage.columns[key].field, values[i], -1)
        for key, source, target, front, back in form.puts:
            slots, column = targets[target], storage.columns[key]
            if slots is None:
                continue
            if front or back:
                xp.put(column.array, slots[:, :1] if front else slots[:, -1:], column.field.blank)
                slots = slots[:, front : slots.shape[1] - back]
            xp.put(column.array, slots, column.field.blank if source is None else values[source])
        self._undo = None

    def recover(self) -> None:
        """Undo an append. The rows that it may have overwritten are evicted."""
        storage, xp = self.storage, self.device.xp
        if self._undo is not None:
            self._cursors[:], most = self._undo
            head = storage.head
            storage.tail[:] = xp.minimum(xp.maximum(storage.tail, head + most - storage.size), head)
            storage.closed |= BROKEN
            for queue in storage.queues.values():
                queue.pushed[:] = pushes_through(xp, storage, queue, self._envs, head - 1) * (
                    head > 0
                )
            self._undo = None
        xp.clear(storage.claims)
        for tree in storage.trees.values():
            tree.reset()

    def _transitions(
        self,
        xp: Namespace,
        time: Any,
        env: Array,
        opens: Array,
        last: Array,
        terminal: Array,
        present: Array | None,
    ) -> tuple[Array | None, ...]:
        """Record a row per transition, and one more before each that `opens` an episode."""
        storage = self.storage
        size, spare = storage.size, storage.spare
        base = env * size
        if present is not None:
            opens = opens & present

        opening = xp.maybe(opens)
        if time is Instant:
            if opening:
                record(xp, time, storage, env, opens, False, False, opens)
            pos, row = record(xp, time, storage, env, False, last, terminal, present)
        else:
            never = opens & False
            pairs = ((opens, never), (never, last), (never, terminal), (opens, present))
            woven = [xp.stack(pair, 2).reshape(len(env), -1) for pair in pairs]
            pos, row = (x[:, 1::2] for x in record(xp, time, storage, env, *woven))
        live = (row != spare) & (pos > xp.take(storage.tail, env))
        earlier = xp.where(live, base + (pos - 1) % size, spare)
        # Puts run in order, so zeroing every new row serves for ENDING.
        return row, earlier, xp.where(opens, earlier, spare) if opening else None, row

    def update(self, form: Form, values: list[Array], ids: Array, fault: Fault) -> None:
        problems: list[Array] = []
        if self.device.remote:
            (*values, ids), problems = self._ingest(form, [*values, ids])
        slots = self._slots(ids.reshape(-1), _refuse(problems, fault) if problems else None)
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
                self._slots(ids, _refuse([(~good & (ids >= 0)).any()], fault))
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

    def _ingest(self, form: Form, values: list[Array]) -> tuple[list[Array], list[Array]]:
        """All values as stored bits on the device, and for each that may be bad, whether it is.

        An update's ids follow its values.
        """
        inputs = form.inputs
        judged = [isinstance(value, torch.Tensor) for value in values]
        values = list(self.device.upload(values, form.types))
        keep = values[-1] >= 0 if len(values) > len(inputs) else None
        if form.mask is not None:
            keep = values[form.mask] != 0
        problems = []
        for i, spec in enumerate(inputs):
            value, bad = values[i], None
            if isinstance(spec, Flag):
                if value.dtype != torch.bool:
                    value = value.to(
                        torch.float64 if value.dtype == torch.float64 else torch.float32
                    )
                    value, bad = value != 0, not_binary(value)
            elif spec.codec and judged[i]:
                value, bad = spec.codec.pack(value)
            else:
                value = dtypes.convert(value, spec.stored)
            values[i] = value
            if bad is not None:
                problems.append((bad if keep is None else bad & against(keep, bad)).any())
        if form.episode:
            problems += [values[i][inner].any() for i, inner in inner_ends(form) if judged[i]]
        return values, problems


def _refuse(problems: list[Array], fault: Fault) -> Array:
    refused = torch.stack(problems).any()
    fault.report(refused)
    return refused


def _same(x: Array) -> Array:
    return x
