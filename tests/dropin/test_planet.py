import io
import subprocess
import sys

import numpy as np
import pytest
import torch

from gpu_replay.dropin.planet import ExperienceReplay

from ..helpers import assert_shares, distinct


def numbered(device, size, steps):
    memory = ExperienceReplay(size, True, np.int64(3), 2, 5, device)
    for t in range(steps):
        action = torch.full((2,), t + 0.5).double() if t % 2 else torch.full((1, 2), t + 0.5)
        memory.append(torch.full((1, 3), float(t)), action, -t, np.bool_(t % 4 == 3))
    return memory


@pytest.mark.parametrize(("steps", "starts"), [(6, range(4)), (11, range(3, 9))])
def test_windows_cross_episodes_and_reach_the_newest_step(device, steps, starts):
    memory = numbered(device, 8, steps)
    obs, action, reward, nonterminal = batch = memory.sample(64, 3)
    assert [x.shape for x in batch] == [(3, 64, 3), (3, 64, 2), (3, 64), (3, 64, 1)]
    assert {x.dtype for x in batch} == {torch.float32}
    assert distinct(-reward.T) == {(t, t + 1, t + 2) for t in starts}
    t = -reward[..., None]
    assert ((obs == t).all(), (action == t + 0.5).all()) == (True, True)
    assert torch.equal(nonterminal, (t % 4 != 3).float())
    assert (memory.steps, memory.episodes, memory.idx) == (steps, steps // 4, steps % 8)


@pytest.mark.large
def test_starts_are_uniform(device):
    assert_shares(-numbered(device, 8, 11).sample(6000, 3)[2][0], dict.fromkeys(range(3, 9), 1))


def test_pixels_come_back_in_their_bin_with_fresh_noise(device):
    memory = ExperienceReplay(4, False, (3, 64, 64), 1, 5, device)
    frame = torch.rand(1, 3, 64, 64) - 0.5
    memory.append(frame, torch.zeros(1), 0.0, False)
    obs = memory.sample(2, 1)[0].cpu()
    noise = (obs.double() + 0.5) * 32 - ((frame + 0.5) * 32).floor()
    assert obs.shape == (1, 2, 3, 64, 64)
    assert 0 <= noise.min() < 0.01 < 0.99 < noise.max() < 1
    assert (obs[0, 0] != obs[0, 1]).float().mean() > 0.99
    with pytest.raises(ValueError, match="'observation'"):
        memory.append(frame * 255, torch.zeros(1), 0.0, True)
    assert (memory.steps, memory.episodes) == (1, 0)


def test_a_value_that_numpy_would_broadcast_is_refused(device):
    with pytest.raises(ValueError, match="'action': expected shape"):
        numbered(device, 8, 0).append(torch.zeros(1, 3), torch.zeros(1), 0.0, False)


def test_torch_load_opens_it_by_default_and_it_holds_only_its_steps(tmp_path):
    memory, file = numbered("cpu", 10**6, 9), io.BytesIO()
    torch.save(memory, file)
    assert file.tell() < 10_000
    (tmp_path / "experience.pth").write_bytes(file.getvalue())
    program = """
import torch, gpu_replay.dropin.planet
D = torch.load("experience.pth")
print(D.steps, D.episodes, D.sample(4, 3)[2].tolist())
"""
    program = program.replace("experience.pth", (tmp_path / "experience.pth").as_posix())
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == f"9 2 {memory.sample(4, 3)[2].tolist()}\n"
