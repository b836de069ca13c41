"""Fused Triton kernels, one to a file: the default on CUDA."""

import math

import torch
import triton
import triton.language as tl

from ...runtime.arrays import Array
from ...runtime.device import Device, Fault
from ...sampling.recipes import Recipe
from ...store.anchors import Anchors
from ...store.storage import Storage
from ...writing.forms import Form
from ..interface import Faults, Sampler
from .forest import Forest, Tree
from .launch import Launch
from .sample import TritonSampler
from .write import TritonWriter


@triton.jit
def _nothing(io: tl.tuple) -> None:
    tl.store(io[0], 0)


def probe(device: Device) -> None:
    """Raise unless Triton can build and launch a kernel for `device`."""
    if not isinstance(_nothing, triton.JITFunction):
        from .interpreter import keep_masks_boolean

        keep_masks_boolean()
    elif device.readable and not device.cuda:
        raise RuntimeError("off CUDA it needs TRITON_INTERPRET=1, set before Triton is imported")
    Launch(device, _nothing, 1)((device.zeros((1,), torch.int32),))


class TritonBackend:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.defers = storage, True
        self._writer = TritonWriter(storage)
        self._forest = Forest(storage)

    def append(self, form: Form, values: list[Array], steps: int | None, fault: Fault) -> None:
        self._writer.write(form, values, steps, fault)

    def update(self, form: Form, values: list[Array], ids: Array, fault: Fault) -> None:
        values = [*values, ids]
        if ids.ndim > 2:
            values = [v.reshape(math.prod(ids.shape), *v.shape[ids.ndim :]) for v in values]
        self._writer.write(form, values, None, fault)

    def reweigh(self, ids: Array, priorities: Array, fault: Fault) -> None:
        self._forest.reweigh(ids, priorities, fault)

    def recover(self) -> None:
        self._writer.recover()

    def tree(self, anchors: Anchors) -> Tree:
        return Tree(self._forest, anchors)

    def sampler(self, recipe: Recipe, batch_size: int, faults: Faults) -> Sampler:
        return TritonSampler(self._forest, recipe, batch_size, faults)
