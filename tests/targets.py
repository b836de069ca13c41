"""The ways in which a buffer can run here. Most tests run on each of them."""

import contextlib
import os
import pickle
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from gpu_replay import ReplayBuffer

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_CONSTRUCT = ReplayBuffer.__init__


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

    @contextlib.contextmanager
    def everywhere(self):
        """Every buffer that is made or unpickled meanwhile runs on this target."""

        def here(buffer, *arguments, **options):
            options |= {"device": self.device, "backend": self.backend}
            with mock.patch("gpu_replay.runtime.device.is_remote", return_value=self.deferred):
                _CONSTRUCT(buffer, *arguments, **options)

        with mock.patch.object(ReplayBuffer, "__init__", here):
            yield

    def buffer(self, capacity, seed=0, **options):
        with self.everywhere():
            return ReplayBuffer(capacity, seed=seed, **options)

    def loads(self, pickled):
        with self.everywhere():
            return pickle.loads(pickled)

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
