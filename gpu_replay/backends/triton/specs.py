"""What the kernels are specialized on. Sizes and lengths stay out, so they cause no recompiling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from ...codecs import Narrow, OneHot, Quantize
from ...reads import View
from ...runtime.device import ALIGNMENT
from ...sampling.recipes import Fetch
from ...store.anchors import EPOCHS, ONLINE, ORDERED, PRIORITIZED, RECENT, Anchors
from ...store.schema import Field
from .launch import THREADS

MAX_GROUPS = 32


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def blocks(n: int, size: int) -> int:
    return -(-n // size)


@dataclass(frozen=True)
class Tile:
    """The rows and columns that one program moves, of rows with `width` elements."""

    width: int
    rows: int
    columns: int
    across: int
    """Programs side by side in a row."""

    @classmethod
    def of(cls, width: int, narrow: int, wide: int, dense: bool = True) -> Self:
        """`narrow` and `wide` are the smaller and the larger element size of the two sides."""
        vector = math.gcd(width, ALIGNMENT // narrow) if dense else 1
        # A thread gets about 32 bytes of the wide side, as at least one vector and at most four.
        per_thread = min(max(32 // wide, vector), 4 * vector)
        elements = THREADS * per_thread
        columns = min(power_of_two(width), elements)
        rows = min(elements // columns, 2 * THREADS)
        return cls(width, rows, columns, blocks(width, columns))

    def programs(self, rows: int) -> int:
        return blocks(rows, self.rows) * self.across


@dataclass(frozen=True)
class Codec:
    """A field's codec as plain numbers. Those of the other codecs are 0."""

    bits: int = 0
    noise: bool = False
    step: float = 0.0
    origin: float = 0.0
    gain: float = 0.0
    bias: float = 0.0
    low: float = 0.0
    high: float = 0.0
    limit: float = 0.0
    """Of a `Narrow`."""
    classes: int = 0
    """Of a `OneHot`."""

    @classmethod
    def of(cls, field: Field | None) -> Self:
        codec = field and field.codec
        if isinstance(codec, Quantize):
            numbers = (codec.step, codec.origin, codec.gain, codec.bias, *codec.bounds)
            return cls(codec.bits, codec.noise, *numbers)
        if isinstance(codec, Narrow):
            return cls(limit=codec.limit)
        return cls(classes=field.shape[-1]) if field and isinstance(codec, OneHot) else cls()


@dataclass(frozen=True)
class Source:
    """An input tensor: its place in `io`, and where each element of a row lies."""

    index: int
    dims: tuple[tuple[int, int, int], ...]
    """Element `i` lies at the sum of `i // inner % size * stride` over these triples."""
    dense: bool
    codec: Codec
    """What is still to be applied to it."""

    @classmethod
    def of(cls, index: int, tensor: torch.Tensor, rank: int, codec: Codec) -> Self:
        """`rank` counts the leading dimensions, whose strides are run-time arguments."""
        dims: list[tuple[int, int, int]] = []
        inner = 1
        for size, stride in zip(
            tensor.shape[rank:][::-1], tensor.stride()[rank:][::-1], strict=True
        ):
            if size > 1 and dims and stride == dims[-1][1] * dims[-1][2]:
                dims[-1] = (dims[-1][0], dims[-1][1] * size, dims[-1][2])
            elif size > 1:
                dims.append((inner, size, stride))
            inner *= size
        dense = dims in ([], [(1, inner, 1)])
        return cls(index, () if dense else tuple(dims), dense, codec)


@dataclass(frozen=True)
class Flags:
    """The places in `io` of a write's flags and mask; -1 for one that it lacks."""

    first: int = -1
    last: int = -1
    terminal: int = -1
    mask: int = -1
    ids: int = -1
    """An update's ids, which act as its mask where they are negative."""


@dataclass(frozen=True)
class Check:
    """A source whose values the device must judge: by its codec, or else as a flag."""

    source: Source
    tile: Tile
    lacks: int
    """Steps fewer than the write has."""
    only_at: int
    """A flag of a whole episode may be true only in its first (0) or its last (1) row; else -1."""
    vectors: int = 1
    """A row has so many one-hot vectors, and each is a row of the tile."""
    slack: float = 0.0


@dataclass(frozen=True)
class Pair:
    """A `forms.Link`."""

    before: Source
    after: Source
    width: int
    """Of one frame."""
    columns: int
    classes: int
    frames: int
    edge: bool


@dataclass(frozen=True)
class Store:
    """A `forms.Put`. Without a source, the source's index is -1."""

    source: Source
    tile: Tile
    target: int
    front: int
    back: int
    blank: int
    skip: int
    """The elements of the source before its newest frame."""


@dataclass(frozen=True)
class Plane:
    """A `reads.View`, and where its slots lie in the scratch.

    An anchor has `(length - cut) * depth` of them, and the planes before this one have
    `length * depths - cuts` per anchor.
    """

    front: int
    cut: int
    earliest: int
    depth: int
    edge: bool
    clamp: bool
    origin: int
    depths: int
    cuts: int

    @classmethod
    def of(cls, views: Sequence[View]) -> tuple[Self, ...]:
        planes, depths, cuts = [], 0, 0
        for view in views:
            cut, rest = view.front + view.back, (view.earliest, view.depth, view.edge, view.clamp)
            planes.append(cls(view.front, cut, *rest, view.origin, depths, cuts))
            depths, cuts = depths + view.depth, cuts + cut * view.depth
        return tuple(planes)

    def rows(self, count: int, length: int) -> int:
        return count * (length - self.cut) * self.depth


@dataclass(frozen=True)
class Load:
    """A `recipes.Fetch`."""

    plane: Plane
    tile: Tile
    codec: Codec
    width: int
    channels: int

    @classmethod
    def of(cls, plane: Plane, fetch: Fetch) -> Self:
        field, channels = fetch.column.field, fetch.channels
        codec, sizes = Codec.of(field), sorted((field.stored.itemsize, fetch.dtype.itemsize))
        if channels or codec.classes:  # Only the stores can be vectors.
            sizes[0] = fetch.dtype.itemsize
        tile = Tile.of(field.width // max(channels, 1), sizes[0], sizes[1])
        return cls(plane, tile, codec, field.width, channels)


@dataclass(frozen=True)
class Draw:
    """`Anchors` without its length, and how the envs are searched."""

    inside: bool
    padded: bool
    behind: int
    ahead: int
    per_episode: bool
    whole: bool
    given: bool
    queued: bool
    weighted: bool
    recent: bool
    online: bool
    ordered: bool
    epochs: bool
    replace: bool
    groups: int
    """The envs fall into so many groups, a power of two, which a draw compares all at once."""
    tallied: bool
    """Groups have more than one env, so `tally` has run first."""

    @classmethod
    def of(cls, anchors: Anchors, num_envs: int, replace: bool = True) -> Self:
        searched = not anchors.given and anchors.by != PRIORITIZED
        groups = min(power_of_two(num_envs), MAX_GROUPS) if searched else 1
        tallied = searched and num_envs > groups
        by = [anchors.by == name for name in (PRIORITIZED, RECENT, ONLINE, ORDERED, EPOCHS)]
        shape = (anchors.inside, anchors.padded, anchors.behind, anchors.ahead, anchors.per_episode)
        source = (anchors.whole, anchors.given, anchors.rule is not None)
        options: tuple[Any, ...] = (*shape, *source, *by, replace, groups, tallied)
        return cls(*options)
