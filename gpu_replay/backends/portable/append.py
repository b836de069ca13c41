"""Appending rows, and undoing an append that was cut short."""

from typing import Any

import torch

from ...runtime.arrays import Array, Namespace, Numpy, Scalars
from ...runtime.device import Fault
from ...store.episodes import BROKEN
from ...store.storage import EVERY, Storage
from ...writing.forms import Form, stack_error
from .anchors import pushes_through
from .continuity import continuity, frame
from .ingest import ingest, refuse
from .record import Instant, Timeline, record


class Appender:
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
        env, time = self._envs, Instant if steps is None else self._timeline
        storage.turnover += 2 * (steps or 1)
        if form.episode:
            env = storage.head.argmin().reshape(1)
        # Give all values the leading shape of `env`, whether or not the caller has envs.
        probe = form.first if form.last is None else form.last
        has_envs = not form.episode and values[probe or 0].ndim > (steps is not None)
        problems: list[Array] = []
        if self.device.remote:
            values, problems = ingest(self.device, form, values)
        flag: Any = _same
        if storage.single and steps is None:
            xp, env, flag = Scalars, 0, bool
            values = [value[0] for value in values] if has_envs else values
        elif not has_envs:
            values = [value[None] for value in values]

        first: Array = None if form.first is None else flag(values[form.first])
        last: Array = None if form.last is None else flag(values[form.last])
        terminal = False if form.terminal is None else flag(values[form.terminal])
        present = None if form.mask is None else flag(values[form.mask])
        if steps is not None:
            env = env[:, None]
            everywhere = xp.full((len(env), steps), True, "bool")
            present = everywhere if present is None else everywhere & present[:, None]
            if form.episode:
                step = xp.arange(steps)[None]
                first, last = step == 0, step == steps - 1
            elif last is None:
                last = ~everywhere
        if form.links:
            last = last | terminal
        if form.links or form.stacks:
            first, wrong = continuity(xp, time, storage, form, values, env, first, last)
            if xp.maybe(wrong) and xp.maybe(wrong := wrong if present is None else wrong & present):
                if not self.device.remote:
                    raise stack_error(form)
                problems.append(wrong.any())
        if problems:
            refused = refuse(problems, fault)
            present = xp.full(env.shape, True, "bool") if present is None else present
            broken = refused & time.final(present)
            xp.put(storage.closed, env, xp.take(storage.closed, env) | broken * BROKEN)
            present = present & ~refused
        self._undo = self.device.xp.copy(self._cursors), (steps or 1) * (2 if form.links else 1)
        if form.links:
            targets = self._transitions(xp, time, env, first, last, terminal, present)
        else:
            first, last = False if first is None else first, False if last is None else last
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


def _same(x: Array) -> Array:
    return x
