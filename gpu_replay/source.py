"""Source: the sampling calls, which turn their options into a request."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np
from tensordict import TensorDict

from .reads import Entries, Read
from .recipes import Request
from .selectors import PerEpisode, is_per_episode

Pad = Literal["edge", "zero"] | None
Shift = Mapping[Any, int] | None
Fields = Mapping[Any, Any] | Collection[Any] | None
"""Stored keys, or a dict from keys of the batch to stored keys or `Read`s. None is all fields."""

_REAL = (float, int, np.floating)


class Source(abc.ABC):
    """What can be sampled: a buffer, or several."""

    def sample(
        self,
        batch_size: int,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: Pad = None,
        shift: Shift = None,
        fields: Fields = None,
        time_major: bool = False,
        by: PerEpisode | None = None,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """Windows of `length` consecutive rows of one env, uniform over all valid windows.

        The batch has the fields, `id`, `valid`, `is_first`, `is_last` and `is_terminal`.

        Args:
            cross_episodes: Let windows run over the end of an episode.
            pad: Count a whole, finished episode that is too short as one window, filled up with
                its last row ("edge") or with zeros ("zero").
            shift: Read these fields so many rows later, or earlier if negative. Beyond the ends of
                a row's episode they are zero.
            fields: What the batch holds in place of all fields. If reads differ in length, the
                TensorDict's batch size ends before the time dimension.
            time_major: Return `[length, batch_size]`.
            by: `PerEpisode()` makes episodes equally likely, not windows.
            out: An earlier batch of the same call, to overwrite and return.

        Raises:
            NotEnoughData: There is no valid window.
        """
        options = window_options(length, cross_episodes, pad, shift, fields, time_major, by)
        return self._sample(("sample", *options), batch_size, 0.0, out)

    def sample_transitions(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        by: PerEpisode | None = None,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """Uniform transitions, in the form that `add_transition` takes.

        `next` is k <= `n_step` rows on, cut at the episode's end or the newest row. Its `reward`
        is the discounted sum. `bootstrap` is `gamma**k`, or 0 if that row is terminal.

        Raises:
            NotEnoughData: No episode has two live rows.
        """
        if not (isinstance(gamma, _REAL) and 0 <= gamma <= 1):
            raise ValueError(f"gamma: expected a number from 0 to 1, got {gamma!r}")
        request = ("sample_transitions", n_step, is_per_episode(by))
        return self._sample(request, batch_size, float(gamma), out)

    def sample_episodes(
        self,
        batch_size: int,
        max_length: int,
        *,
        replace: bool = True,
        fields: Fields = None,
        time_major: bool = False,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """Whole, finished episodes, uniformly, padded with zeros to `max_length` rows.

        Raises:
            NotEnoughData: There is none or, without `replace`, fewer than `batch_size`.
            ValueError: An episode is longer than `max_length`.
        """
        request = ("sample_episodes", max_length, replace, _reads(fields), time_major)
        return self._sample(request, batch_size, 0.0, out)

    @abc.abstractmethod
    def _sample(self, request: Request, batch_size: int, argument: Any, out: Any) -> TensorDict:
        """`argument` is the one option that may change freely: gamma, or the ids to read."""


def window_options(
    length: int,
    cross_episodes: bool,
    pad: Pad,
    shift: Shift,
    fields: Fields,
    time_major: bool,
    by: PerEpisode | None,
) -> Request:
    reads = (_shifts(shift), _reads(fields))
    return (length, cross_episodes, pad, *reads, time_major, is_per_episode(by))


def _shifts(shift: Shift) -> Entries:
    if shift is None:
        return ()
    if not isinstance(shift, (dict, Mapping)):
        raise ValueError(f"shift: expected a dict such as {{'action': -1}}, got {shift!r}")
    return tuple(shift.items())


def _reads(fields: Fields) -> Entries | None:
    if fields is None:
        return None
    if isinstance(fields, (list, tuple, set)) and not isinstance(fields, Read):
        return tuple([(key, Read(key)) for key in fields])
    if not isinstance(fields, (dict, Mapping)):
        raise ValueError(f"fields: expected a list of keys or a dict of reads, got {fields!r}")
    return tuple([(k, v if isinstance(v, Read) else Read(v)) for k, v in fields.items()])
