from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict

from gpu_replay.dropin.r2dreamer import Buffer

from ..helpers import assert_shares, distinct


def step(t, device, episode=0):
    x = t + 100 * torch.arange(2.0)[:, None]
    rows = {"obs": x.expand(2, 3), "action": x.expand(2, 2) + 0.5, "reward": -x}
    rows |= {"is_first": x % 4 == 0, "is_last": x % 4 == 3, "is_terminal": x < 0}
    rows |= {"stoch": x[..., None].expand(2, 2, 2) + 0.25, "deter": x.expand(2, 5) + 0.75}
    return TensorDict(rows | {"episode": torch.arange(2).int() + episode}, [2], device=device)


def numbered(device, steps=9, batch_size=48, episode=lambda t: 0):
    options = {"batch_size": batch_size, "batch_length": 3, "max_size": 11.0}
    buffer = Buffer(SimpleNamespace(device=device, storage_device="cpu", **options))
    assert buffer.count() == 0
    for t in range(steps):
        buffer.add_transition(step(t, device, episode(t)))
    return buffer


def test_rows_come_with_the_action_and_the_latents_before_them(device):
    buffer = numbered(device)
    data, index, (stoch, deter) = buffer.sample()
    assert (buffer.count(), data.batch_size) == (12, (48, 3))
    for key, value in step(0, device).items():
        assert (data[key].shape, data[key].dtype) == ((48, 3, *value.shape[1:]), value.dtype)
    assert [x.shape for x in (*index, stoch, deter)] == [(48, 3), (48, 3), (48, 2, 2), (48, 5)]
    x = -data["reward"]
    assert distinct(x[..., 0]) == {(t, t + 1, t + 2) for t in (4, 5, 6, 104, 105, 106)}
    assert ((data["obs"] == x).all(), (data["action"] == x - 0.5).all()) == (True, True)
    assert torch.equal(data["is_first"], x % 4 == 0)
    assert ((deter == x[:, 0] - 0.25).all(), (stoch == x[:, :1] - 0.75).all()) == (True, True)


@pytest.mark.large
def test_windows_are_uniform(device):
    starts = numbered(device, batch_size=6000).sample()[0]["obs"][:, 0, 0]
    assert_shares(starts, dict.fromkeys((4, 5, 6, 104, 105, 106), 1))


def test_an_update_lands_on_its_rows_and_not_on_their_successors(device):
    buffer = numbered(device)
    data, index, _ = buffer.sample()
    for t in range(9, 12):
        buffer.add_transition(step(t, device))
    buffer.update(index, -data["stoch"].half(), -data["deter"].requires_grad_())
    data = buffer.sample()[0]
    x = data["obs"][..., 0]
    sign = torch.where(x % 100 < 9, -1, 1)
    assert torch.equal(data["deter"][..., 0], sign * (x + 0.75))
    assert torch.equal(data["stoch"][..., 0, 0], sign * (x + 0.25))


def test_no_window_spans_a_change_of_episode(device):
    buffer = numbered(device, episode=lambda t: 2 * (t >= 5))
    assert distinct(buffer.sample()[0]["obs"][:, 0, 0]) == {6, 106}


def test_log_keys_may_come_and_go_but_no_others(device):
    buffer = numbered(device, steps=0)
    for t, key in enumerate(["log_a", "log_b", "log_a", "log_b"]):
        buffer.add_transition(step(t, device).set(key, torch.full((2, 1), t + 1.0)))
    with pytest.raises(ValueError, match="extra"):
        buffer.add_transition(step(4, device).set("extra", torch.zeros(2)))
    data = buffer.sample()[0]
    assert "log_b" not in data
    assert distinct(data["log_a"][..., 0]) == {(0, 3, 0)}
