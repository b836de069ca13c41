"""Odd sizes, dtypes and strides, against plain torch or the NumPy backend's bits."""

import numpy as np
import pytest
import torch

from gpu_replay import PerEpisode, Quantize
from gpu_replay.runtime.dtypes import SUPPORTED, carried

from .helpers import assert_same_bits, distinct, numbered, transition
from .targets import DEFERRED, NUMPY

DTYPES = sorted(SUPPORTED, key=str)


def random_bits(shape, dtype):
    high = 2 if dtype == torch.bool else 256
    data = torch.randint(high, (*shape, dtype.itemsize), generator=torch.Generator().manual_seed(0))
    return data.byte().view(dtype).reshape(shape)


def same_bits(a, b):
    return a.shape == b.shape and len({carried(x.cpu()).numpy().tobytes() for x in (a, b)}) == 1


@pytest.mark.parametrize("source", ["host", "device"])
def test_every_dtype_and_odd_shape_keeps_its_bits(target, source):
    shapes = [(), (1,), (3,), (17,), (2, 0), (5, 7, 3), (2049,)]
    fields = {
        str(dtype): random_bits((5, *shapes[i % len(shapes)]), dtype)
        for i, dtype in enumerate(DTYPES)
    }
    fields["bfloat16 again"] = random_bits((5, 300), torch.bfloat16)
    place = target.put if source == "device" else dict
    buffer = target.buffer(8)
    buffer.add_episode(place(fields))
    buffer.update([0, 1], place({key: value[:2] for key, value in fields.items()}))
    batch = buffer.sample(2, 6, pad="zero")
    for key, value in fields.items():
        assert batch[key].dtype == value.dtype
        assert same_bits(batch[key][1, :5], value), key
        assert same_bits(batch[key][1, 5:], torch.zeros_like(value[:1])), key

    flags = {key: np.zeros(4, bool) for key in ("terminated", "truncated")}
    pairs = {key: value[:-1] for key, value in fields.items()}
    pairs["next"] = {key: value[1:] for key, value in fields.items()} | flags
    buffer.extend_transitions(place(pairs))
    assert buffer.stats()["rows_added"] == 10


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_conversions_round_as_torch_does(target, stored):
    floats = torch.randn(1, 500, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    floats[0, :3] = torch.tensor([torch.inf, -0.0, 1 + 2**-11 + 2**-30], dtype=torch.float64)
    given = [floats.to(dtype) for dtype in DTYPES if dtype.is_floating_point]
    given += [floats > 0, (floats.clamp(-9, 9) * 3000).long(), random_bits((1, 500), torch.uint16)]
    given[-1] = (given[-1].int() // 2).to(torch.uint16)
    buffer = target.buffer(1)
    buffer.extend({str(i): x.to(stored) for i, x in enumerate(given)} | {"is_last": [0]})
    buffer.extend(target.put({str(i): x for i, x in enumerate(given)} | {"is_last": [0]}))
    batch = buffer.sample(1, 1)[0]
    for i, x in enumerate(given):
        wanted = x.float().to(stored) if stored.itemsize == 2 else x.to(stored)
        assert same_bits(batch[str(i)], wanted), x.dtype


def test_strided_and_unaligned_tensors_are_read_in_place(target):
    memory = target.put(torch.arange(4000.0))
    fields = {
        "permuted": memory[:720].view(4, 5, 2, 3, 6).permute(2, 3, 0, 4, 1),
        "expanded": memory[:8].expand(2, 3, 5, 8),
        "sliced": memory[:2400].view(2, 6, 10, 20)[:, ::2, 1:4, ::5],
        "unaligned": memory[1:97].view(2, 3, 16),
    }
    buffer = target.buffer(8, num_envs=2)
    buffer.extend(fields | {"is_last": target.put(False).expand(2, 3)})
    batch = buffer.read(target.put([0, 9, 1, 9])[::2], 3)
    for key, value in fields.items():
        assert torch.equal(batch[key], value), key


def test_arrays_with_negative_strides_or_no_write_access(target):
    buffer = target.buffer(4, codecs={"image": Quantize(0, 255)})
    image = np.arange(12, dtype=np.uint8).reshape(3, 4)[::-1, ::-1]
    image.flags.writeable = False
    buffer.add({"image": image, "is_last": False})
    assert buffer.sample(1, 1)["image"][0, 0].tolist() == image.tolist()


def test_nothing_is_written_around_an_unaligned_out(target):
    buffer = target.buffer(16, codecs={"image": Quantize()})
    steps = numbered([7]) | {"image": np.ones((7, 33), np.uint8), "reward": np.ones((7, 3))}
    buffer.extend(steps)
    for call in (
        lambda **o: buffer.sample(3, 5, **o),
        lambda **o: buffer.sample_transitions(3, n_step=2, **o),
    ):
        out, margins = call(), []
        for key, tensor in list(out.items(True, True)):
            memory = tensor.new_ones(tensor.numel() + 2 * 301)
            out[key] = memory[301:-301].view(tensor.shape)
            margins += [memory[:301], memory[-301:]]
        assert call(out=out)["valid"].all()
        assert all((margin == 1).all() for margin in margins)


@pytest.mark.parametrize(("envs", "steps"), [(1, 700), (33, 5), (150, 3), (4200, 2)])
def test_many_envs_and_long_writes_give_the_same_bits(target, envs, steps):
    rng = np.random.default_rng(0)
    buffer, reference = (t.buffer(envs * steps * 2, num_envs=envs) for t in (target, NUMPY))
    lead = (envs, steps)
    for _ in range(1 if envs > 1000 and target.slow else 3):
        obs = rng.integers(0, 2, (2, *lead))
        done = rng.random((2, *lead)) < 0.1
        pairs = transition(obs[0], rng.random(lead), obs[1], rng.normal(size=(*lead, 2)), *done)
        mask = rng.random(envs) < 0.7
        for each in (buffer, reference):
            each.extend_transitions(pairs, mask=mask)
            each.add_episode({"obs": [1, 2], "action": [0.5], "reward": [[1.0, 2.0]]})
        for call in (
            lambda b: b.sample_transitions(150, n_step=4, gamma=0.97),
            lambda b: b.sample(9, 40, pad="edge", by=PerEpisode()),
            lambda b: b.sample(9, 2, cross_episodes=True, time_major=True),
        ):
            assert_same_bits(call(buffer), call(reference))


@pytest.mark.parametrize("start", [2**31 - 7, 2**32 - 7, 2**45])
def test_positions_and_counts_may_pass_32_bits(target, start):
    buffer = target.buffer(16, num_envs=2)
    steps = {key: np.stack([value] * 2) for key, value in numbered([3, 1, 2] * 2).items()}
    buffer.extend(steps, mask=[False, False])
    assert not buffer.can_sample(2)
    storage = buffer._writer.backend.storage
    for counter in (storage.head, storage.tail, *(q.pushed for q in storage.queues.values())):
        counter += start
    buffer.extend(steps)
    for options in ({}, {"by": PerEpisode()}):
        batch = buffer.sample(64, 2, **options)
        assert distinct(batch["step"]) == {(4, 5), (6, 7), (7, 8), (10, 11)}
        assert torch.equal(batch["id"] // 2, batch["step"] + start)
    assert distinct(buffer.sample_episodes(64, 3)["step"][:, 0]) == {4, 6, 9, 10}


@pytest.mark.large
@pytest.mark.parametrize("count", [1000, 5000, 70_000])
def test_large_batches_from_uneven_envs_are_right_and_stay_so(target, count):
    """The host changes its way to search, to gather and to allocate as batches grow."""
    rng = np.random.default_rng(0)
    masks = rng.random((200, 300)) < rng.choice([0, 0.01, 0.02, 1], 300)
    buffers = [each.buffer(300 * 150, num_envs=300) for each in (target, DEFERRED)]
    for buffer in buffers:
        for mask, pos in zip(masks, masks.cumsum(0) - 1, strict=True):
            ids = pos * 300 + np.arange(300)
            buffer.add({"obs": ids[:, None].repeat(9, 1), "is_last": pos % 7 == 6}, mask=mask)
    batches = [buffers[0].sample_transitions(count) for _ in range(3)]
    views = [batch["obs"][:, 0] for batch in batches]
    for batch in batches:
        assert_same_bits(batch, buffers[1].sample_transitions(count))
        assert (batch["next", "obs"] == batch["id"][:, None] + 300).all()
    ids = [batch["id"] for batch in batches]
    del batch, batches
    buffers[0].sample_transitions(count)
    assert all(map(torch.equal, views, ids))
