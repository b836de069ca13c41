"""The bytes that a buffer takes, known before it allocates."""

from unittest import mock

import numpy as np
import pytest
import torch

from gpu_replay import FrameStack, Narrow, OneHot, Prioritized, ReplayBuffer
from gpu_replay.runtime.device import Device

from .helpers import transition


def test_an_estimate_is_what_the_buffer_then_takes_and_fixes_nothing(target):
    buffer = target.buffer(10_000, num_envs=2, codecs={("obs", "x"): Narrow()})
    step = {"obs": {"x": np.ones((2, 5))}, "action": [1, 2], "reward": [0, 0], "is_last": [0, 0]}
    assert buffer.estimate(step | {"other": [1, 2]})["field_bytes"]["other"] == 80_000
    estimate = buffer.estimate(step)
    assert estimate["field_bytes"] == {("obs", "x"): 100_000, "action": 80_000, "reward": 40_000}
    assert buffer.stats()["bytes"] == 0
    for _ in range(2):
        buffer.add(step)
    buffer.sample(1, 2)
    for key in ("field_bytes", "bookkeeping_bytes", "bytes"):
        assert buffer.stats()[key] == pytest.approx(estimate[key], rel=0.002)
    with pytest.raises(ValueError, match="'action': expected shape"):
        buffer.estimate(step | {"action": 1})


@pytest.mark.parametrize("backend", ["portable", "triton"])
def test_a_million_atari_transitions_fit_in_7_2_gb(backend):
    from .standin import compile_only

    if backend == "triton":
        pytest.importorskip("triton")
    stack = np.zeros((4, 84, 84), np.uint8)
    step = transition(stack, 3, stack)
    rows = 1_001_000  # Each episode of 1,000 steps keeps its final observation too.
    with compile_only() if backend == "triton" else torch.no_grad():
        buffer = ReplayBuffer(rows, device="meta", backend=backend, codecs={"obs": FrameStack(4)})
        assert buffer.estimate(step)["bytes"] < 7.2e9
        buffer.add_transition(step)
        buffer.sample_transitions(32, n_step=3)
        batch = buffer.sample_transitions(32, n_step=3, by=Prioritized())
    assert batch["next", "obs"].shape == (32, 4, 84, 84)
    storage = buffer._writer.backend.storage
    fields = sum(column.tensor.nbytes for column in storage.columns.values())
    assert 84 * 84 * rows < fields + storage.bookkeeping_bytes() < 7.2e9


def test_r2dreamers_latents_take_4128_bytes_a_row(target):
    stoch, deter = torch.eye(16).repeat(2, 1), torch.rand(2048)
    step = {"stoch": stoch, "deter": deter, "is_last": False}
    assert sum(ReplayBuffer(1).estimate(step)["field_bytes"].values()) == 10_240
    buffer = target.buffer(99, codecs={"stoch": OneHot(), "deter": Narrow()})
    buffer.add(target.put(step))
    assert sum(buffer.stats()["field_bytes"].values()) == 100 * 4128  # With the spare row.
    batch = buffer.sample(1, 1)[0, 0].cpu()
    assert torch.equal(batch["stoch"], stoch)
    assert torch.equal(batch["deter"], deter.half().float())


@pytest.mark.parametrize("host", ["auto", ["image"]])
def test_five_million_frames_leave_a_24_gb_card_nearly_free(host):
    step = {"image": np.zeros((64, 64, 3), np.uint8), "action": np.zeros(6, "f4"), "is_last": 0}
    with mock.patch.object(Device, "free", return_value=24e9):
        estimate = ReplayBuffer(5e6, host=host).estimate(step)
    assert estimate["host_bytes"] == 5e6 * 64 * 64 * 3
    assert estimate["device_bytes"] < 0.3e9
