"""Hindsight: transitions whose goal is replaced by one that their episode achieved."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from .errors import Key, quote, real
from .reads import Read
from .runtime.arrays import Array, against, as_tensor
from .store.schema import Field, Role, as_key

RELABELLED, GOAL = ("hindsight", "relabelled"), ("hindsight", "goal")
STRATEGIES = ("future", "final", "episode")
COIN_BITS = 24
"""The low bits of an anchor's random word decide whether to relabel, and the others pick a row."""

type Judge = Callable[[torch.Tensor, torch.Tensor], Any]


class Goals(NamedTuple):
    """The constants of a `Hindsight`, which are all that a plan needs."""

    strategy: str
    ratio: float
    goal: Key
    achieved: Key

    @property
    def threshold(self) -> int:
        return round(self.ratio * 2**COIN_BITS)

    def check(self, reads: Mapping[Key, Read], fields: Mapping[Key, Field]) -> Key:
        """The stored key of the achieved goal, or a ValueError if a batch cannot be relabelled."""
        goal, achieved, reward = self.goal, self.achieved, ("reward",)
        for name, key in (("goal", goal), ("achieved", achieved), ("reward", reward)):
            if key not in reads:
                known = ", ".join(map(quote, reads))
                raise ValueError(
                    f"hindsight's {name}: expected a key among {known}, got {quote(key)}"
                )
            read = reads[key]
            if read.shift or read.stack or read.channels_first or fields[read.field].stack:
                raise ValueError(f"hindsight's {name}: {quote(key)} takes no shift or stack")
        for key, read in reads.items():
            if key not in (goal, reward) and read.field in (reads[goal].field, reads[reward].field):
                raise ValueError(f"hindsight would leave {quote(key)} with the old goal or reward")
        wanted, got = (fields[reads[key].field] for key in (goal, achieved))
        if got.role is Role.AGENT:
            raise ValueError(f"hindsight's achieved: expected {quote(achieved)} under 'next'")
        kinds = [(f.shape, reads[k].dtype or f.dtype) for f, k in ((wanted, goal), (got, achieved))]
        if kinds[0] != kinds[1]:
            raise ValueError(
                f"hindsight's achieved: expected the goal's {kinds[0]}, got {kinds[1]}"
            )
        return got.key


@dataclass(frozen=True)
class Hindsight:
    """For `sample_transitions(hindsight=...)`: give transitions a goal that was really achieved.

    Args:
        reward: Takes the batch's `next` achieved goals and the new goals, as tensors on the device,
            and returns a reward for each.
        strategy: The new goal is the one achieved at a row of the same episode: any from `next`
            on ("future"), the last ("final", which draws only from finished episodes), or any but
            the oldest ("episode").
        ratio: The chance that a transition is relabelled.
        goal: The key of the goal.
        achieved: The key of the achieved goal.
        terminated: For tasks that end at the goal: a function like `reward`, whose result replaces
            `terminated` where the goal was replaced.
    """

    reward: Judge
    strategy: Literal["future", "final", "episode"] = "future"
    ratio: float = 0.8
    _: KW_ONLY
    goal: Any = ("obs", "desired_goal")
    achieved: Any = ("obs", "achieved_goal")
    terminated: Judge | None = None

    def __post_init__(self) -> None:
        if not callable(self.reward) or not (self.terminated is None or callable(self.terminated)):
            raise ValueError("reward and terminated: expected functions of (achieved, goal)")
        if self.strategy not in STRATEGIES:
            raise ValueError(f"strategy: expected one of {STRATEGIES}, got {self.strategy!r}")
        object.__setattr__(self, "ratio", real("ratio", self.ratio, 0, 1))
        object.__setattr__(self, "goal", as_key(self.goal))
        object.__setattr__(self, "achieved", as_key(self.achieved))

    def relabel(self, batch: Mapping[Key, Array], gamma: float) -> None:
        """Put the goals that the gather fetched in place, with what follows from them.

        `batch` has the batch's tensors by their keys, or NumPy arrays that stand for them.
        """
        chosen, new, reward = batch[RELABELLED], batch[GOAL], batch["next", "reward"]
        given = as_tensor(batch[("next", *self.achieved)]), as_tensor(new)
        _overlay(chosen, _judged("reward", self.reward, given, reward), reward)
        for key in (self.goal, ("next", *self.goal)):
            if key in batch:
                _overlay(chosen, new, batch[key])
        if self.terminated is not None:
            terminated, truncated = batch["next", "terminated"], batch["next", "truncated"]
            reached = _judged("terminated", self.terminated, given, terminated)
            truncated |= terminated
            _overlay(chosen, reached, terminated)
            truncated &= ~terminated
            bootstrap = batch["bootstrap",]
            _overlay(chosen, as_tensor(~terminated).to(torch.float32) * gamma, bootstrap)


def _judged(name: str, judge: Judge, given: tuple[torch.Tensor, ...], like: Array) -> Array:
    """The judge's result, in the dtype of `like`."""
    result = judge(*given)
    if not (type(result) is type(like) is np.ndarray and result.dtype is like.dtype):
        like = as_tensor(like)
        result = torch.as_tensor(result, dtype=like.dtype, device=like.device)
        result = result.detach() if result.requires_grad else result
    if result.shape != like.shape:
        raise ValueError(
            f"hindsight's {name}: expected a result of shape {tuple(like.shape)}, "
            f"got {tuple(result.shape)}"
        )
    return result


def _overlay(chosen: Array, values: Array, target: Array) -> None:
    """Copy the chosen rows of `values` into `target`."""
    if type(target) is np.ndarray:  # On a small batch, in a fraction of torch's time.
        values = values if type(values) is np.ndarray else values.numpy(force=True)
        mask = chosen if target.ndim == 1 else chosen.repeat(target.size // len(chosen))
        np.putmask(target, mask, values)
    else:
        torch.where(against(as_tensor(chosen), target), as_tensor(values), target, out=target)
