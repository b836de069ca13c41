"""On the meta device, which has no values to wait for: no host sync, and few launches."""

import numpy as np
import pytest
import torch

from gpu_replay import ReplayBuffer

from .hot_path import calls, make_buffer
from .standin import HostSync, compile_only, watched


@pytest.fixture
def driver():
    pytest.importorskip("triton")
    with compile_only() as driver:
        yield driver


def warmed_up(backend, envs, capacity=4000):
    table = calls(make_buffer("meta", backend, envs, capacity))
    for call, _ in [*table.values()] * 2:  # A write is planned anew for each new index.
        call()
    return table


@pytest.mark.parametrize("envs", [4, 40])
def test_triton_calls_launch_exactly_their_kernels(driver, envs):
    for name, (call, kernels) in warmed_up("triton", envs).items():
        driver.launches.clear()
        with watched() as log:
            call()
        assert driver.launches == kernels, name
        # The user's reward, and a `where` for it and for the goal on each level.
        assert log.kernels == (["sub", "sum", *["where"] * 3] if name == "hindsight" else []), name


def test_thirty_fields_take_no_more_launches(driver):
    buffer = ReplayBuffer(64, num_envs=2, device="meta", backend="triton")
    step = {f"field{i}": torch.zeros(2, i + 1, device="meta") for i in range(30)}
    step["is_last"] = torch.zeros(2, dtype=torch.bool, device="meta")
    buffer.add(step)
    out = buffer.sample(4, 3)
    driver.launches.clear()
    with watched() as log:
        buffer.add(step)
        buffer.sample(4, 3, out=out)
    assert (driver.launches, log.kernels) == (["record", "scatter", "windows", "gather"], [])


def test_host_input_travels_in_one_copy(driver):
    buffer = ReplayBuffer(64, device="meta", backend="triton")
    step = {"a": np.zeros(3, np.uint8), "b": torch.ones(2), "reward": 0.5, "is_last": False}
    buffer.add(step)
    with watched() as log:
        buffer.add(step)
    assert log.kernels == ["upload"]


@pytest.mark.parametrize("envs", [1, 4])
def test_portable_calls_never_wait_and_do_the_same_work_at_any_capacity(envs):
    work = {}
    for capacity in (10_000, 10_000_000):
        for name, (call, _) in warmed_up("portable", envs, capacity).items():
            with watched() as log:
                call()
            assert "upload" not in log.kernels, name
            kernels, elements = work.setdefault(name, (log.kernels, log.elements))
            if name.startswith("priorit"):  # The tree gains levels.
                assert log.elements < elements + 50_000, name
            else:
                assert (log.kernels, log.elements) == (kernels, elements), name


def test_triton_grids_but_the_trees_are_the_same_at_any_capacity(driver):
    grids = []
    for capacity in (10_000, 10_000_000):
        table = warmed_up("triton", 4, capacity)
        driver.arguments.clear()
        for call, _ in table.values():
            call()
        launches = zip(driver.launches[-len(driver.arguments) :], driver.arguments, strict=True)
        grids.append([call[:3] for name, call in launches if name not in ("resum", "descend")])
    assert grids[0] == grids[1]


def test_a_repeated_launch_passes_the_addresses_that_the_first_did(driver):
    """The first goes through Triton's JIT with tensors; later ones bypass it."""
    from gpu_replay.backends.triton.launch import Launch
    from gpu_replay.backends.triton.scatter import scatter
    from gpu_replay.runtime.device import Device

    memory = torch.zeros(64, dtype=torch.int32)
    fixed = ((0, 1), 5, 7, (memory[16:],), memory[32:], memory[32:], memory[48:], ())
    launch = Launch(Device("meta"), scatter, 3, *fixed)
    for start in (0, 0, 1, 1):
        launch((memory[start:],))
    first, again, unaligned, unaligned_again = (call[-9:] for call in driver.arguments)
    base = memory.data_ptr()
    assert again == ((base,), (0, 1), 5, 7, (base + 64,), base + 128, base + 128, base + 192, ())
    assert unaligned_again == ((base + 4,), *again[1:])
    assert [first[0][0].data_ptr(), unaligned[0][0].data_ptr()] == [base, base + 4]


@pytest.mark.parametrize(
    "waits",
    [
        lambda t: t.__setitem__(t > 0, t[0]),
        lambda t: t.__setitem__(2, 1.0),
        lambda t: t[[0, 1]],
        lambda t: t[torch.arange(2)],
        lambda t: t.copy_(torch.ones(4)),
        lambda t: torch.ones(4).to("meta"),
        lambda t: torch.tensor([1.0], device="meta"),
    ],
)
def test_the_watch_catches_what_meta_lets_through(waits):
    with pytest.raises(HostSync), watched():
        waits(torch.zeros(4, device="meta"))
