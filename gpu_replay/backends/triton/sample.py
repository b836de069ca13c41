"""The launches of a sample: any of its selector's, `tally` for many envs, a draw, and `gather`."""

import torch

from ...hindsight import STRATEGIES
from ...sampling.recipes import Arguments, Recipe
from ..interface import Faults, Indexes
from ..rng import words_used
from .advance import advance
from .allot import allot
from .forest import Descent, Forest
from .gather import gather
from .launch import THREADS, Launch
from .ring import ring_arguments
from .scratch import TALLIES
from .specs import Draw, Load, Plane, blocks
from .tally import tally
from .transitions import transitions
from .windows import windows


class TritonSampler:
    def __init__(self, forest: Forest, recipe: Recipe, count: int, faults: Faults) -> None:
        storage, anchors = forest.storage, recipe.anchors
        device, num_envs, state = storage.device, storage.num_envs, storage.random
        self._device, self._table, self._given = device, storage.table, anchors.given
        draw, planes = Draw.of(anchors, num_envs, recipe.replace), Plane.of(recipe.views)
        ring, used, size = (
            ring_arguments(storage),
            words_used(recipe, count),
            (count, recipe.length),
        )

        views = TALLIES.value + draw.groups * blocks(num_envs, draw.groups)
        self._descent = self._turn = self._tally = None
        if draw.weighted:
            views += 2 * count
            self._descent = Descent(forest, count, views)
        elif draw.online or draw.ordered:
            views += 2 * num_envs + count
            numbers = (state, count, anchors.length, used, views, anchors.stride)
            progress = storage.progress[anchors]
            self._turn = Launch(device, allot, 1, *ring, *numbers, progress, draw, 2 * THREADS)
        elif draw.epochs:
            progress, length = storage.progress[anchors], anchors.length
            self._turn = Launch(
                device, advance, 1, *ring, count, length, progress, draw, 2 * THREADS
            )
        decay = recipe.number if draw.recent else 0.0
        if draw.tallied:
            options = (anchors.length, decay, draw, THREADS)
            self._tally = Launch(device, tally, draw.groups, *ring, *options)

        self._scratch = device.maker((views + sum(p.rows(*size) for p in planes),), torch.int64)
        self._outputs = [device.maker(o.lead + o.row, o.dtype) for o in recipe.outputs(count)]
        self._marks = len(recipe.marks) + len(recipe.sums)

        common = (*ring, state, tuple(fault.counter for fault in faults), count)
        most = min(THREADS, 8 * THREADS // draw.groups)  # Each anchor is compared with every group.
        self._takes_gamma = bool(recipe.n_step)
        if recipe.n_step:
            goals = recipe.goals
            threshold, strategy = (
                (goals.threshold, STRATEGIES.index(goals.strategy)) if goals else (0, -1)
            )
            rewards = tuple(fetch.column.tensor for fetch in recipe.sums)
            widths = tuple(fetch.column.field.width for fetch in recipe.sums)
            rest = (recipe.n_step, used, views, decay, threshold, rewards, draw, planes, widths)
            self._draw = Launch(
                device,
                transitions,
                blocks(count, most),
                *common,
                *rest,
                strategy,
                recipe.with_steps,
                most,
            )
        else:
            steps = 4 if recipe.length <= 8 else 32
            most = min(most, THREADS // steps)
            programs = blocks(count, most) * blocks(recipe.length, steps)
            lengths = (anchors.length, used, views, decay, recipe.burn_in)
            shape = (draw, planes, recipe.time_major, most, steps)
            self._draw = Launch(device, windows, programs, *common, *lengths, *shape)
        loads = tuple(Load.of(planes[fetch.view], fetch) for fetch in recipe.fetches)
        columns = tuple(fetch.column.tensor for fetch in recipe.fetches)
        programs = sum(load.tile.programs(load.plane.rows(*size)) for load in loads)
        # Its bandwidth depends on occupancy: 64 registers leave room for 32 warps.
        self._gather = Launch(
            device, gather, programs, columns, state, *size, views, loads, maxnreg=64
        )

    def __call__(
        self, indexes: Indexes, arguments: Arguments, out: list[torch.Tensor] | None
    ) -> list[torch.Tensor]:
        if out is None:
            out = [make() for make in self._outputs]
        scratch = self._scratch()
        io = (scratch, *(indexes[0] or self._table).tensors)
        if self._descent is not None:
            self._descent(indexes[1], scratch, arguments.beta)
        if self._turn is not None:
            self._turn((scratch, *(indexes[1] or self._table).tensors))
        if self._tally is not None:
            self._tally(io)
        if self._given:
            (ids,) = self._device.upload([arguments.ids], [torch.int64])
            self._draw((*io, *out[: self._marks], ids), ids.stride(0))
        else:
            self._draw((*io, *out[: self._marks]), arguments.gamma if self._takes_gamma else 0)
        self._gather((scratch, *out[self._marks :]))
        return out
