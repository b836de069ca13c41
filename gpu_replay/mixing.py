"""Mixture: one batch from several buffers, at a fixed ratio."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch.autograd.graph import increment_version

from .backends.portable.tree import importance
from .buffer import ReplayBuffer, Steps
from .errors import Key, integer, quote
from .runtime.arrays import Torch
from .runtime.device import untraced
from .runtime.memory import Recycler
from .sampling.batches import Batch
from .sampling.reader import MAX_PLANS
from .sampling.recipes import WEIGHT, Arguments, Request
from .source import Source
from .store.anchors import Anchors
from .store.schema import accept_ids

_FOREIGN = 2**62
"""An id that is never live. Unlike -1, it has its values checked."""


class _Plan(NamedTuple):
    batch: Batch
    keys: list[Key]
    axis: int
    parts: list[tuple[int, int, int, list[int]]]
    """A buffer's number, where its share starts, its size, and the order of its tensors."""
    anchors: dict[int, Anchors]


class Mixture(Source):
    """Samples buffers with like fields, each straight into its share of one batch.

    The shares follow the order of `buffers`, and are `ratio` rounded by largest remainder. A
    batch's ids are the mixture's own: pass them to its `update` and `update_priorities`.
    `Prioritized` weights correct each share to uniform draws from its buffer.
    """

    def __init__(self, buffers: Sequence[ReplayBuffer], ratio: Sequence[float]) -> None:
        if len(ratio) != len(buffers) or not (0 < sum(ratio) < math.inf and min(ratio) >= 0):
            raise ValueError(f"ratio: expected a share of 0 or more for each buffer, got {ratio!r}")
        if len(devices := {buffer.device for buffer in buffers}) > 1:
            raise ValueError(f"buffers: expected them on one device, got {devices}")
        self.buffers, self.ratio = tuple(buffers), tuple(map(float, ratio))
        self._plans: dict[Any, _Plan] = {}
        self._recyclers: dict[Key, Recycler] = defaultdict(lambda: Recycler(buffers[0].device))

    def __reduce__(self) -> tuple[Any, ...]:
        return Mixture, (self.buffers, self.ratio)

    def shares(self, batch_size: int) -> list[int]:
        """How much of a batch each buffer gives."""
        total = sum(map(Fraction, self.ratio))
        exact = [Fraction(share) * batch_size / total for share in self.ratio]
        counts = [math.floor(share) for share in exact]
        by_remainder = sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])
        return [n + (i in by_remainder[: batch_size - sum(counts)]) for i, n in enumerate(counts)]

    def update(self, ids: Any, values: Steps) -> None:
        """`ReplayBuffer.update`, in the buffer that each row came from."""
        for buffer, own in self._route(ids):
            buffer.update(own, values)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """`ReplayBuffer.update_priorities`, in the buffer that each row came from."""
        for buffer, own in self._route(ids):
            buffer.update_priorities(own, priorities)

    def _route(self, ids: Any) -> Iterator[tuple[ReplayBuffer, Any]]:
        count, device = len(self.buffers), self.buffers[0]._device
        ids = accept_ids(ids, device.torch if device.remote else None)
        for i, buffer in enumerate(self.buffers):
            if self.ratio[i] and buffer._writer.fields:
                yield buffer, ids // count + ((ids % count != i) & (ids >= 0)) * _FOREIGN

    @untraced
    def _sample(
        self, request: Request, batch_size: int, arguments: Arguments, out: Any
    ) -> TensorDict:
        batch, keys, axis, parts, anchors = self._plan(request, integer("batch_size", batch_size))
        beta = None if arguments.beta is None else self.buffers[0]._reader.beta(arguments.beta)
        if out is None:
            specs = zip(keys, batch.specs, strict=True)
            tensors = [self._recyclers[key].empty(*spec) for key, spec in specs]
        else:
            tensors = batch.unwrap(out)
            increment_version(tensors)
        with torch.inference_mode(tensors[0].is_inference()):
            for i, start, count, order in parts:
                share = [tensors[n].narrow(axis, start, count) for n in order]
                reader = self.buffers[i]._reader
                reader.fill(request, count, arguments._replace(beta=None), share)
                share[0].mul_(len(self.buffers)).add_(i).clamp_(min=-1)
                if beta is not None:  # How much likelier each draw was than a uniform one.
                    weights = tensors[keys.index(WEIGHT)]
                    weights.narrow(axis, start, count).mul_(reader.population(anchors[i]))
            if beta is not None:
                weights.copy_(importance(Torch, weights, beta))
        return batch.finish(tensors, arguments, out)

    def _plan(self, request: Request, batch_size: int) -> _Plan:
        fields = [field for buffer in self.buffers for field in buffer._writer.fields.values()]
        identity = (request, batch_size, *fields)  # A resize can replace a field by a wider one.
        if identity in self._plans:
            return self._plans[identity]
        counts = self.shares(batch_size)
        recipes = {i: b._reader.prepare(request) for i, b in enumerate(self.buffers) if counts[i]}
        first = recipes[min(recipes)]
        outputs = first.outputs(batch_size)
        keys, parts = [output.key for output in outputs], []
        for i, recipe in recipes.items():
            own = recipe.outputs(batch_size)
            if odd := sorted({output.key for output in set(own) ^ set(outputs)}):
                names = ", ".join(map(quote, odd))
                raise ValueError(f"{names}: expected the same shape and dtype in every buffer")
            parts.append((i, sum(counts[:i]), counts[i], [keys.index(o.key) for o in own]))
        if len(self._plans) >= MAX_PLANS:
            self._plans.clear()
        batch = Batch(outputs, self.buffers[0].device)
        anchors = {i: recipe.anchors for i, recipe in recipes.items()}
        plan = self._plans[identity] = _Plan(batch, keys, int(first.time_major), parts, anchors)
        return plan
