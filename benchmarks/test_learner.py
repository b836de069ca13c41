"""The demo's training step, without its envs: with this buffer, and with one in NumPy."""

import itertools

import numpy as np
import pytest
import torch

from examples.rssm import WorldModel
from gpu_replay import Quantize, ReplayBuffer

ENVS, ROWS, BATCH, LENGTH, BITS = 4, 5000, 16, 12, 5


class Ours:
    def __init__(self, rows, device):
        codecs = {"image": Quantize(-0.5, 0.5, BITS, noise=True)}
        self.buffer = ReplayBuffer(ENVS * ROWS, num_envs=ENVS, device=device, codecs=codecs)
        self.buffer.extend(rows)

    def step(self, row):
        self.buffer.add(row)
        return self.buffer.sample(BATCH, LENGTH, shift={"action": -1}, time_major=True)


class InHostMemory:
    """Indexes on the host, sends bytes, and decodes on the device. It ignores episodes."""

    def __init__(self, rows, device):
        self.rows, self.device, self.head = rows | {"image": rows["image"] >> 8 - BITS}, device, 0
        self.rng = np.random.default_rng(0)

    def step(self, row):
        for key, array in self.rows.items():
            array[:, self.head % ROWS] = row[key] >> 8 - BITS if key == "image" else row[key]
        self.head += 1
        starts = self.rng.integers(self.head, self.head + ROWS - LENGTH, BATCH)
        index = self.rng.integers(ENVS, size=BATCH), (starts + np.arange(LENGTH)[:, None]) % ROWS
        batch = {key: torch.from_numpy(x[index]).to(self.device) for key, x in self.rows.items()}
        noise = torch.rand(batch["image"].shape, device=self.device)
        return batch | {"image": noise.add_(batch["image"]).div_(2**BITS).sub_(0.5)}


BUFFERS = {"gpu_replay": Ours, "NumPy, in host memory": InHostMemory}


@pytest.mark.parametrize("name", BUFFERS)
def test_learner(name, device, benchmark, measure):
    rng = np.random.default_rng(0)
    rows = {
        "image": rng.integers(0, 256, (ENVS, ROWS, 64, 64, 3), np.uint8),
        "action": rng.random((ENVS, ROWS, 1), np.float32),
        "reward": rng.random((ENVS, ROWS), np.float32),
        "is_last": np.tile(np.arange(ROWS) % 51 == 50, (ENVS, 1)),
    }
    source = itertools.cycle([{k: x[:, t].copy() for k, x in rows.items()} for t in range(51)])
    buffer, model = BUFFERS[name](rows, device), WorldModel(1).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)

    def step():
        batch = buffer.step(next(source))
        loss = model.loss(batch["image"], batch["action"], batch["reward"])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()
        return loss.item()

    benchmark.group = "learner, steps a second"
    seconds = measure(step, lambda: None)
    assert np.isfinite(step())
    benchmark.extra_info.update(row="the demo's world model", figures={name: 1 / seconds})
