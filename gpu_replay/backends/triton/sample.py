"""The launches of a sample: `tally` if there are many envs, a draw, and `gather`."""

from typing import Any

import torch

from ...episodes import Queue
from ...recipes import MARKS, Recipe
from ...storage import Storage
from ..interface import Faults
from ..rng import words_used
from .gather import gather
from .launch import THREADS, Launch
from .ring import ring_arguments
from .specs import Draw, Load, Plane, blocks, power_of_two
from .tally import TALLIES, tally
from .transitions import transitions
from .windows import windows

MAX_GROUPS = 32


class TritonSampler:
    def __init__(self, storage: Storage, recipe: Recipe, batch_size: int, faults: Faults) -> None:
        device, anchors, num_envs = storage.device, recipe.anchors, storage.num_envs
        self._device, self._table, self._given = device, storage.table, anchors.given
        groups = min(power_of_two(num_envs), MAX_GROUPS)
        draw = Draw(
            *(anchors.inside, anchors.padded, anchors.behind, anchors.ahead, anchors.per_episode),
            *(anchors.whole, anchors.given, anchors.rule is not None, recipe.replace),
            groups,
            tallied=num_envs > groups and not anchors.given,
        )
        state, planes = storage.random, Plane.of(recipe.views)
        size = (batch_size, 1 if recipe.n_step else anchors.length)
        views = TALLIES.value + groups * blocks(num_envs, groups)

        def template(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            """`empty_like` of this is contiguous, and takes half the time of `empty`."""
            return torch.empty((), dtype=dtype, device=device.torch).expand(shape)

        self._scratch = template((views + sum(p.rows(*size) for p in planes),), torch.int64)
        self._templates = [template(o.lead + o.row, o.dtype) for o in recipe.outputs(batch_size)]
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
            rewards = tuple(fetch.column.tensor for fetch in recipe.sums)
            widths = tuple(fetch.column.field.width for fetch in recipe.sums)
            rest = (recipe.n_step, used, views, rewards, draw, widths, most)
            self._draw = Launch(device, transitions, blocks(batch_size, most), *common, *rest)
        else:
            steps = 4 if anchors.length <= 8 else 32
            most = min(most, THREADS // steps)
            programs = blocks(batch_size, most) * blocks(anchors.length, steps)
            options = (draw, planes, recipe.time_major, most, steps)
            self._draw = Launch(
                device, windows, programs, *common, anchors.length, used, views, *options
            )
        loads = tuple(Load.of(planes[f.view], f.column.field, f.dtype) for f in recipe.fetches)
        columns = tuple(fetch.column.tensor for fetch in recipe.fetches)
        programs = sum(load.tile.programs(load.plane.rows(*size)) for load in loads)
        # Its bandwidth depends on occupancy, so here ptxas should be thrifty with registers.
        self._gather = Launch(
            device, gather, programs, columns, state, *size, views, loads, maxnreg=None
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
