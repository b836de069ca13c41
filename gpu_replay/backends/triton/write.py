"""The launches of a write: `inspect` if needed, then `record` or `claim`, then `scatter`."""

import math
from dataclasses import replace
from typing import Any

import torch

from ...codecs import OneHot
from ...runtime.arrays import Array
from ...runtime.device import Fault
from ...store.schema import Field
from ...store.storage import Storage
from ...writing.forms import Form
from .claim import claim
from .inspect import inspect
from .launch import MAX_PLANS, THREADS, Launch
from .record import record
from .ring import ring_arguments
from .scatter import scatter
from .specs import Check, Codec, Flags, Pair, Source, Store, Tile, blocks

_NO_SOURCE = Source(-1, (), True, Codec())


class TritonWriter:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._verdict = storage.device.zeros((1,), torch.int32)
        """Set by `inspect` to refuse the write under way."""
        self._recorded = storage.device.zeros((1,), torch.int32)
        """Set by `record` and cleared by `scatter`, since the host may not know which have run."""
        self._pending: tuple[_Plan, tuple[torch.Tensor, ...]] | None = None
        self._plans: dict[Any, _Plan] = {}

    def write(self, form: Form, values: list[Array], steps: int | None, fault: Fault) -> None:
        """An update's ids follow its values."""
        storage = self.storage
        tensors = storage.device.upload(values, form.types)
        layout = [
            (value is tensor, tensor.dtype, tensor.stride())
            for value, tensor in zip(values, tensors)  # noqa: B905
        ]
        key = (form, steps, tensors[-1].shape, len(storage.queues), storage.priorities, *layout)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            raw = [entry[0] for entry in layout]
            plan = self._plans[key] = _Plan(
                storage, form, tensors, raw, steps, (self._verdict, self._recorded), fault
            )
        io = (plan.scratch(), *tensors)
        self._pending = plan, io
        for launch in plan.before:
            launch(io)
        if plan.record is not None:
            plan.record(io + tuple([t for queue in storage.queues.values() for t in queue.tensors]))
        plan.scatter(io)
        self._pending = None

    def recover(self) -> None:
        """Finish an append whose rows are recorded, and clear what other launches left."""
        if self._pending is not None and self.storage.device.readable and self._recorded.item():
            self._pending[0].scatter(self._pending[1])
        self._pending = None
        self._verdict.zero_()
        self.storage.claims_tensor.zero_()


class _Plan:
    """The launches for one form with given shapes, strides and dtypes.

    Kernels see every input as `[lanes, steps, ...]`. `raw` tensors come straight from the caller.
    """

    def __init__(
        self,
        storage: Storage,
        form: Form,
        tensors: list[torch.Tensor],
        raw: list[bool],
        steps: int | None,
        signals: tuple[torch.Tensor, torch.Tensor],
        fault: Fault,
    ) -> None:
        device, ring, verdict = storage.device, ring_arguments(storage), signals[0]
        self._storage, self._form, self._tensors, self._raw = storage, form, tensors, raw
        self._links = form.links or form.stacks
        updating = len(tensors) > len(form.inputs)
        timed = steps is not None
        if updating:
            lanes, steps = (*tensors[-1].shape, 1, 1)[:2]
        else:
            lanes, steps = 1 if form.episode else storage.num_envs, steps or 1
        rows = lanes * steps

        self._sources, strides = [], [0, 0]
        for i, tensor in enumerate(tensors):
            field = form.inputs[i] if i < len(form.inputs) else None
            rank = tensor.ndim - (len(field.shape) if isinstance(field, Field) else 0)
            codec = Codec.of(field if isinstance(field, Field) and raw[i] else None)
            self._sources.append(Source.of(1 + i, tensor, rank, codec))
            lead = tensor.stride()[:rank]
            lane, step = (0, 0, *lead)[-2:] if timed and i != form.mask else (*lead, 0, 0)[:2]
            # An unused stride is 0, which keeps it from hiding the alignment of rows.
            strides += [lane if lanes > 1 else 0, step if steps > 1 else 0]
        named = (
            form.first,
            form.last,
            form.terminal,
            form.mask,
            len(form.inputs) if updating else None,
        )
        flags = Flags(*(-1 if i is None else 1 + i for i in named))
        common = (tuple(strides), *ring, lanes, steps)

        planes = 5 if form.links else 2
        self.scratch = device.maker((planes * rows,), torch.int64)
        self.before, self.record = [], None
        checks, (pairs, pair_rows) = self._checks(), self._pairs()
        if checks or pairs:
            programs = sum(check.tile.programs(rows * check.vectors) for check in checks)
            programs += blocks(rows, pair_rows) if pairs else 0
            columns = tuple(storage.columns[link.key].tensor for link in self._links)
            rest = (columns, verdict, flags, checks, pairs, pair_rows, form.episode)
            # Comparing stacks beside other fields takes more registers than the usual budget.
            budget = {"maxnreg": 255} if form.stacks else {}
            self.before.append(Launch(device, inspect, programs, *common, *rest, **budget))
        if updating:
            for settle in (False, True):
                bids = (storage.claims_tensor, verdict, flags.ids, settle, THREADS)
                self.before.append(Launch(device, claim, blocks(rows, THREADS), *common, *bids))
        else:
            times = steps * (2 if form.links else 1)
            times = times if times <= 2 else 16 if times <= 32 else THREADS
            shape = (bool(form.links), form.episode, THREADS // times, times)
            priorities = storage.priorities
            masses = (priorities.masses_tensor, priorities.state_tensor) if priorities else ()
            books = (*signals, masses, flags, len(storage.queues), *shape)
            self.record = Launch(device, record, blocks(lanes, THREADS // times), *common, *books)
        stores = self._stores()
        columns = tuple(storage.columns[put.key].tensor for put in form.puts)
        programs = sum(store.tile.programs(rows) for store in stores)
        last = (tuple(strides), lanes, steps, columns, *signals, fault.counter, stores)
        self.scatter = Launch(device, scatter, programs, *last)
        del self._tensors

    def _tile(self, field: Field, width: int, *inputs: int) -> Tile:
        sizes = [field.stored.itemsize, *(self._tensors[i].element_size() for i in inputs)]
        dense = all(self._sources[i].dense for i in inputs)
        return Tile.of(width, min(sizes), max(sizes), dense)

    def _checks(self) -> tuple[Check, ...]:
        form, checks = self._form, []
        lacks = {put.source: put.front + put.back for put in form.puts}
        for i, spec in enumerate(form.inputs):
            dtype, source = self._tensors[i].dtype, self._sources[i]
            if isinstance(spec, Field):
                codec, width = source.codec, math.prod(spec.shape)
                if codec.classes:
                    tile = replace(self._tile(spec, codec.classes, i), across=1)
                    each = (width // codec.classes, OneHot.slack(dtype))
                    checks.append(Check(source, tile, lacks.get(i, 0), -1, *each))
                elif codec.limit or (codec.bits and dtype.is_floating_point):
                    checks.append(Check(source, self._tile(spec, width, i), lacks.get(i, 0), -1))
            elif self._raw[i]:
                only_at = {form.first: 0, form.last: 1}.get(i, -1) if form.episode else -1
                if dtype != torch.bool or only_at >= 0:
                    checks.append(Check(source, Tile.of(1, 1, 8), 0, only_at))
        return tuple(checks)

    def _pairs(self) -> tuple[tuple[Pair, ...], int]:
        """The observations to compare, and the rows per program that suit the widest."""
        pairs, rows = [], []
        for key, before, after in self._links:
            field = self._storage.columns[key].field
            tile, stack = self._tile(field, field.width, before, after), field.stack
            sides = (self._sources[before], self._sources[after])
            frames = (stack.frames, stack.pad == "edge") if stack else (1, True)
            pairs.append(Pair(*sides, tile.width, tile.columns, Codec.of(field).classes, *frames))
            rows.append(tile.rows)
        return tuple(pairs), min(rows, default=1)

    def _stores(self) -> tuple[Store, ...]:
        stores = []
        for key, i, target, front, back in self._form.puts:
            field = self._storage.columns[key].field
            source = _NO_SOURCE if i is None else self._sources[i]
            width = field.width if source.codec.classes else math.prod(field.packed)
            tile = self._tile(field, width) if i is None else self._tile(field, width, i)
            skip = (field.stack.frames - 1) * width if field.stack else 0
            stores.append(Store(source, tile, target, front, back, field.blank, skip))
        return tuple(stores)
