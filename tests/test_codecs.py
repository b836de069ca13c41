"""Quantize, Narrow and OneHot."""

import numpy as np
import pytest
import torch
from scipy import stats

from gpu_replay import Narrow, OneHot, Quantize

from .helpers import snapshot, transition


def round_trip(target, codec, values, writes=1):
    buffer = target.buffer(1, codecs={"x": codec})
    for _ in range(writes):
        buffer.add({"x": target.put(values), "is_last": False})
    buffer.check()
    return buffer.sample(1, 1)["x"][0, 0].cpu()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-0.5, 0.5), (0, 255), (-0.3, 0.9), (10, 11)])
def test_all_256_levels_survive(target, low, high):
    codec, levels = Quantize(low, high), torch.arange(256, dtype=torch.uint8)
    floats = round_trip(target, codec, levels)
    assert torch.equal(((floats - low) / (high - low) * 255).round().byte(), levels)
    assert torch.equal(round_trip(target, codec, floats, writes=2), floats)
    assert floats[[0, -1]].tolist() == pytest.approx([low, high], rel=1e-6)


def test_floats_round_to_the_nearest_level_and_bytes_keep_their_top_bits(target):
    codec = Quantize(0, 3, bits=2)
    assert round_trip(target, codec, [0.49, 0.51, 2.49, 3.0]).tolist() == [0, 1, 2, 3]
    assert round_trip(target, codec, np.uint8([63, 64, 191, 255])).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_rounded_not_cut(target, dtype):
    levels = torch.arange(256, dtype=torch.uint8)
    wide = round_trip(target, Quantize(-0.5, 0.5), levels)
    assert torch.equal(round_trip(target, Quantize(-0.5, 0.5, dtype=dtype), levels), wide.to(dtype))


def test_noise_is_fresh_uniform_and_one_bin_wide(target):
    codec = Quantize(-0.5, 0.5, bits=5, noise=True)
    buffer = target.buffer(1, codecs={"x": codec, "y": codec})
    values = np.linspace(-0.5, 0.5, 4001, dtype=np.float32)
    buffer.add({"x": values, "y": values, "is_last": False})
    bins = np.minimum(np.floor((values + 0.5) * 32), 31)
    batches = [buffer.sample(2, 1), buffer.read([0, 0], 1), buffer.read([0, 0], 1)]
    rows = torch.cat([batch[key][:, 0] for batch in batches for key in "xy"]).double().cpu()
    noise = (rows.numpy() + 0.5) * 32 - bins
    assert noise.min() >= 0
    assert noise.max() < 1
    assert stats.kstest(noise.ravel(), "uniform").pvalue > 1e-4
    shifted = np.concatenate([noise, np.roll(noise, 1, axis=1)])
    assert np.abs(np.corrcoef(shifted) - np.eye(len(shifted))).max() < 0.08


def test_padding_is_zero_after_decoding(target):
    buffer = target.buffer(4, codecs={"x": Quantize(1, 2)})
    buffer.add({"x": 2.0, "is_last": True})
    assert buffer.sample(1, 2, pad="zero")["x"].tolist() == [[2, 0]]


def test_an_action_that_no_transition_supplied_is_the_level_nearest_zero(target):
    buffer = target.buffer(4, codecs={"action": Quantize(-1, 2, bits=2)})
    buffer.add_transition(transition(0, -1.0, 1))
    assert buffer.sample(1, 2)["action"].tolist() == [[-1, 0]]


@pytest.mark.parametrize(
    "options",
    [{"low": 1.0}, {"high": float("inf")}, {"bits": 0}, {"bits": 9}, {"dtype": torch.int32}],
)
def test_a_bad_codec_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Quantize(**options)


@pytest.mark.large
def test_the_noise_of_a_large_batch_does_not_repeat(target):
    buffer = target.buffer(1, codecs={"x": Quantize(bits=1, noise=True)})
    buffer.add({"x": np.zeros(300_001, np.uint8), "is_last": False})
    noise = buffer.sample(10, 1)["x"][:, 0].cpu().numpy()
    shifted = np.concatenate([np.roll(noise, by, axis=1) for by in range(4)])
    assert np.abs(np.corrcoef(shifted) - np.eye(40)).max() < 0.01
    for row in noise[::3]:
        assert stats.kstest(row * 2, "uniform").pvalue > 1e-4
        assert len(np.unique(row)) > 60_000


@pytest.mark.large
def test_a_large_write_is_judged_to_its_last_value_unless_that_is_masked(target):
    buffer = target.buffer(2, num_envs=2, codecs={"x": Quantize(0, 255)})
    values = np.float32(np.arange(400_002).reshape(2, -1) % 251)
    values[1, -1] = 256
    step = {"x": values, "is_last": [False, False]}
    with pytest.raises(ValueError, match=r"from 0\.0 to 256\.0"):
        buffer.add(step)
    buffer.add(step, mask=[True, False])
    assert np.array_equal(buffer.sample(1, 1)["x"][0, 0].cpu(), values[0])


@pytest.mark.parametrize("storage", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("given", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_narrow_rounds_to_nearest_and_widens_again(target, storage, given):
    values = torch.tensor([0.1, -1 / 3, 1e-7, 60_000, torch.inf, torch.nan, -0.0], dtype=given)
    got = round_trip(target, Narrow(storage), values)
    torch.testing.assert_close(got, values.to(storage).float(), rtol=0, atol=0, equal_nan=True)
    assert round_trip(target, Narrow(storage, storage), values).dtype == storage


@pytest.mark.parametrize("classes", [1, 16, 255, 256, 5000])
@pytest.mark.parametrize("given", [torch.bool, torch.uint8, torch.bfloat16, torch.float32])
def test_one_hot_vectors_come_back(target, classes, given):
    hot = torch.arange(classes) == torch.tensor([[0], [classes // 2], [classes - 1]])
    assert torch.equal(round_trip(target, OneHot(), hot.to(given)), hot.float())
    assert round_trip(target, OneHot(torch.bfloat16), hot).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_straight_through_sample_is_one_hot(target, dtype):
    soft = torch.rand(200, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    hard = torch.eye(16, dtype=dtype)[soft.argmax(1).roll(1)]
    assert not torch.equal(hard + soft - soft, hard)
    assert torch.equal(round_trip(target, OneHot(), hard + soft - soft), hard.float())


def test_a_one_hot_action_that_was_not_supplied_is_zero(target):
    buffer = target.buffer(4, codecs={"action": OneHot(), "obs": OneHot()})
    obs = np.eye(3)
    buffer.add_episode(target.put({"obs": obs, "action": obs[1:, 1:], "reward": [0, 0]}))
    assert buffer.sample(1, 3)["action"].tolist() == [[[1, 0], [0, 1], [0, 0]]]
    for t in (0, 1):
        buffer.add_transition(target.put(transition(obs[t], [0, 1], obs[t + 1])))
    buffer.update([3], target.put({"action": [[1, 0]]}))
    assert buffer.sample(1, 3)["action"].tolist() == [[[1, 0], [0, 1], [0, 0]]]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("codec", "bad"),
    [
        *((OneHot(), bad) for bad in ([0, 0], [1, 1], [0.5, 0.5], [0.999, 0], [1, 1e-9], [-1, 0])),
        *((OneHot(), bad) for bad in ([1, np.nan], [np.nan, 0], [2, -1])),
        *((Narrow(), bad) for bad in ([0, 65_520], [np.nan, -1e5])),
        (Narrow(torch.bfloat16), [0, 1e300]),
        (Narrow(torch.bfloat16, torch.float16), [0, 1e5]),
    ],
)
def test_input_that_a_codec_would_change_is_an_error(target, codec, bad, on_device):
    buffer = target.buffer(4, num_envs=2, codecs={"x": codec})
    good = {"x": np.eye(2)[None].repeat(2, 0), "is_last": [0, 0]}
    step = {**good, "x": good["x"].copy()}
    step["x"][1, 1] = bad
    step = target.put(step) if on_device else step
    buffer.add(step, mask=[1, 0])
    before = snapshot(buffer)
    with pytest.raises(ValueError, match=r"'x': expected|its codec does not take"):  # noqa: PT012
        buffer.add(step)
        buffer.check()
    assert snapshot(buffer) == before


def test_bad_codecs_are_refused_by_name(target):
    with pytest.raises(ValueError, match="storage"):
        Narrow(torch.float32)
    with pytest.raises(ValueError, match="'x': expected one-hot"):
        round_trip(target, OneHot(), 1.0)
