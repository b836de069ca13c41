"""Words of the random stream, and what is made of them."""

from collections.abc import Iterator

import numpy as np
import torch

from ...runtime.arrays import Array, Namespace, as_tensor
from ...runtime.device import Device
from ..rng import GOLDEN, POSITIVE, hashed, mix

_AHEAD = 1 << 14


class Words:
    def __init__(self, device: Device, state: torch.Tensor) -> None:
        self._device = device
        self._state = device.view(state)
        self._start, self._block = 0, np.empty(0, np.int64)

    def peek(self, count: int) -> Array:
        """The next `count` words, as non-negative int64."""
        if self._device.remote:
            return self._hash(count)
        # Hashing costs a dozen operations however few the words, so the host works ahead.
        offset = self._state.item(1) - self._start
        if not 0 <= offset <= len(self._block) - count:
            self._start, self._block = self._state.item(1), self._hash(max(count, _AHEAD))
            offset = 0
        return self._block[offset : offset + count]

    def advance(self, count: Array) -> None:
        if self._device.remote:
            self._state[1:].add_(count)
        else:
            self._state[1] = self._state.item(1) + count

    def _hash(self, count: int) -> Array:
        key, counter = self._state[:1], self._state[1:]
        return hashed(key, self._device.xp.arange(count) + counter) & POSITIVE


def shuffled(xp: Namespace, x: Array, total: Array, keys: Array) -> Array:
    """Where random permutations of `range(total)` take `x`.

    `keys` has a row of words for each round: one word, or one for each `x`. This is the
    swap-or-not shuffle: a round pairs x with `key - x`, and a coin per pair swaps them. It needs
    no retries, and no memory that grows with `total`.
    """
    sign, golden = xp.number(63), xp.number(GOLDEN)
    for key, pivot in zip(keys, keys % total, strict=True):
        partner = pivot - x
        partner += (partner >> sign) & total
        coin = xp.maximum(x, partner)
        coin *= golden
        coin += key
        x = x + ((partner - x) & (mix(coin, 2) >> sign))
    return x


class Noise:
    """Uniform int16 values for a batch, all seeded by one word of the stream."""

    def __init__(self, seed: Array) -> None:
        self._start = as_tensor(seed)

    def chunks(self, size: int, count: int) -> Iterator[torch.Tensor]:
        """`count` times one float32 vector of `size` new values. Any three are independent.

        Hashing takes a dozen passes, so only two vectors are hashed. Each later chunk adds the
        second, at an offset of its own, to the first.
        """
        first = self._hash(size)
        chunk = first.float()
        yield chunk
        second, total = self._hash(size + count), torch.empty_like(first)
        for offset in range(1, count):
            yield chunk.copy_(torch.add(first, second[offset : offset + size], out=total))

    def _hash(self, size: int) -> torch.Tensor:
        """In torch even on the host, where its threads share the work."""
        steps = torch.arange(-(-size // 4) + 1, device=self._start.device)
        words = steps.mul_(GOLDEN).add_(self._start)
        self._start = words[-1:].clone()
        return mix(words[:-1]).view(torch.int16)[:size]
