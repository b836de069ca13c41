"""Which rows a batch may start at, and how they are drawn."""

from dataclasses import dataclass
from functools import cached_property

from .episodes import NEVER, TABLE, Rule


@dataclass(frozen=True)
class PerEpisode:
    """Draw an eligible episode uniformly, then a start in it uniformly."""


def is_per_episode(by: object) -> bool:
    if by is not None and not isinstance(by, PerEpisode):
        raise ValueError(f"by: expected None or PerEpisode(), got {by!r}")
    return by is not None


@dataclass(frozen=True)
class Anchors:
    """The valid starts of one kind of sample. The options of several calls map to one kind."""

    length: int
    """This many rows, from the anchor on, must be live,"""
    inside: bool = True
    """and in one episode,"""
    padded: bool = False
    """unless they are all of a finished episode."""
    behind: int = 0
    """So many rows before the window are read too, as far as they are in the same episode."""
    ahead: int = 0
    """Likewise after the window."""
    per_episode: bool = False
    whole: bool = False
    """Anchors are the first rows of whole, finished episodes, which must fit in `length` rows."""
    given: bool = False
    """The caller names the anchors by id."""

    @classmethod
    def episodes(cls, max_length: int) -> "Anchors":
        """An episode is whole and finished if one could read on from it without limit."""
        return cls(max_length, True, True, NEVER, NEVER, per_episode=True, whole=True)

    @cached_property
    def span(self) -> int:
        """The rows of an unpadded window that lie in its anchor's episode."""
        return self.length if self.inside else 1

    @cached_property
    def rule(self) -> Rule | None:
        """The queue to draw from. None if the anchors are given, or are a range of positions."""
        reach = self.span - 1
        if self.per_episode:
            return TABLE if self.padded else Rule(reach, NEVER, reach)
        if self.given or not reach:
            return None
        return Rule(0 if self.padded else reach, reach + 1, reach)
