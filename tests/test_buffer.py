"""Construction, seeding, statistics and the choice of a backend."""

import subprocess
import sys
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from gpu_replay import Quantize, ReplayBuffer, backends
from gpu_replay.runtime.device import Device, Fault

from .helpers import filled, numbered
from .targets import NUMPY


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"capacity": 2.5},
        {"capacity": 3, "num_envs": 4},
        {"num_envs": 0},
        {"seed": "abc"},
        {"backend": "cuda"},
        {"backend": "triton", "device": "cpu"},
        {"codecs": {"obs": Quantize}},
        {"codecs": {"reward": Quantize()}},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ReplayBuffer(**{"capacity": 8, **options})


def test_each_env_gets_an_equal_share():
    assert ReplayBuffer(5e5, num_envs=3).capacity == 499_998


def test_torchs_seed_makes_a_run_repeatable_and_sampling_leaves_it_alone():
    def run(seed):
        torch.manual_seed(seed)
        buffer = ReplayBuffer(1000)
        state = torch.get_rng_state()
        buffer.extend(numbered([1000]))
        ids = buffer.sample(8, 1)["id"].tolist()
        assert torch.equal(torch.get_rng_state(), state)
        return ids

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_torchs_defaults_change_nothing(target, default):
    wanted = filled(target, 16, [9]).sample_transitions(4, n_step=2)
    torch.set_default_dtype(default)
    try:
        with torch.device("meta"):
            got = filled(target, 16, [9]).sample_transitions(4, n_step=2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert got["bootstrap"].dtype == torch.float32
    assert (got == wanted).all()


def test_the_repr_shows_fields_and_memory():
    buffer = NUMPY.buffer(1000, codecs={("obs", "image"): Quantize(bits=5)})
    assert "rows=0" in repr(buffer)
    buffer.add({"obs": {"image": np.zeros((64, 64, 3), np.uint8)}, "action": 1, "is_last": True})
    assert repr(buffer).splitlines() == [
        "ReplayBuffer(rows=1, capacity=1000, num_envs=None, device='cpu', backend='portable', "
        "memory=12.3 MB)",
        "  obs.image: float32[64, 64, 3] in 5 bits, 12.3 MB",
        "  action: int64[], 8.0 kB",
        "  (bookkeeping: 17.1 kB)",
    ]


def test_bookkeeping_takes_at_most_32_bytes_a_row():
    rows = 1_000_000
    steps = {"x": np.zeros((16, 9), np.uint8), "is_last": np.zeros((16, 9), bool)}
    tracemalloc.start()  # Sees NumPy's memory, which is all that a CPU buffer has.
    buffer = NUMPY.buffer(rows, num_envs=16)
    buffer.extend(steps)
    buffer.update(buffer.sample(4, 5)["id"], {"x": np.zeros((4, 5), np.uint8)})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    stats = buffer.stats()
    assert stats["bytes"] <= held <= rows + 32 * rows
    assert stats["bookkeeping_bytes"] == pytest.approx(29 * rows, rel=1e-3)


def test_no_fault_gets_the_counter_of_a_freed_one():
    """A kernel that is still queued when its buffer is freed may yet report to it."""
    device = Device("cpu")
    assert len({Fault(device, ValueError).counter.data_ptr() for _ in range(600)}) == 600


def test_where_triton_fails_a_gpu_gets_the_portable_backend_and_one_warning():
    device = mock.MagicMock(Device, cuda=True, torch="cuda:0")
    with (
        mock.patch.dict(sys.modules, {"gpu_replay.backends.triton": None}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        names = [backends.choose("auto", device)[0] for _ in range(2)]
    assert names == ["portable", "portable"]
    assert ["portable backend" in str(warning.message) for warning in caught] == [True]


def test_a_cpu_buffer_touches_neither_cuda_nor_the_kernels():
    program = """
import sys, torch
from gpu_replay import ReplayBuffer
buffer = ReplayBuffer(8, device="cpu")
buffer.add({"obs": 1.0, "is_last": False})
buffer.sample(1, 1)
print(torch.cuda.is_initialized(), "gpu_replay.backends.triton" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False False\n"
