"""The random stream: word `i` is splitmix64's hash of a key and `i`, so its state is a counter.

A draw takes a word per anchor, a second one each for `PerEpisode` and `Recent`, another each for a
hindsight goal, and a last one that seeds its noise and shares out `Online`'s batch. Without
replacement, `ROUNDS` words key a shuffle in place of the anchors' words. A `read` takes none,
unless it needs noise. Epoch `e` takes its keys from word `-1 - e`, which no draw reaches.
"""

import numpy as np

from ..runtime.arrays import Array
from ..sampling.recipes import Recipe
from ..store.anchors import RECENT

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64
POSITIVE = 2**63 - 1
ROUNDS = 40
SPREAD = 0xD1342543DE82EF95 - 2**64
"""Multiplying by this gives a sum tree's next level a new word. It passes the spectral test."""
UNIT = 2.0**-63 * (1 - 2.0**-52)
"""Scales a word to below 1."""
RECENT_SCALE = 2**20
"""`Recent` compares the envs' total weights as integers, with this for a weight of 1."""


def mix(x: Array, steps: int = 3) -> Array:
    """splitmix64's finalizer, in place on an int64 array. Two steps already settle the sign."""
    for shift, factor in ((30, MIX_1), (27, MIX_2), (31, None))[:steps]:
        high = x >> shift
        high &= 2 ** (64 - shift) - 1  # Turns the signed shift into a logical one.
        x ^= high
        if factor:
            x *= factor
    return x


def words_used(recipe: Recipe, batch_size: int) -> int:
    anchors = recipe.anchors
    if anchors.given:
        return int(recipe.noisy)
    if not recipe.replace:
        return ROUNDS + 1
    second = anchors.by == RECENT or (anchors.per_episode and not anchors.whole)
    return batch_size * (1 + second + bool(recipe.goals)) + 1


def hashed(key: Array, index: Array) -> Array:
    return mix(index * GOLDEN + key)


def key_of(seed: int) -> int:
    signed = (seed + 2**63) % 2**64 - 2**63
    return int(mix(np.array([signed], np.int64) + GOLDEN)[0])
