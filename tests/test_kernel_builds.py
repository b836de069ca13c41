"""The kernels compile for real architectures, without spills, and move images 16 bytes wide."""

import re

import pytest
import torch

from benchmarks.workloads import WORKLOADS
from gpu_replay import ReplayBuffer

from .hot_path import calls, make_buffer
from .standin import compile_only

pytest.importorskip("triton")

ARCHITECTURES = pytest.mark.parametrize("arch", [80, 90, 100])


def assert_no_spills(binaries):
    for binary in binaries:
        usage = binary.usage()
        assert (usage["STACK"], usage["LOCAL"]) == (0, 0), binary.name
        if binary.name == "gather":
            assert usage["REG"] <= 64  # Leaves room for 32 warps on a multiprocessor.


def widths(binary, operation):
    """The bytes that each global load or store of a kernel moves."""
    found = re.findall(rf"\b{operation}\.global(?:\.v(\d))?\.[bufs](\d+)", binary.ptx)
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def on_meta(arrays, index=slice(None)):
    return {k: torch.from_numpy(v[:, index].copy()).to("meta") for k, v in arrays.items()}


@ARCHITECTURES
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_workload_kernels_build_without_spills(workload, arch):
    with compile_only(arch) as driver:
        buffer = workload.buffer("meta", workload.capacity("cuda"), backend="triton")
        steps = workload.steps(0, 64)
        buffer.extend(on_meta(steps))
        workload.sample(buffer)
        buffer.add(on_meta(steps, 0))
        buffer.add({key: value[:, 0] for key, value in steps.items()})
        if workload.length is None:
            buffer.add_transition(workload.transition(on_meta(steps, 0), on_meta(steps, 1)))
        assert {binary.name for binary in driver.binaries} >= {"record", "scatter", "gather"}
        assert_no_spills(driver.binaries)


@ARCHITECTURES
def test_every_kind_of_call_builds_without_spills(arch):
    with compile_only(arch) as driver:
        for call, _ in calls(make_buffer("meta", "triton", envs=40)).values():
            call()
        assert len({binary.name for binary in driver.binaries}) == 14
        assert_no_spills(driver.binaries)


@ARCHITECTURES
@pytest.mark.parametrize("shape", [(64, 64, 3), (84, 84)])
@pytest.mark.parametrize("name", ["dreamer", "planet", "raw"])
def test_image_rows_move_16_bytes_at_a_time(name, shape, arch):
    codecs = {} if name == "raw" else {"image": WORKLOADS[name].codec}
    with compile_only(arch) as driver:
        buffer = ReplayBuffer(1000, num_envs=4, device="meta", backend="triton", codecs=codecs)
        image = torch.zeros((4, *shape), dtype=torch.uint8, device="meta")
        buffer.add({"image": image, "is_last": torch.zeros(4, dtype=torch.bool, device="meta")})
        buffer.sample(16, 64)
    binaries = {binary.name: binary for binary in driver.binaries}
    for operation in ("ld", "st"):
        # What is not an image here is a slot or the random counter, of 8 bytes, or in `scatter`
        # an error flag, of 4.
        assert set(widths(binaries["gather"], operation)) == {8, 16}
        assert 16 in set(widths(binaries["scatter"], operation)) <= {4, 8, 16}


def test_other_sizes_and_lengths_compile_nothing_new():
    def variants(capacity, batch_size, length):
        with compile_only() as driver:
            buffer = ReplayBuffer(capacity, num_envs=4, device="meta", backend="triton")
            step = {"obs": torch.zeros(4, 5), "is_last": torch.zeros(4, dtype=torch.bool)}
            buffer.add(step)
            buffer.sample(batch_size, length)
            buffer.add(step)
        return set(driver.binaries)

    assert variants(64, 1, 16) == variants(100_004, 33, 51)
