"""What only a GPU can show: real syncs, graphs, streams, and addresses past 4 GiB."""

import contextlib
import gc

import numpy as np
import pytest
import torch

from gpu_replay import Epochs, NotEnoughData, Online, Ordered, Prioritized, Recent, ReplayBuffer

from .helpers import assert_same_bits, distinct
from .hot_path import calls, make_buffer

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["triton", "portable"]),
]


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(function):
    """A graph of `function`, and what it returned there. The warm-up call really runs."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


class Counting:
    """A buffer of two envs, and a write that numbers its rows on the device."""

    def __init__(self, backend, capacity=16):
        self.buffer = ReplayBuffer(capacity, num_envs=2, backend=backend, seed=0)
        self.step = torch.zeros(2, device="cuda")
        for _ in range(3):
            self.add()

    def add(self):
        self.step += 1
        self.buffer.add({"step": self.step, "seen": self.step * 0, "is_last": self.step % 5 == 0})


@pytest.mark.parametrize("envs", [4, 40])
def test_after_warm_up_no_call_waits_and_each_can_be_captured(backend, envs):
    buffer = make_buffer("cuda", backend, envs, envs * 100)
    table = calls(buffer)
    for call, _ in [*table.values()] * 2:
        call()
    with no_sync():
        for call, _ in table.values():
            call()
    for call, _ in table.values():
        captured(call)[0].replay()
    buffer.check()
    assert buffer.stats()["rows_added"] > 4 * 20 * envs


def test_host_input_does_not_wait_and_may_change_at_once(backend):
    buffer, obs = ReplayBuffer(512, backend=backend), np.zeros(10_000, np.float32)
    buffer.add({"obs": obs, "is_last": False})
    torch.cuda._sleep(200_000_000)  # The copies queue up behind this.
    with no_sync():
        for _ in range(99):
            obs += 1
            buffer.add({"obs": obs, "is_last": False})
    rows = buffer.sample(1, 100)["obs"][0]
    assert (rows == torch.arange(100, device="cuda")[:, None]).all()


@pytest.mark.parametrize("by", [None, Online(), Epochs(), Ordered(), Recent(2)])
def test_a_replayed_cycle_matches_the_eager_one(backend, by):
    def cycle(run):
        run.add()
        batch = run.buffer.sample(8, 3, by=by)
        run.buffer.update(batch["id"], {"seen": batch["seen"] + 1})
        return batch

    graphed, eager = Counting(backend), Counting(backend)
    graph, batch = captured(lambda: cycle(graphed))
    cycle(eager)
    for _ in range(30):
        graph.replay()
        assert_same_bits(batch, cycle(eager))
    assert batch["step"][batch["valid"]].min() > 25


def test_a_replayed_prioritized_cycle_follows_beta_and_the_priorities(backend):
    run, beta = Counting(backend), torch.zeros((), device="cuda")

    def cycle():
        run.add()
        batch = run.buffer.sample_transitions(256, by=Prioritized(1, beta))
        run.buffer.update_priorities(batch["id"], batch["step"])
        return batch

    graph, batch = captured(cycle)
    for turn in range(30):
        beta.fill_(turn / 30)
        graph.replay()
    old = batch["step"] <= run.step[0] - 4
    ratios = batch["weight"][old] * batch["step"][old] ** beta
    assert batch["step"].min() > 25
    assert len(distinct(batch["step"][old])) > 1
    torch.testing.assert_close(ratios, ratios[:1].expand_as(ratios))


def test_fields_in_host_memory_take_no_room_on_the_gpu_and_no_sync(backend):
    before = torch.cuda.memory_allocated()
    buffer = ReplayBuffer(50_000, backend=backend, host=["image"])
    image = torch.arange(99, device="cuda").byte()[:, None].repeat(1, 12_288)
    buffer.extend({"image": image, "is_last": image[:, 0] > 99})
    assert torch.cuda.memory_allocated() - before < 10e6
    graph, batch = captured(lambda: buffer.sample(16, 4))
    with no_sync():
        graph.replay()
    assert (batch["image"] == batch["id"][..., None]).all()


def test_a_captured_learner_sees_rows_added_outside_the_graph(backend):
    run = Counting(backend)
    weight = torch.zeros((), device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)

    def learn():
        optimizer.zero_grad()
        (weight - run.buffer.sample(64, 2)["step"]).square().mean().backward()
        optimizer.step()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        graph, _ = captured(learn)
    for _ in range(60):
        run.add()
        graph.replay()
    assert 55 < weight.item() < 63


def test_a_failure_under_replay_reaches_check(backend):
    run = Counting(backend, capacity=6)
    graph, batch = captured(lambda: run.buffer.sample(4, 3))
    for _ in range(3):
        run.add()
    graph.replay()
    assert batch["step"].isnan().all()
    with pytest.raises(NotEnoughData):
        run.buffer.check()


def test_a_failure_that_outlives_its_buffer_reaches_no_other(backend):
    run = Counting(backend, capacity=6)
    run.buffer.sample(4, 3)
    for _ in range(3):
        run.add()
    torch.cuda._sleep(2_000_000_000)
    run.buffer.sample(4, 3)
    del run
    gc.collect()
    pinned = [torch.zeros(1, dtype=torch.int32, pin_memory=True) for _ in range(100)]
    torch.cuda.synchronize()
    assert not any(pinned)


def test_what_a_graph_could_not_replay_is_refused(backend):
    run = Counting(backend)
    host = {"step": np.zeros(2), "seen": np.zeros(2), "is_last": [0, 0]}
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        run.add()
        with pytest.raises(RuntimeError, match="host input"):
            run.buffer.add(host)
        with pytest.raises(RuntimeError, match="before capture"):
            run.buffer.sample(1, 2)
    with pytest.raises(RuntimeError, match="new window"):
        run.buffer.sample(1, 2)


def test_a_captured_queue_is_never_dropped(backend):
    run = Counting(backend, capacity=64)
    graph, batch = captured(lambda: run.buffer.sample(256, 2))
    for length in range(3, 12):
        run.buffer.can_sample(length)
    run.add()
    graph.replay()
    assert distinct(batch["step"]) == {(1, 2), (2, 3), (3, 4)}


def test_a_call_on_another_stream_waits_for_the_last(backend):
    run = Counting(backend, capacity=2)
    run.buffer.sample(1, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        run.add()
    assert run.buffer.sample(1, 1)["step"].item() == 4


def test_cuda_graphs_of_the_compiler(backend):
    graphed, eager = Counting(backend), Counting(backend)
    step = torch.compile(
        lambda: graphed.buffer.sample(8, 2)["step"] * 2, fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(6):
        assert torch.equal(step(), eager.buffer.sample(8, 2)["step"] * 2)
        graphed.add()
        eager.add()


def test_storage_past_4_gib(backend):
    rows, width = 4400, 1 << 20
    if torch.cuda.mem_get_info()[0] < 1.5 * rows * width:
        pytest.skip("needs 7 GB of free GPU memory")
    buffer = ReplayBuffer(rows, backend=backend)
    numbers = (torch.arange(rows, device="cuda") % 251).byte()
    for part in numbers.split(200):
        buffer.extend({"x": part[:, None].expand(-1, width), "is_last": part > 255})
    buffer.update([rows - 1], {"x": numbers[-1:, None].expand(-1, width)})
    for batch in (buffer.sample(64, 2), buffer.read([0, 2047, 4095, rows - 2], 2)):
        assert (batch["x"] == numbers[batch["id"]][..., None]).all()


def test_a_failed_allocation_leaves_nothing_behind(backend):
    buffer = ReplayBuffer(1e8, backend=backend)
    before = torch.cuda.memory_allocated()
    with pytest.raises(MemoryError, match="device='cpu'"):
        buffer.add({"small": 1.0, "large": np.zeros(100_000), "is_last": False})
    assert torch.cuda.memory_allocated() <= before


def test_a_buffer_on_a_gpu_that_is_not_current(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    buffer = ReplayBuffer(4, device="cuda:1", backend=backend)
    buffer.add({"x": torch.ones((), device="cuda:0"), "is_last": False})
    x = buffer.sample(1, 1)["x"]
    assert (x.item(), x.device.index, torch.cuda.current_device()) == (1, 1, 0)
