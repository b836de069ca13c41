"""Read: one entry of a batch, in terms of the window that was drawn."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

from .errors import LIMIT, Key, integer, quote
from .runtime.dtypes import check_decoded
from .store.schema import Field, as_key


class Read(NamedTuple):
    """An entry of `fields=`: which rows of each window or transition to copy, and how.

    Args:
        field: A stored key. One that has keys nested under it stands for them all.
        offset: Begin at this row of the window,
        length: and take so many rows. By default, all the rest.
        shift: Replace each row by the one so many later in its episode, or earlier if negative.
        stack: Add a dimension with so many consecutive rows of the episode, which end at that row.
        pad: What stands beyond an episode's ends: its nearest row ("edge") or zeros ("zero").
            By default, a short episode is padded as the sample says, and shifts and stacks give
            zeros.
        dtype: Convert to float32, float16 or bfloat16.
        channels_first: Move the field's last dimension to its front: HWC becomes CHW.
    """

    field: Any
    offset: int = 0
    length: int | None = None
    shift: int = 0
    stack: int | None = None
    pad: Literal["edge", "zero"] | None = None
    dtype: torch.dtype | None = None
    channels_first: bool = False


class View(NamedTuple):
    """The rows that one or more reads copy."""

    front: int = 0
    """So many rows of the window are left out at its start,"""
    back: int = 0
    """and so many at its end."""
    shift: int = 0
    stack: int = 0
    """0 is one row, without a dimension for it."""
    edge: bool = False
    """The padding of a short episode repeats its last row, and is not zero."""
    clamp: bool = False
    """Likewise for a shift beyond either end of the episode."""
    origin: int = 0
    """Of a transition's rows: its anchor (0), its `next` (1), or that of a hindsight goal (2)."""

    @property
    def whole(self) -> bool:
        """Whether these are just the rows of the window."""
        return not (self.front or self.back or self.shift or self.stack)

    @property
    def depth(self) -> int:
        return max(self.stack, 1)

    @property
    def earliest(self) -> int:
        """The shift of a stack's first row."""
        return self.shift - self.depth + 1


def check_pad(name: str, pad: Any) -> None:
    if pad not in (None, "edge", "zero"):
        raise ValueError(f"{name}: expected None, 'edge' or 'zero', got {pad!r}")


def view_of(key: Key, read: Read, field: Field, window: int, pad: str | None) -> View:
    """Checks `read`, the entry `key` of a sample with windows of `window` rows."""
    name = f"fields[{quote(key)}]"
    check_pad(f"{name}.pad", read.pad)
    if read.dtype is not None:
        check_decoded(f"{name}.dtype", read.dtype)
    if read.channels_first and len(field.frame) < 2:
        raise ValueError(f"{name}.channels_first: expected an image, got shape {field.frame}")
    front = integer(f"{name}.offset", read.offset, 0, window - 1)
    rest = window - front
    length = rest if read.length is None else integer(f"{name}.length", read.length, 1, rest)
    shift = integer(f"{name}.shift", read.shift, -LIMIT)
    stack = 0 if read.stack is None else integer(f"{name}.stack", read.stack)
    edge = bool(pad) and (read.pad or pad) == "edge"
    clamp = read.pad == "edge" and (shift != 0 or stack > 1)
    if field.stack:
        if shift or stack:
            raise ValueError(f"{quote(key)}: a field with a FrameStack takes no shift or stack")
        stack, clamp = field.stack.frames, field.stack.pad == "edge"
    return View(front, rest - length, shift, stack, edge, clamp)


def under(option: str, key: Key, stored: Mapping[Key, Any]) -> list[Key]:
    """The stored keys that `key` stands for."""
    named = [other for other in stored if other[: len(key)] == key]
    if not named:
        known = ", ".join(map(quote, stored))
        raise ValueError(f"{option}: expected a field among {known}, got {quote(key)}")
    return named


type Entries = tuple[tuple[Any, Any], ...]
"""A dict's items, which can key a cache."""


def expand(stored: Mapping[Key, Any], fields: Entries | None, shift: Entries) -> dict[Key, Read]:
    """A Read of one stored key for each tensor of the batch. A longer key overrides a shorter."""
    reads = {key: Read(key) for key in stored} if fields is None else {}
    for key, entry in sorted(((as_key(k), v) for k, v in fields or ()), key=lambda x: len(x[0])):
        read = Read(*entry)
        source = as_key(read.field)
        for leaf in under("fields", source, stored):
            reads[key + leaf[len(source) :]] = read._replace(field=leaf)
    for key, rows in sorted((as_key(k), integer(f"shift[{k!r}]", n, -LIMIT)) for k, n in shift):
        for leaf in under("shift", key, reads):
            reads[leaf] = reads[leaf]._replace(shift=rows)
    return reads
