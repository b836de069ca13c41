"""Makes Triton's interpreter show the faults that it would hide and a GPU would not.

- An access outside the launch's own tensors fails.
- So does a read or a write of what another program of the launch writes.
- Masked lanes of a load without `other` hold garbage, and so does new scratch and output memory.
- Programs can run in reverse.
"""

from collections import defaultdict
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from gpu_replay.runtime.device import Device


def _tensors(argument):
    if isinstance(argument, tuple):
        for inner in argument:
            yield from _tensors(inner)
    elif isinstance(argument, torch.Tensor):
        yield argument


def _extent(tensor):
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Sanitizer(ExitStack):
    def __init__(self, backwards):
        super().__init__()
        self.backwards = backwards

    def __enter__(self):
        super().__enter__()
        builder = interpreter.interpreter_builder
        self._wrap(interpreter.GridExecutor, "__call__", self._launch)
        self._wrap(interpreter, "_patch_lang", self._patch_once)
        self._wrap(builder, "set_grid_idx", self._program)
        self._wrap(builder, "create_masked_load", self._load)
        self._wrap(builder, "create_masked_store", self._store)
        self._wrap(builder, "create_atomic_cas", self._swap)
        self._wrap(builder, "create_atomic_rmw", self._modify)
        self._wrap(Device, "maker", self._dirty)
        return self

    def _wrap(self, owner, name, wrapper):
        real = getattr(owner, name)
        patch = mock.patch.object(owner, name, lambda *args, **kw: wrapper(real, *args, **kw))
        self.enter_context(patch)

    def _launch(self, real, executor, *args, **kwargs):
        tensors = [tensor for tensor in _tensors(args) if tensor.numel()]
        self._extents = np.array([_extent(tensor) for tensor in tensors], np.uint64)
        # Several programs may raise the same alarm: a verdict or a fault is one int32.
        alarms = [t.data_ptr() for t in tensors if t.shape == (1,) and t.dtype == torch.int32]
        self._reads, self._writes, self._patched = defaultdict(list), defaultdict(list), set()
        real(executor, *args, **kwargs)
        for program, written in self._writes.items():
            others = [
                addresses
                for accesses in (self._reads, self._writes)
                for other in accesses.keys() - {program}
                for addresses in accesses[other]
            ]
            if others:
                shared = np.intersect1d(np.concatenate(written), np.concatenate(others))
                assert set(shared.tolist()) <= set(alarms), f"race in {executor.fn.__name__}"

    def _patch_once(self, real, function):
        """The interpreter patches all of Triton again at each call of a device function."""
        if function.__module__ not in self._patched:
            self._patched.add(function.__module__)
            return real(function)
        return None

    def _program(self, real, x, y, z):
        self._current = x
        real(interpreter.interpreter_builder.grid_dim[0] - 1 - x if self.backwards else x, y, z)

    def _inside(self, pointers, mask=True):
        addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool)]
        within = (addresses[:, None] >= self._extents[:, 0]) & (
            addresses[:, None] < self._extents[:, 1]
        )
        assert within.any(1).all(), "access outside the launch's tensors"
        return addresses

    def _load(self, real, pointers, mask, other, *rest):
        self._reads[self._current].append(self._inside(pointers, mask.data))
        result = real(pointers, mask, other, *rest)
        if other is None:
            result.data[~np.broadcast_to(mask.data, result.data.shape).astype(bool)] = 77
        return result

    def _store(self, real, pointers, value, mask, *rest):
        self._writes[self._current].append(self._inside(pointers, mask.data))
        return real(pointers, value, mask, *rest)

    def _swap(self, real, pointers, *rest):
        self._inside(pointers)
        return real(pointers, *rest)

    def _modify(self, real, operation, pointers, value, mask, *rest):
        self._inside(pointers, mask.data)
        return real(operation, pointers, value, mask, *rest)

    def _dirty(self, real, *args):
        make = real(*args)
        return lambda: make().fill_(99)
