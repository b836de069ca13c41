"""The launches of a sample: `tally` if there are many envs, a draw, and `gather`."""

import math
from typing import Any

import torch

from ...episodes import Queue
from ...reads import MARKS, Recipe
from ...storage import Storage
from ..interface import Faults
from ..rng import words_used
from .gather import gather
from .launch import THREADS, Launch
from .ring import ring_arguments
from .specs import Draw, Load, blocks, power_of_two
from .tally import TALLIES, tally
from .transitions import transitions
from .windows import windows

MAX_GROUPS = 32


class TritonSampler:
    def __init__(
        self, storage: Storage, state: torch.Tensor, recipe: Recipe, batch_size: int, faults: Faults
    ) -> None:
        device, anchors, num_envs = storage.device, recipe.anchors, storage.num_envs
        self._device, self._table, self._given = device, storage.table, anchors.given
        groups = min(power_of_two(num_envs), MAX_GROUPS)
        draw = Draw(
            *(anchors.inside, anchors.padded, anchors.behind, anchors.ahead, anchors.per_episode),
            *(anchors.whole, anchors.given, anchors.rule is not None, recipe.replace),
            groups,
            tallied=num_envs > groups and not anchors.given,
        )
        shape = recipe.shape(batch_size)
        rows, group = math.prod(shape), blocks(num_envs, groups)
        views = TALLIES.value + groups * group

        def template(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            """`empty_like` of this is contiguous, and takes half the time of `empty`."""
            return torch.empty((), dtype=dtype, device=device.torch).expand(shape)

        planes = 2 if recipe.n_step else len(recipe.shifts)
        self._scratch = template((views + planes * rows,), torch.int64)
        self._templates = [template(shape + out.shape, out.dtype) for out in recipe.outputs]
        self._marks = MARKS + len(recipe.sums)

        ring = ring_arguments(storage)
        self._tally = None
        if draw.tallied:
            self._tally = Launch(device, tally, groups, *ring, anchors.length, draw, THREADS)
        common = (*ring, state, tuple(fault.counter for fault in faults), batch_size)
        used = words_used(recipe, batch_size)
        most = min(THREADS, 8 * THREADS // groups)  # Each anchor is compared with every group.
        self._takes_gamma = bool(recipe.n_step)
        if recipe.n_step:
            rewards = tuple(read.column.tensor for read in recipe.sums)
            widths = tuple(read.column.field.width for read in recipe.sums)
            rest = (recipe.n_step, used, views, rewards, draw, widths, most)
            self._draw = Launch(device, transitions, blocks(batch_size, most), *common, *rest)
        else:
            steps = 4 if anchors.length <= 8 else 32
            most = min(most, THREADS // steps)
            programs = blocks(batch_size, most) * blocks(anchors.length, steps)
            options = (draw, recipe.shifts, recipe.edge, recipe.time_major, most, steps)
            self._draw = Launch(
                device, windows, programs, *common, anchors.length, used, views, *options
            )
        loads = tuple(Load.of(read.view, read.column.field) for read in recipe.reads)
        columns = tuple(read.column.tensor for read in recipe.reads)
        programs = sum(load.tile.programs(rows) for load in loads)
        # Its bandwidth depends on occupancy, so here ptxas should be thrifty with registers.
        self._gather = Launch(
            device, gather, programs, columns, state, rows, views, loads, maxnreg=None
        )

    def __call__(
        self, queue: Queue | None, argument: Any, out: list[torch.Tensor] | None
    ) -> list[torch.Tensor]:
        empty = torch.empty_like
        if out is None:
            out = list(map(empty, self._templates))
        scratch = empty(self._scratch)
        io = (scratch, *(queue or self._table).tensors)
        if self._tally is not None:
            self._tally(io)
        if self._given:
            (ids,) = self._device.upload([argument], [torch.int64])
            self._draw((*io, *out[: self._marks], ids), ids.stride(0))
        else:
            self._draw((*io, *out[: self._marks]), argument if self._takes_gamma else 0)
        self._gather((scratch, *out[self._marks :]))
        return out
