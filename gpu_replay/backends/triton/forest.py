"""The sum trees of a buffer, and the launches that change and search them.

A tree has three levels of one width: slots in blocks, blocks in nodes, and the nodes. Whatever
changes a block counts up its version, and a tree recomputes the blocks whose version it has not
seen. So a write needs no launch for the trees, and a CUDA graph need not know which there are.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...runtime.arrays import Array
from ...runtime.device import Fault
from ...store.anchors import Anchors
from ...store.episodes import Index
from ...store.storage import Storage
from .descend import descend
from .launch import MAX_PLANS, THREADS, Launch
from .mark import mark
from .resum import resum
from .reweigh import reweigh
from .ring import ring_arguments
from .specs import Draw, blocks, power_of_two


class Forest:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.width = max(power_of_two(math.ceil(storage.spare ** (1 / 3) + 1e-6)), 4)
        self.nodes = blocks(storage.spare, self.width**2)
        self.versions = storage.device.zeros((self.nodes * self.width,), torch.int32)
        self.unused = storage.device.zeros((), torch.float32)
        """Stands in for a beta on the device."""
        self._plans: dict[Any, tuple[Callable[[], torch.Tensor], Launch, Launch]] = {}

    def reweigh(self, ids: Array, given: Array, fault: Fault) -> None:
        storage = self.storage
        ids, given = storage.device.upload([ids, given], [torch.int64, torch.float64])
        key = (count := ids.shape[0], given.dtype)
        if key not in self._plans:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            priorities, programs = storage.prioritize(), blocks(count, THREADS)
            state = (
                priorities.masses_tensor,
                priorities.state_tensor,
                self.versions,
                fault.counter,
            )
            fixed = (*ring_arguments(storage), count, storage.claims_tensor, *state, self.width)
            bid, settle = (
                Launch(storage.device, reweigh, programs, *fixed, settling, THREADS)
                for settling in (False, True)
            )
            self._plans[key] = storage.device.maker((programs,), torch.int64), bid, settle
        verdicts, *launches = self._plans[key]
        io = (verdicts(), ids, given)
        for launch in launches:
            launch(io, ids.stride(0), given.stride(0))


class Tree(Index):
    def __init__(self, forest: Forest, anchors: Anchors) -> None:
        storage, width = forest.storage, forest.width
        device, count = storage.device, forest.nodes * width
        self.tensors = (
            device.zeros((2, storage.num_envs), torch.int64),  # The limits when last marked.
            device.zeros((storage.spare,), torch.bool),  # Whether a window starts in each slot.
            device.zeros((count,), torch.float64),
            device.zeros((width,), torch.float64),
            device.zeros((count,), torch.int32),  # The version of each block's sum.
        )
        spec = (forest.versions, Draw.of(anchors, storage.num_envs), width, 2 * THREADS)
        self._mark = Launch(
            device, mark, storage.num_envs, *ring_arguments(storage), anchors.length, *spec
        )
        rows = min(max(8 * THREADS // width, 1), width)
        fixed = (storage.prioritize().masses_tensor, forest.versions, storage.spare, width, rows)
        self._resum = Launch(device, resum, forest.nodes, *fixed)

    def catch_up(self, scratch: torch.Tensor) -> None:
        self._mark(self.tensors[:2])
        self._resum((scratch, *self.tensors[1:]))


class Descent:
    """Picks the anchors of one plan, and leaves in the scratch what their weights need."""

    def __init__(self, forest: Forest, count: int, views: int) -> None:
        storage = forest.storage
        most = min(max(4 * THREADS // forest.width, 1), THREADS)
        rest = (count, views, storage.prioritize().masses_tensor, forest.width, most)
        fixed = (*ring_arguments(storage), storage.random, *rest)
        self._descend = Launch(storage.device, descend, blocks(count, most), *fixed)
        self._unused = forest.unused

    def __call__(self, tree: Tree, scratch: torch.Tensor, beta: Any) -> None:
        tree.catch_up(scratch)
        held = self._unused
        if isinstance(beta, torch.Tensor):
            held, beta = beta, -1.0
        self._descend((scratch, *tree.tensors[1:4], held), math.inf if beta is None else beta)
