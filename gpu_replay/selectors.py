"""Selectors: what `by=` takes. They are immutable values, and the buffer owns their state."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from .errors import real
from .store import anchors

type Choice = tuple[str, float]
"""A selector as constants: its name, and the one number of it that a plan depends on."""

UNIFORM: Choice = (anchors.UNIFORM, 0.0)


class Selector:
    name: ClassVar[str]

    def choice(self) -> Choice:
        return self.name, 0.0


@dataclass(frozen=True)
class PerEpisode(Selector):
    """Draw an eligible episode uniformly, then a start in it uniformly."""

    name = anchors.PER_EPISODE


@dataclass(frozen=True)
class Prioritized(Selector):
    """Draw in proportion to `priority**alpha`, and add importance weights to the batch.

    A window has the priority of its first row after any burn-in. A new row gets the highest
    priority so far, which begins at 1. A row of priority 0 is never drawn. `weight` is `P**-beta`
    over the batch's largest. A buffer has one `alpha`. `beta` may change on every call; under a
    CUDA graph, make it a tensor on the device and change that in place.
    """

    name = anchors.PRIORITIZED
    alpha: float = 0.6
    beta: float | torch.Tensor = 0.4

    def __post_init__(self) -> None:
        real("alpha", self.alpha, 0, 100)
        if not isinstance(self.beta, torch.Tensor):
            real("beta", self.beta, 0, 100)
        elif self.beta.numel() != 1:
            raise ValueError(f"beta: expected one number, got shape {tuple(self.beta.shape)}")

    def choice(self) -> Choice:
        return self.name, float(self.alpha)


@dataclass(frozen=True)
class Recent(Selector):
    """A window is half as likely for every `half_life` newer ones that its env has."""

    name = anchors.RECENT
    half_life: float

    def __post_init__(self) -> None:
        real("half_life", self.half_life, 1e-3, 1e12)

    def choice(self) -> Choice:
        return self.name, math.log(2) / float(self.half_life)


@dataclass(frozen=True)
class Online(Selector):
    """DreamerV3's online queue: a batch begins with new windows, and the rest of it is uniform.

    Each env's rows are cut into windows that do not overlap, and each of those is served once,
    oldest first. If more are waiting than a batch holds, the envs share it by how many each has.
    """

    name = anchors.ONLINE


@dataclass(frozen=True)
class Epochs(Selector):
    """Every valid window once in a random order, then again in another, and so on.

    Batches are always full, so one may span two epochs. Adding or evicting rows starts a new epoch.
    """

    name = anchors.EPOCHS


@dataclass(frozen=True)
class Ordered(Selector):
    """Every valid window once, env by env and oldest first.

    The last batch of a pass is padded, with `valid` false, and the next call starts over.
    """

    name = anchors.ORDERED


def choice_of(by: object) -> Choice:
    if by is None:
        return UNIFORM
    if not isinstance(by, Selector):
        raise ValueError(f"by: expected None or a selector such as PerEpisode(), got {by!r}")
    return by.choice()
