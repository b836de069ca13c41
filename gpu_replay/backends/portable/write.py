"""Appending and overwriting rows."""

from typing import Any

import torch

from ... import dtypes
from ...arrays import Array, Namespace, Scalars
from ...device import Fault
from ...episodes import BROKEN
from ...forms import Form, inner_ends
from ...schema import Flag, not_binary
from ...storage import Storage
from .record import Instant, Timeline, record


class PortableWriter:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.device = storage, storage.device
        self._timeline = Timeline(self.device.xp)
        self._single = storage.num_envs == 1 and not self.device.remote
        with torch.inference_mode(False):
            self._envs = self.device.xp.arange(storage.num_envs)

    def append(self, form: Form, values: list[Array], steps: int | None, fault: Fault) -> None:
        storage, xp = self.storage, self.device.xp
        time: Any = Instant if steps is None else self._timeline
        env = self._envs
        if form.episode:
            env = storage.head.argmin().reshape(1)
        # Give all values the leading shape of `env`, whether or not the caller has envs.
        probe = form.first if form.last is None else form.last
        has_envs = not form.episode and values[probe or 0].ndim > (steps is not None)
        refused = None
        if self.device.remote:
            values, refused = self._ingest(form, values, fault)
        if self._single and steps is None:
            xp, env = Scalars, 0
            values = [value[0] for value in values] if has_envs else values
        elif not has_envs:
            values = [value[None] for value in values]

        flag: Any = bool if xp is Scalars else _same
        first, last, terminal, present = [
            None if i is None else flag(values[i])
            for i in (form.first, form.last, form.terminal, form.mask)
        ]
        if refused is not None:
            broken = refused if present is None else refused & present
            xp.put(storage.closed, env, xp.take(storage.closed, env) | broken * BROKEN)
            present = (
                xp.broadcast_to(~refused, env.shape) if present is None else present & ~refused
            )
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
            targets = self._transitions(xp, time, form, values, env, last, terminal, present)
        else:
            first, last = (False if x is None else x for x in (first, last))
            targets = (record(xp, time, storage, env, first, last, terminal, present)[1],)

        for key, source, target, front, back in form.puts:
            slots, column = targets[target], storage.columns[key]
            if slots is None:
                continue
            if front or back:
                xp.put(column.array, slots[:, :1] if front else slots[:, -1:], column.field.blank)
                slots = slots[:, front : slots.shape[1] - back]
            xp.put(column.array, slots, column.field.blank if source is None else values[source])

    def _transitions(
        self,
        xp: Namespace,
        time: Any,
        form: Form,
        values: list[Array],
        env: Array,
        truncated: Array,
        terminal: Array,
        present: Array | None,
    ) -> tuple[Array | None, ...]:
        """Record a row per transition, and one more before each that starts an episode."""
        storage = self.storage
        size, spare = storage.size, storage.spare
        base = env * size
        last = truncated | terminal
        newest = base + (xp.take(storage.head, env) - 1) % size
        opens = time.previous(last, xp.take(storage.closed, env) != 0)
        lead = () if xp is Scalars else last.shape
        for key, before, after in form.links:
            expected = time.previous(values[after], storage.columns[key].array[newest])
            opens = opens | xp.differ(values[before], expected, lead)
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
        storage, xp = self.storage, self.device.xp
        refused = None
        if self.device.remote:
            (*values, ids), refused = self._ingest(form, [*values, ids], fault)
        ids = ids.reshape(-1)
        env, pos = ids % storage.num_envs, ids // storage.num_envs
        live = (pos >= storage.tail[env]) & (pos < storage.head[env])
        if refused is not None:
            live = live & ~refused
        slots = xp.where(live, env * storage.size + pos % storage.size, storage.spare)
        # No library promises an order among writes to one index, so only the last gets to write.
        turn = xp.cast(xp.arange(len(ids)) + 1, "int32")
        xp.put_max(storage.claims, slots, turn)
        winners = xp.where(storage.claims[slots] == turn, slots, storage.spare)
        xp.put(storage.claims, slots, 0)
        for put, value in zip(form.puts, values, strict=True):
            column = storage.columns[put.key]
            xp.put_rows(column.array, winners, value.reshape(len(ids), *column.field.shape))

    def _ingest(
        self, form: Form, values: list[Array], fault: Fault
    ) -> tuple[list[Array], Array | None]:
        """All values as stored bits on the device, and whether a bad one refuses the write.

        An update's ids follow its values.
        """
        xp, inputs = self.device.xp, form.inputs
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
                if value.is_floating_point():
                    value = value.to(torch.float32)
                    bad = spec.codec.outside(value)
                value = spec.codec.encode(xp, value)
            else:
                value = dtypes.convert(value, spec.stored)
            values[i] = value
            if bad is not None:
                if keep is not None:
                    bad = bad & keep.reshape(keep.shape + (1,) * (bad.ndim - keep.ndim))
                problems.append(bad.any())
        if form.episode:
            problems += [values[i][inner].any() for i, inner in inner_ends(form) if judged[i]]
        if not problems:
            return values, None
        refused = torch.stack(problems).any()
        fault.report(refused)
        return values, refused


def _same(x: Array) -> Array:
    return x
