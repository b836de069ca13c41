"""Source: the sampling calls, which turn their options into a request."""

import abc
from collections.abc import Collection, Mapping
from typing import Any, Literal

from tensordict import TensorDict

from .errors import real
from .hindsight import Hindsight
from .reads import Entries, Read
from .sampling.recipes import Arguments, Request
from .selectors import Prioritized, Selector, choice_of

type Pad = Literal["edge", "zero"] | None
type Shift = Mapping[Any, int] | None
type Fields = Mapping[Any, Any] | Collection[Any] | None
"""Stored keys, or a dict from keys of the batch to stored keys or `Read`s. None is all fields."""

_NONE = Arguments()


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
        burn_in: int = 0,
        time_major: bool = False,
        by: Selector | None = None,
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
            burn_in: Put so many earlier rows of the episode before each window. Before the
                episode's first row they are zero padding.
            time_major: Return `[length, batch_size]`.
            by: A selector, such as `Prioritized()`, in place of uniform draws.
            out: An earlier batch of the same call, to overwrite and return.

        Raises:
            NotEnoughData: There is no valid window.
        """
        reads = window_options(length, cross_episodes, pad, shift, fields, burn_in, time_major, by)
        arguments = Arguments(0.0, by.beta) if isinstance(by, Prioritized) else _NONE
        return self._sample(("sample", *reads), batch_size, arguments, out)

    def sample_transitions(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        fields: Fields = None,
        hindsight: Hindsight | None = None,
        with_steps: bool = False,
        by: Selector | None = None,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """Uniform transitions, in the form that `add_transition` takes.

        `next` is k <= `n_step` rows on, cut at the episode's end or the newest row. Its `reward`
        is the discounted sum. `bootstrap` is `gamma**k`, or 0 if that row is terminal.

        Args:
            fields: What the batch holds in place of all fields. Each entry stands on the levels
                of its field, and a stack or a shift also under `next`, as seen from that row.
            hindsight: Replace goals by ones that were achieved.
            with_steps: Add k to the batch, as `steps`.
            by: A selector, such as `Prioritized()`, in place of uniform draws.

        Raises:
            NotEnoughData: No episode has two live rows.
        """
        gamma, goals = real("gamma", gamma, 0, 1), None
        if hindsight is not None:
            if not isinstance(hindsight, Hindsight):
                raise ValueError(f"hindsight: expected None or a Hindsight, got {hindsight!r}")
            goals = (hindsight.strategy, hindsight.ratio, hindsight.goal, hindsight.achieved)
        request = ("sample_transitions", n_step, _reads(fields), goals, with_steps, choice_of(by))
        beta = by.beta if isinstance(by, Prioritized) else None
        return self._sample(request, batch_size, Arguments(gamma, beta, None, hindsight), out)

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
        return self._sample(request, batch_size, _NONE, out)

    @abc.abstractmethod
    def _sample(
        self, request: Request, batch_size: int, arguments: Arguments, out: Any
    ) -> TensorDict:
        """Run the plan for `request`."""


def window_options(
    length: int,
    cross_episodes: bool,
    pad: Pad,
    shift: Shift,
    fields: Fields,
    burn_in: int,
    time_major: bool,
    by: Selector | None,
) -> Request:
    reads = (_shifts(shift), _reads(fields))
    return (length, cross_episodes, pad, *reads, burn_in, time_major, choice_of(by))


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
