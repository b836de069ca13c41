"""How near a sample comes to the hardware: its share of the copy bandwidth, and its host time."""

import pytest
import torch

from .workloads import WORKLOADS

REPEATS = 20


def repeated(call, device):
    """`call`, REPEATS times. On a GPU that is one graph, so that the host is not the limit."""

    def run():
        for _ in range(REPEATS):
            call()

    if device != "cuda":
        return run
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def note(benchmark, row, nbytes, seconds):
    rate = nbytes * REPEATS / seconds / 1e9
    benchmark.extra_info.update(row=row, figures={"GB/s read and written": rate})


@pytest.mark.benchmark(group="bandwidth")
def test_copy_bandwidth(device, benchmark, measure):
    source = torch.ones(2**28 if device == "cuda" else 2**26, device=device)
    copy = torch.zeros_like(source)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds = measure(repeated(lambda: copy.copy_(source), device), wait)
    assert torch.equal(copy, source)
    note(benchmark, "plain copy", 2 * source.nbytes, seconds)


@pytest.mark.benchmark(group="bandwidth")
@pytest.mark.parametrize("name", ["dreamer", "planet"])
def test_pixel_bandwidth(name, device, enter, benchmark, measure):
    """The time is that of the whole sample, and the bytes are those of the pixels alone."""
    workload, ours = WORKLOADS[name], enter("gpu_replay", name, 100_000)
    # Batches take turns, so that no cache can hold what is written.
    outs = [ours.sample() for _ in range(4)]

    def sample():
        outs.append(workload.sample(ours.buffer, out=outs.pop(0)))

    seconds = measure(repeated(sample, device), ours.wait)
    pixels = outs[0]["obs"]
    assert -0.5 <= pixels.min() < pixels.max() <= 0.5
    note(benchmark, name, pixels.numel() + pixels.nbytes, seconds)


@pytest.mark.benchmark(group="bandwidth")
def test_host_gather(device, enter, benchmark, measure):
    """Frames that cross the bus in a sample, beside one copy from pinned memory."""
    ours = enter("gpu_replay", "dreamer-host", 100_000)
    out, source = ours.sample(), torch.ones(2**26, dtype=torch.uint8, pin_memory=True)
    copy = torch.zeros_like(source, device=device)
    plain = measure(lambda: copy.copy_(source, non_blocking=True), ours.wait, aside=True)
    seconds = measure(repeated(lambda: ours.sample(out), device), ours.wait) / REPEATS
    assert copy.all()
    rates = {"gathered": out["obs"].numel() / seconds, "plainly copied": source.nbytes / plain}
    figures = {f"GB/s {name}": rate / 1e9 for name, rate in rates.items()}
    benchmark.extra_info.update(row="from host memory", figures=figures)


@pytest.mark.parametrize("reuse", [True, False], ids=["out=", "fresh"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_host_time(name, reuse, device, enter, benchmark, measure):
    if device != "cuda":
        pytest.skip("on the CPU, all time is host time")
    workload, ours = WORKLOADS[name], enter("gpu_replay", name, 100_000)
    out = ours.sample() if reuse else None
    benchmark.group = "host time of a sample"
    benchmark.extra_info.update(row=name, column="out=" if reuse else "fresh batch")
    measure(lambda: workload.sample(ours.buffer, out=out), ours.wait, queued_only=True)
    assert workload.sample(ours.buffer, out=out)["valid"].all()
