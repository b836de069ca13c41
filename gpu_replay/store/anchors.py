"""Which rows a batch may start at."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from .episodes import NEVER, TABLE, Rule

# How anchors are drawn. Checkpoints hold these names, and those of the fields of `Anchors`.
UNIFORM = "uniform"
PER_EPISODE = "PerEpisode"
PRIORITIZED = "Prioritized"
RECENT = "Recent"
ONLINE = "Online"
EPOCHS = "Epochs"
ORDERED = "Ordered"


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
    by: str = UNIFORM
    whole: bool = False
    """Anchors are the first rows of whole, finished episodes, which must fit in `length` rows."""
    given: bool = False
    """The caller names the anchors by id."""
    stride: int = 1
    """The rows from one of `Online`'s new windows to the next."""

    @classmethod
    def episodes(cls, max_length: int) -> Self:
        """An episode is whole and finished if one could read on from it without limit."""
        return cls(max_length, True, True, NEVER, NEVER, PER_EPISODE, whole=True)

    @cached_property
    def per_episode(self) -> bool:
        return self.by == PER_EPISODE

    @cached_property
    def uniform(self) -> Self:
        """The same starts, all equally likely."""
        return replace(self, by=UNIFORM, stride=1)

    @cached_property
    def span(self) -> int:
        """The rows of an unpadded window that lie in its anchor's episode."""
        return self.length if self.inside else 1

    @cached_property
    def rule(self) -> Rule | None:
        """The queue to draw from. None for given ids, a sum tree, or a range of positions."""
        reach = self.span - 1
        if self.per_episode:
            return TABLE if self.padded else Rule(reach, NEVER, reach)
        if self.given or self.by == PRIORITIZED or not reach:
            return None
        return Rule(0 if self.padded else reach, reach + 1, reach)

    @cached_property
    def turn_rule(self) -> Rule | None:
        """The queue of the windows that `Online` and `Ordered` hand out in turn."""
        return self.rule and self.rule._replace(period=self.stride)
