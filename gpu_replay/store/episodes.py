"""The episode table and the start queues. Both are a `Queue`; they differ in their `Rule`."""

from typing import NamedTuple

import torch

from ..runtime.arrays import Array, Namespace
from ..runtime.device import Device

# The bits of a row's flags.
FIRST, LAST, TERMINAL = 1, 2, 4

# The bits of an env's `closed` cursor. With either, its next row starts an episode.
FINISHED = 1
"""The newest row is a last row."""
BROKEN = 2
"""The next row cannot follow on: the device refused a write, or the env was loaded or emptied."""

MASK = 2**31 - 1
NEVER = 2**62


class Rule(NamedTuple):
    """Which rows push a start, by their age: the number of earlier rows in their episode."""

    at: int
    """A row of exactly this age pushes,"""
    onward: int
    """and so does one at least this old."""
    reach: int
    """The start lies this many rows back, or at the episode's first row if that is nearer."""
    period: int = 1
    """Of those rows, only each episode's every `period`-th pushes."""

    def pushes(self, xp: Namespace, age: Array) -> Array:
        at = xp.number(self.at)
        if self.period > 1:
            return self._replace(period=1).pushes(xp, age) & ((age + 1) % self.period == 0)
        if self.onward == NEVER:
            return age == at
        if self.onward == self.at + 1:
            return age >= at
        return (age == at) | (age >= self.onward)


TABLE = Rule(0, NEVER, 0)
"""Every episode pushes its first row."""


class Index:
    """What is derived from the rows to draw from them. It can be dropped, and built again."""

    tensors: tuple[torch.Tensor, ...]
    captured = False
    """A CUDA graph reads it, so it must stay."""
    used = 0


class Queue(Index):
    """Per env, a ring of start positions in time order, and per row a count of pushes so far.

    Nothing is ever popped: the count at the oldest usable row says where the live starts begin.
    A row pushes at most once, so a ring as long as the env's cannot overflow.
    """

    ROW_BYTES = 12

    def __init__(self, device: Device, rule: Rule, num_envs: int, size: int) -> None:
        self.rule = rule
        slots = num_envs * size + 1
        entries = device.zeros((slots,), torch.int64)
        through = device.zeros((slots,), torch.int32)
        # Kernels read the rule from memory, so that one compiled kernel serves every length.
        header = device.zeros((len(rule) + num_envs,), torch.int64)
        for i, number in enumerate(rule):
            header[i].fill_(number)
        self.tensors = (entries, through, header)
        self.entries = device.view(entries)
        """Push number n of an env, counted from 0, is in its slot `n % size`."""
        self.through = device.view(through)
        """Per slot, the env's pushes up to and including that row, `& MASK`."""
        self.counts = header[len(rule) :]
        """Per env, all its pushes."""
        self.pushed = device.view(self.counts)
