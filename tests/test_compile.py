"""Sampling inside torch.compile."""

import numpy as np
import pytest
import torch

from gpu_replay import (
    Epochs,
    Hindsight,
    NotEnoughData,
    Online,
    PerEpisode,
    Prioritized,
    Quantize,
    Read,
    Recent,
)
from gpu_replay.sampling import compiling

from .helpers import assert_same_bits, numbered

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def make(target, seed=0):
    buffer = target.buffer(64, seed=seed, codecs={("obs", "image"): Quantize()})
    grow(buffer, 0)
    return buffer


def grow(buffer, start):
    steps = numbered([3, 7], start)
    image = steps["step"].astype(np.uint8)[:, None].repeat(4, 1)
    buffer.extend(steps | {"obs": {"image": image}, "reward": steps["step"]})


HINDSIGHT = Hindsight(torch.sub, goal="step", achieved="step", terminated=torch.eq)
CALLS = {
    "windows": lambda b: b.sample(5, 4, pad="edge", shift={"reward": -1}, time_major=True),
    "per episode": lambda b: b.sample(5, 2, cross_episodes=True, by=PerEpisode()),
    "reads": lambda b: b.sample(5, 3, fields={"a": Read("obs", 1, stack=2), "b": "reward"}),
    "transitions": lambda b: b.sample_transitions(5, n_step=2, gamma=0.5),
    "episodes": lambda b: b.sample_episodes(2, 8, replace=False),
    "read": lambda b: b.read(b.sample(3, 3)["id"][:, 0], 2),
    "prioritized": lambda b: b.sample(5, 2, burn_in=1, by=Prioritized(0.5, 0.25)),
    "recent": lambda b: b.sample_transitions(5, by=Recent(4)),
    "online": lambda b: b.sample(5, 2, by=Online()),
    "epochs": lambda b: b.sample_transitions(5, by=Epochs()),
    "hindsight": lambda b: b.sample_transitions(5, hindsight=HINDSIGHT),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_compiled_call_gives_the_eager_batches(target, call):
    buffer, twin = make(target), make(target)
    compiled = torch.compile(lambda: call(buffer), fullgraph=True, backend="aot_eager")
    for turn in range(1, 4):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_bits(compiled(), call(twin))
        for each in (buffer, twin):
            grow(each, 10 * turn)


def test_two_draws_in_a_compiled_learner_stay_two_and_in_order(target):
    def loss(buffer, weight):
        first, second = buffer.sample(6, 3), buffer.sample(6, 3)
        buffer.sample(6, 3)
        return ((first["obs", "image"] - 2 * second["obs", "image"]) * weight).sum()

    buffer, twin = make(target), make(target)
    weight = torch.ones(4, requires_grad=True, device=target.device)
    compiled = torch.compile(loss, fullgraph=True)
    for _ in range(3):
        got, wanted = (
            torch.autograd.grad(f(b, weight), weight) for f, b in ((compiled, buffer), (loss, twin))
        )
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_out_inside_a_compiled_function(target, backend):
    buffer, twin = make(target), make(target)
    out = buffer.sample(5, 3)
    twin.sample(5, 3)
    torch.compile(lambda: buffer.sample(5, 3, out=out), fullgraph=True, backend=backend)()
    assert_same_bits(out, twin.sample(5, 3))


def test_buffers_sizes_and_gamma_may_vary(target):
    def call(buffer, batch_size, length, gamma):
        return buffer.sample(batch_size, length), buffer.sample_transitions(batch_size, gamma=gamma)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    pairs = [(make(target, seed), make(target, seed)) for seed in (0, 1)]
    for turn, options in enumerate([(2, 2, 0.5), (3, 3, 0.25), (4, 4, 0.75), (5, 2, 0.5)]):
        buffer, twin = pairs[turn % 2]
        for got, wanted in zip(compiled(buffer, *options), call(twin, *options), strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_beta_changes_without_recompiling(target, kind):
    buffer, twin = make(target), make(target)
    for each in (buffer, twin):
        each.update_priorities(np.arange(10), np.arange(10) + 1)

    def call(buffer, beta):
        return buffer.sample_transitions(8, by=Prioritized(0.5, beta))["weight"]

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for turn, beta in enumerate(np.linspace(0.25, 1, 7).tolist()):
        # Dynamo takes a number for a constant until it has seen it change once.
        with torch._dynamo.config.patch(error_on_recompile=turn > (kind is float)):
            torch.testing.assert_close(compiled(buffer, kind(beta)), call(twin, beta))


def test_a_compiled_call_follows_a_change_of_the_fields(target):
    buffer, other = target.buffer(4), target.buffer(4)
    buffer.add({"a": np.uint8(1), "b": np.uint8(2), "is_last": False})
    other.add({"b": 3.5, "a": 400.5, "is_last": False})
    compiled = torch.compile(lambda: buffer.sample(1, 1)["a"], fullgraph=True, backend="aot_eager")
    assert compiled().item() == 1
    buffer.resize(4, dtypes={"a": torch.float32})
    buffer.update([0], {"a": [300.5]})
    assert compiled().item() == 300.5
    buffer.load_state_dict(other.state_dict())
    assert compiled().item() == 400.5


def test_a_compiled_call_raises_as_an_eager_one_does(target):
    buffer = make(target)
    compiled = torch.compile(lambda: buffer.sample(2, 9), fullgraph=True, backend="aot_eager")
    with pytest.raises(NotEnoughData):
        compiled()


def test_writes_break_the_graph_and_run_as_usual(target):
    def step(buffer, value):
        buffer.add({"x": value * 2, "is_last": False})
        batch = buffer.sample(2, 1)
        buffer.update(batch["id"], {"x": batch["x"] + 1})
        return batch["x"]

    buffer, twin = target.buffer(8), target.buffer(8)
    compiled = torch.compile(step, backend="aot_eager")
    for value in target.put(torch.arange(4.0)):
        assert torch.equal(compiled(buffer, value), step(twin, value))


def test_the_op_declares_what_it_changes(target):
    buffer = make(target)
    request = ("read", 2, False, None, (), None, 0, False, ("uniform", 0.0))
    ticket, _, outputs = compiling._prepare(buffer._handle.name, "", request)
    out = [
        torch.zeros((1, *shape[1:]), dtype=dtype, device=target.device)
        for _, shape, dtype in outputs
    ]
    handle = buffer._handle
    arguments = (handle.token, out, target.put([4]), None, handle.name, ticket, 1, 0.0)
    assert set(torch.library.opcheck(compiling.sample_op, arguments).values()) == {"SUCCESS"}
