"""Small things that many tests share."""

from collections import Counter

import numpy as np
import torch
from scipy import stats


def numbered(lengths, start=0, finished=True):
    """Steps of one env for `extend`: episodes of these lengths, with `step` counting the rows."""
    total = sum(lengths)
    last = np.isin(np.arange(total), np.cumsum(lengths) - 1)
    last[-1] = finished
    return {"step": np.arange(start, start + total), "is_last": last}


def filled(target, capacity, lengths, finished=True):
    buffer = target.buffer(capacity)
    buffer.extend(numbered(lengths, finished=finished))
    return buffer


def transition(obs, action, then, reward=0.0, terminated=False, truncated=False):
    arrival = {"obs": then, "reward": reward, "terminated": terminated, "truncated": truncated}
    return {"obs": obs, "action": action, "next": arrival}


def distinct(tensor):
    """The set of a tensor's rows."""
    return {tuple(row) if isinstance(row, list) else row for row in tensor.tolist()}


def leaves(batch):
    return dict(batch.items(include_nested=True, leaves_only=True))


def assert_same_bits(batch, reference):
    assert batch.batch_size == reference.batch_size
    got, wanted = leaves(batch), leaves(reference)
    assert got.keys() == wanted.keys()
    for key, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (wanted[key].dtype, wanted[key].shape), key
        assert tensor.is_contiguous(), key
        bits = [t.cpu().reshape(-1).view(torch.uint8) for t in (tensor, wanted[key])]
        assert torch.equal(*bits), key


def snapshot(buffer):
    """Everything that a caller can learn of a buffer, without a draw."""
    stats = buffer.stats()
    envs = buffer.num_envs or 1
    storage = buffer._writer.backend.storage
    ranges = zip(storage.tail.tolist(), storage.head.tolist(), strict=True)
    ids = [pos * envs + env for env, bounds in enumerate(ranges) for pos in range(*bounds)]
    return stats, {key: value.tolist() for key, value in leaves(buffer.read(ids, 1)).items()}


def assert_shares(draws, shares):
    """A chi-square test: `draws`, a list or a tensor, are the keys of `shares` in those ratios."""
    counts = Counter(draws if isinstance(draws, list) else draws.tolist())
    assert counts.keys() == shares.keys()
    expected = np.array(list(shares.values())) / sum(shares.values()) * len(draws)
    assert stats.chisquare([counts[key] for key in shares], expected).pvalue > 1e-4
