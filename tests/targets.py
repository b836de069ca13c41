"""The ways in which a buffer can run here. Most tests run on each of them."""

import os
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from gpu_replay import ReplayBuffer

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    device: str = "cpu"
    deferred: bool = False
    """The host may not read tensors. On the CPU this forces the path that a GPU takes."""
    backwards: bool = False
    """The interpreter runs each grid's programs in reverse."""

    @property
    def slow(self):
        return self.backend == "triton" and self.device == "cpu"

    def buffer(self, capacity, seed=0, **options):
        with mock.patch("gpu_replay.device.is_remote", return_value=self.deferred):
            return ReplayBuffer(
                capacity, seed=seed, device=self.device, backend=self.backend, **options
            )

    def put(self, value):
        """Arrays, also inside dicts, as tensors on the device."""
        if isinstance(value, dict):
            return {key: self.put(inner) for key, inner in value.items()}
        if isinstance(value, torch.Tensor):
            return value.to(self.device)
        return torch.from_numpy(np.array(value)).to(self.device)


NUMPY = Target("numpy", "portable")
DEFERRED = Target("torch-deferred", "portable", deferred=True)

if INTERPRETED:
    TARGETS = [
        Target("interpreter", "triton"),
        Target("interpreter-deferred", "triton", deferred=True),
        Target("interpreter-deferred-backwards", "triton", deferred=True, backwards=True),
    ]
else:
    TARGETS = [NUMPY, DEFERRED]
    if torch.cuda.is_available():
        TARGETS += [Target(f"cuda-{name}", name, "cuda", True) for name in ("triton", "portable")]
