"""One batch from several buffers."""

import numpy as np
import pytest
import torch

from gpu_replay import Mixture

from .helpers import distinct, numbered


@pytest.fixture
def buffers(target):
    online, demos = target.buffer(8), target.buffer(8)
    online.extend(numbered([4]) | {"seen": np.zeros(4)})
    demos.extend({"seen": np.zeros(2)} | numbered([2], 100))  # Its fields are in another order.
    return online, demos


@pytest.mark.parametrize("time_major", [False, True])
def test_each_buffer_fills_its_share_and_gets_its_own_updates(buffers, time_major):
    mixture, options = Mixture(buffers, [3, 1]), {"pad": "zero", "time_major": time_major}
    out = mixture.sample(41, 3, **options)
    assert mixture.sample(41, 3, out=out, **options) is out
    batch = out.transpose(0, 1) if time_major else out
    assert distinct(batch["step"][:31]) == {(0, 1, 2), (1, 2, 3)}
    assert distinct(batch["step"][31:]) == {(100, 101, 0)}
    assert torch.equal(batch["id"] == -1, ~batch["valid"])
    mixture.update(out["id"], {"seen": out["step"] + 0.5})
    assert buffers[0].sample(1, 4)["seen"].tolist() == [[0.5, 1.5, 2.5, 3.5]]
    assert buffers[1].sample(1, 2)["seen"].tolist() == [[100.5, 101.5]]


def test_transitions_mix_and_a_buffer_without_a_share_may_be_empty(target, buffers):
    batch = Mixture([*buffers, target.buffer(4)], [0.5, 0.5, 0]).sample_transitions(4)
    assert (batch["next", "step"] >= 100).tolist() == [False, False, True, True]


def test_unlike_buffers_and_bad_ratios_are_refused(target, buffers):
    other = target.buffer(4)
    other.extend(numbered([2]))
    with pytest.raises(ValueError, match="'seen'"):
        Mixture([buffers[0], other], [1, 1]).sample(2, 1)
    for ratio in ([1], [0, 0], [2, -1], [1, float("nan")]):
        with pytest.raises(ValueError, match="ratio"):
            Mixture(buffers, ratio)
