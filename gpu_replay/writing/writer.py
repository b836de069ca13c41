"""Checks a write whole, and only then hands it to the backend."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..backends import Backend, BackendFactory
from ..codecs import Encoding
from ..errors import Key, quote
from ..reads import under
from ..runtime.arrays import Array
from ..runtime.device import Device, Fault, untraced
from ..store.schema import (
    Field,
    Role,
    Shape,
    accept_ids,
    accept_priorities,
    as_array,
    flatten,
    keys_of,
)
from ..store.storage import MASSES, Storage, overflow
from . import forms
from .forms import Form, Layout

ROWS, TRANSITIONS, EPISODE, UPDATE = "rows", "transitions", "episode", "update"


def _refusal(late: bool) -> ValueError:
    return ValueError(
        "an earlier write was refused on the device and stored nothing: it had a value that its "
        "codec does not take, a FrameStack that does not follow from the one before, a flag other "
        "than 0 or 1, or an episode with an end inside. Unless it was an update, the next row of "
        "its envs starts a new episode"
    )


def _bad_priority(late: bool) -> ValueError:
    return ValueError(
        "priorities: expected finite numbers of 0 or more. An earlier update_priorities had "
        "another, and changed nothing"
    )


class Writer:
    """The first write fixes the fields, and makes the storage and the backend."""

    def __init__(
        self,
        device: Device,
        envs: Shape,
        size: int,
        codecs: Mapping[Key, Encoding],
        host: Sequence[Key] | None,
        key: int,
        make_backend: BackendFactory,
    ) -> None:
        self.device, self.envs, self.size = device, envs, size
        """`envs` is the leading shape of one step: `(num_envs,)`, or `()` for one env."""
        self.fields: dict[Key, Field] = {}
        self.backend: Backend | None = None
        self.faults = {call: Fault(device, _refusal) for call in ("append", "update")}
        self.faults["reweigh"] = Fault(device, _bad_priority)
        self.codecs, self.host = codecs, host
        """`host` has the keys to keep in host memory. None leaves the choice to `overflow`."""
        self.key, self._make_backend = key, make_backend
        """`key` is that of the random stream."""
        self._remote = device.torch if device.remote else None
        self._layouts: dict[Any, tuple[list[Key], Layout]] = {}
        self._forms: dict[Any, Form] = {}

    @untraced
    def append(self, kind: str, steps: Any, timed: bool, mask: Any) -> None:
        outline, values = flatten(steps)
        device, fault = self.device, self.faults["append"]
        with device:
            fault.poll()
            lead, short, fields = self.envs, None, self.fields
            if timed or not fields:
                keys, layout = self._layout(kind, outline)
                if kind == EPISODE:
                    lead, short = self._episode_lead(keys, layout, values)
                elif timed:
                    lead = self._timed_lead(keys, layout, values)
                fields = fields or self._infer(layout, values, len(lead))
            signature = (kind, outline, mask is None, short)
            form = self._forms.get(signature)
            if form is None:
                form = forms.append_form(
                    *self._layout(kind, outline), fields, mask is not None, short
                )
            if self.backend is None:
                device.forbid_capture("a buffer's first write")
                if device.remote and device.readable:
                    # Judge the values on the host this once: bad values must not fix the fields.
                    self._accept(form, values, lead, short, mask, None)
            values = self._accept(form, values, lead, short, mask, self._remote)
            fresh = self.backend is None
            backend = self.backend or self.allocate(fields, self.size)
            self._forms[signature] = form
            if timed and not lead[-1]:
                return
            try:
                backend.append(form, values, lead[-1] if timed else None, fault)
                if form.stacks and (fresh or not device.remote):
                    device.wait()  # Only the backend can judge stacks.
                    if fault.take():
                        raise forms.stack_error(form)
            except ValueError:
                if fresh:
                    self.release()
                raise
            backend.storage.appends_captured |= device.capturing

    def fields_for(self, step: Any) -> dict[Key, Field]:
        """The fields that a first `add` or `add_transition` of `step` would fix."""
        outline, values = flatten(step)
        pairs = any(key[0] == "next" for key in keys_of(outline))
        layout = self._layout(TRANSITIONS if pairs else ROWS, outline)[1]
        fields = self._infer(layout, values, len(self.envs))
        for key, i in (layout.top | layout.under_next).items():
            wanted, given = self.envs + fields[key].shape, as_array(key, values[i])[0].shape
            if given != wanted:
                raise ValueError(f"{quote(key)}: expected shape {wanted}, got {tuple(given)}")
        return fields

    def hosted(self, fields: Mapping[Key, Field], size: int) -> set[Key]:
        """The fields to keep in host memory."""
        if self.host is None:
            rows = size * (self.envs[0] if self.envs else 1)
            return set(overflow(list(fields.values()), rows, self.device.free()))
        return {leaf for key in self.host for leaf in under("host", key, fields)}

    @untraced
    def update(self, ids: Any, changes: Any) -> None:
        outline, values = flatten(changes)
        device, fault = self.device, self.faults["update"]
        with device:
            fault.poll()
            if self.backend is None:
                raise ValueError("update: the buffer is empty, so no id names a row")
            form = self._forms.get((UPDATE, outline))
            if form is None:
                form = forms.update_form(keys_of(outline), self.fields)
                self._forms[UPDATE, outline] = form
            ids = accept_ids(ids, self._remote)
            lead = tuple(ids.shape)
            keep = None if isinstance(ids, torch.Tensor) else ids >= 0
            values = [
                field.accept(value, lead, self._remote, keep)
                for field, value in zip(form.inputs, values, strict=True)
            ]
            if values and 0 not in lead:
                self.backend.storage.note_change([put.key for put in form.puts])
                self.backend.update(form, values, ids, fault)

    @untraced
    def reweigh(self, ids: Any, priorities: Any) -> None:
        fault = self.faults["reweigh"]
        with self.device:
            fault.poll()
            if self.backend is None:
                raise ValueError("update_priorities: the buffer is empty, so no id names a row")
            ceiling = self.backend.storage.prioritize().ceiling
            ids = accept_ids(ids, self._remote)
            priorities = accept_priorities(priorities, ids, self._remote, ceiling)
            if ids.ndim != 1:
                ids, priorities = ids.reshape(-1), priorities.reshape(-1)
            if ids.shape[0]:
                self.backend.storage.note_change([MASSES])
                self.backend.reweigh(ids, priorities, fault)

    def _layout(self, kind: str, outline: Any) -> tuple[list[Key], Layout]:
        if (kind, outline) not in self._layouts:
            keys = keys_of(outline)
            if kind == TRANSITIONS:
                self._layouts[kind, outline] = keys, forms.transition_layout(keys)
            else:
                self._layouts[kind, outline] = keys, forms.step_layout(keys, kind == EPISODE)
        return self._layouts[kind, outline]

    def _timed_lead(self, keys: list[Key], layout: Layout, values: list[Any]) -> Shape:
        i = min(layout.flags.values())
        shape = tuple(as_array(keys[i], values[i])[0].shape)
        if len(shape) <= len(self.envs) or shape[: len(self.envs)] != self.envs:
            wanted = ", ".join([*map(str, self.envs), "T"])
            raise ValueError(f"{quote(keys[i])}: expected shape ({wanted}), got {shape}")
        return shape[: len(self.envs) + 1]

    def _episode_lead(
        self, keys: list[Key], layout: Layout, values: list[Any]
    ) -> tuple[Shape, tuple[bool, ...]]:
        """The episode's number of rows, and which values are one row short."""
        roles = {k: field.role for k, field in self.fields.items()} or layout.roles()
        lengths, may_lack = [], []
        for key, value in zip(keys, values, strict=True):
            shape = as_array(key, value)[0].shape
            if not shape:
                raise ValueError(f"{quote(key)}: expected a value per row, got a single one")
            lengths.append(shape[0])
            may_lack.append(roles.get(key, Role.OBSERVATION) is not Role.OBSERVATION)
        rows = lengths[may_lack.index(False)] if False in may_lack else max(lengths)
        if not 0 < rows <= self.size:
            raise ValueError(
                f"expected an episode of 1 to {self.size} rows, the size of one env's ring, "
                f"got {rows}"
            )
        short = tuple(may and n == rows - 1 for may, n in zip(may_lack, lengths, strict=True))
        return (rows,), short

    def _infer(self, layout: Layout, values: list[Any], rank: int) -> dict[Key, Field]:
        roles = layout.roles()
        for key in self.codecs:
            if key not in roles:
                known = ", ".join(map(quote, roles))
                raise ValueError(f"codecs: expected a field among {known}, got {quote(key)}")
        sources = layout.under_next | layout.top
        return {
            key: Field.infer(key, values[sources[key]], rank, self.codecs.get(key), role)
            for key, role in roles.items()
        }

    def _accept(
        self,
        form: Form,
        values: list[Any],
        lead: Shape,
        short: tuple[bool, ...] | None,
        mask: Any,
        remote: torch.device | None,
    ) -> list[Array]:
        inputs = form.inputs
        if short is not None:
            values = [
                field.accept(value, (lead[0] - lacks,), remote, None)
                for field, value, lacks in zip(inputs, values, short, strict=True)
            ]
            for i, inner in forms.inner_ends(form):
                if isinstance(values[i], np.ndarray) and values[i][inner].any():
                    raise ValueError(
                        f"{quote(inputs[i].key)}: expected one episode, got an episode's end "
                        "inside it. extend takes several episodes"
                    )
            return values
        if mask is None:
            return [f.accept(v, lead, remote, None) for f, v in zip(inputs, values)]  # noqa: B905
        mask = inputs[-1].accept(mask, self.envs, remote, None)
        return [*(f.accept(v, lead, remote, mask) for f, v in zip(inputs, values)), mask]  # noqa: B905

    def release(self) -> None:
        """Be as before the first write."""
        self.device.wait()
        self.backend, self.fields = None, {}
        self._forms.clear()

    def allocate(
        self, fields: dict[Key, Field], size: int, fill: Callable[[Storage], None] | None = None
    ) -> Backend:
        """Switch to new storage, once it is there and `fill` has put any rows in."""
        num_envs, listed = self.envs[0] if self.envs else 1, list(fields.values())
        storage = Storage.allocate(self.device, listed, num_envs, size, self.hosted(fields, size))
        storage.random[0].fill_(self.key)
        if fill is not None:
            fill(storage)
            self.device.wait()  # For all that uses any old storage, before that is given up.
        self.backend = self._make_backend(storage)
        self.device.recover = weakref.WeakMethod(self.backend.recover)
        self.fields, self.size = fields, size
        self._forms.clear()
        return self.backend
