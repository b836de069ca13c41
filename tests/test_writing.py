"""Cases of writing that replay buffers are known to get wrong, each with its right answer."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from gpu_replay import Quantize

from .helpers import filled, leaves, numbered, snapshot, transition


def step(**changes):
    values = {
        "vector": np.ones(3, np.float32),
        "matrix": np.ones((2, 3), np.float32),
        "byte": np.uint8(1),
        "short": np.int16(1),
        "int": np.int32(1),
        "half": np.float16(1),
        "switch": True,
        "pixel": np.float32(0.5),
        "reward": 0,
        "is_last": False,
    }
    return {key: value for key, value in (values | changes).items() if value is not ...}


@pytest.fixture
def full(target):
    buffer = target.buffer(2, codecs={"pixel": Quantize()})
    for number in range(3):
        buffer.add(step(int=np.int32(number)))
    return buffer


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("vector", np.ones(1, np.float32), r"\(3,\), got \(1,\)"),
        ("vector", 1.0, r"\(3,\), got \(\)"),
        ("vector", torch.ones(1, 3), r"got \(1, 3\)"),
        ("matrix", np.ones((3, 2), np.float32), r"\(2, 3\), got \(3, 2\)"),
        ("matrix", [[1, 2, 3], [4]], "expected"),
        ("byte", 0.7, "uint8.*0.7"),
        ("byte", -1, "uint8.*-1"),
        ("byte", float("nan"), "uint8.*nan"),
        ("byte", np.float32(1), "uint8.*float32"),
        ("byte", np.int8(1), "uint8.*int8"),
        ("short", 70000, "int16.*70000"),
        ("int", 2**40, "int32"),
        ("int", 2**70, "object"),
        ("int", torch.tensor(1), "int32.*int64"),
        ("half", 1e6, "float16"),
        ("reward", 1e300, "float32"),
        ("switch", 2, "bool"),
        ("pixel", 255.0, "from 0.0 to 1.0.*255"),
        ("pixel", np.float32("nan"), "nan"),
        ("pixel", np.int64(1), "int64"),
        ("vector", None, "object"),
        ("vector", np.ones(3, np.complex64), "complex64"),
        ("vector", torch.ones(3).to_sparse(), "dense"),
        ("vector", ..., "missing"),
        ("extra", 1.0, "not among"),
        ("is_last", 2, "0/1"),
        ("is_last", 0.5, "0/1"),
        ("is_last", [False, False], "shape"),
        ("id", 1, "a batch has"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(full, key, value, words):
    before = snapshot(full)
    with pytest.raises(ValueError, match=f"'{key}'.*{words}"):
        full.add(step(**{key: value}))
    assert snapshot(full) == before


def test_values_that_fit_are_accepted(full):
    wide = np.array([0.1, 0.2, 0.3], ">f8")
    full.add(step(vector=wide, byte=255, short=np.int8(-3), int=2.0, reward=0.5, is_last=[1]))
    row = full.read([3], 1)[0, 0]
    assert row["vector"].tolist() == wide.astype(np.float32).tolist()
    assert [row[k].item() for k in ("byte", "short", "int", "reward")] == [255, -3, 2, 0.5]
    assert row["is_last"]


def test_the_first_write_fixes_dtypes(target):
    buffer = target.buffer(4)
    first = {"a": 1.0, "b": 1, "c": True, "d": np.float64(1), "e": [0.5], "reward": np.int64(1)}
    buffer.add(first | {"is_first": True})
    batch = buffer.sample(1, 1)
    wanted = [torch.float32, torch.int64, torch.bool, torch.float64, torch.float32, torch.float32]
    assert [batch[key].dtype for key in first] == wanted


def test_done_without_flags_points_to_add_transition(target):
    with pytest.raises(ValueError, match="add_transition"):
        target.buffer(4).add({"obs": 1.0, "done": False})


def test_a_failed_first_write_fixes_nothing(target):
    buffer = target.buffer(4, num_envs=2, codecs={"obs": Quantize()})
    flags = {"is_last": [False, False]}
    with pytest.raises(ValueError, match="'obs'"):
        buffer.add(target.put({"obs": np.full((2, 5), 255.0), **flags}))
    with pytest.raises(ValueError, match="'reward'"):
        buffer.add({"obs": np.zeros((2, 4)), "reward": 0.0, **flags})
    with pytest.raises(ValueError, match="codecs"):
        buffer.add({"image": np.zeros((2, 4)), **flags})
    assert buffer.stats()["bytes"] == 0
    buffer.add({"obs": np.zeros((2, 3)), **flags})
    assert buffer.sample(1, 1)["obs"].shape == (1, 1, 3)


def test_a_masked_env_may_hold_anything(target):
    for place in (dict, target.put):
        buffer = target.buffer(8, num_envs=2, codecs={"obs": Quantize()})
        for _ in range(2):
            values = {"obs": np.array([np.nan, 1.0]), "is_last": np.array([7, 0])}
            buffer.add(place(values), **place({"mask": np.array([False, True])}))
        buffer.check()
        assert len(buffer) == 2
        assert buffer.sample(1, 2)["id"].tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda t: t["next"].pop("truncated"), "'truncated'.*missing"),
        (lambda t: t["next"].pop("reward"), "'reward' missing"),
        (lambda t: t.update(reward=t["next"].pop("reward")), "'reward'.*under 'next'"),
        (lambda t: t["next"].update(action=0), "'action'.*top level only"),
        (lambda t: t["next"].pop("obs"), "expected an observation"),
        (lambda t: t["next"].update(obs=[1, 2]), "'obs'.*shape"),
        (lambda t: t.update(is_first=True), "'is_first'"),
    ],
)
def test_a_bad_transition_is_named_and_changes_nothing(target, spoil, words):
    buffer = target.buffer(2)
    buffer.add_transition(transition(0, 0, 1))
    before, bad = snapshot(buffer), transition(1, 5, 2)
    spoil(bad)
    with pytest.raises(ValueError, match=words):
        buffer.add_transition(bad)
    assert snapshot(buffer) == before


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda b: b.add_episode(numbered([5])), "1 to 4 rows"),
        (lambda b: b.add_episode({"step": np.arange(0)}), "got 0"),
        (lambda b: b.add_episode(numbered([2, 2])), "one episode"),
        (lambda b: b.add_episode({"step": [1, 2], "is_terminal": [True]}), "is_terminal"),
        (lambda b: b.extend({"step": [1, 2, 3], "is_last": [0, 0]}), "'step'.*shape"),
        (lambda b: b.extend({"step": 1, "is_last": False}), r"\(T\)"),
        (lambda b: b.add([1, False]), "dict"),
        (lambda b: b.add({"step": 1, "is_last": False}, mask=[1, 1]), "mask"),
        (lambda b: b.update([2, 3], {"step": [1]}), "'step'.*shape"),
        (lambda b: b.update([2], {"step": [1], "is_last": [True]}), "is_last"),
        (lambda b: b.update([2.0], {"step": [1]}), "ids"),
    ],
)
def test_other_bad_writes_change_nothing(target, call, words):
    buffer = filled(target, 4, [6], finished=False)
    before = snapshot(buffer)
    with pytest.raises(ValueError, match=words):
        call(buffer)
    assert snapshot(buffer) == before


def test_nested_steps_may_be_dicts_tensordicts_or_flat(target):
    buffer = target.buffer(8, codecs={("obs", "image"): Quantize(0, 255)})
    nested = {"obs": {"image": np.uint8(3), "state": 1.0}, "action": {"arm": 2}, "is_last": False}
    buffer.add(nested)
    buffer.add(TensorDict(target.put(nested)))
    buffer.add({"is_last": 0, ("action", "arm"): 2, ("obs", "state"): 1.0, ("obs", "image"): 3.0})
    batch = buffer.sample(1, 3, shift={"action": -1})
    assert batch["obs", "image"].tolist() == [[3, 3, 3]]
    assert batch["action", "arm"].tolist() == [[0, 2, 2]]
    assert set(leaves(buffer.sample_transitions(1)["next"])) == {
        *(("obs", "image"), ("obs", "state"), "terminated", "truncated")
    }


def test_nothing_aliases_the_storage_or_another_batch(target):
    buffer = target.buffer(4)
    for obs in (np.ones(3, np.float32), target.put(torch.ones(3))):
        buffer.add({"obs": obs, "is_last": False})
        obs += 5
    first = buffer.sample(2, 2)
    kept = first.clone()
    for tensor in leaves(buffer.sample(2, 2)).values():
        tensor.zero_()
    assert (first == kept).all()
    assert (buffer.sample(2, 2) == kept).all()
    assert (kept["obs"] == 1).all()


@pytest.mark.large
def test_a_view_keeps_a_large_batch_from_being_reused(target):
    buffer = target.buffer(2)
    buffer.extend({"obs": torch.arange(2.0)[:, None].expand(2, 300_000), "is_last": [0, 0]})
    view, array = buffer.read([0], 1)["obs"][0, 0, :5], buffer.read([0], 1)["obs"].cpu().numpy()
    for _ in range(4):
        assert (buffer.read([1], 1)["obs"] == 1).all()
    assert not view.any()
    assert not array.any()


@pytest.mark.large
@pytest.mark.parametrize("kept", ["obs", ("next", "obs")])
def test_either_observation_keeps_a_large_batch_from_being_reused(target, kept):
    buffer = target.buffer(2)
    buffer.extend({"obs": torch.arange(2.0)[:, None].expand(2, 300_000), "is_last": [0, 0]})
    tensor = buffer.sample_transitions(1)[kept].fill_(7)
    for _ in range(6):
        batch = buffer.sample_transitions(1)
        assert [batch[key].unique().tolist() for key in ("obs", ("next", "obs"))] == [[0], [1]]
    assert (tensor == 7).all()


def test_inputs_keep_no_autograd_graph_alive(target):
    buffer = target.buffer(4)
    weight = torch.ones(3, requires_grad=True, device=target.device)
    alive = weakref.ref(weight)
    for _ in range(2):
        buffer.add({"obs": weight * 2, "is_last": False})
    buffer.update([0], {"obs": weight[None] * 3})
    del weight
    assert alive() is None
    obs = buffer.sample(1, 2)["obs"]
    assert not obs.requires_grad
    assert obs[0, :, 0].tolist() == [3, 2]


def test_inference_mode_may_come_and_go(target):
    with torch.inference_mode():
        buffer = target.buffer(8, codecs={"pixel": Quantize()})
        values = target.put({"obs": torch.ones(2), "pixel": torch.ones(2), "is_last": [0, 0]})
        buffer.extend(values)
        out = buffer.sample(1, 2)
    buffer.extend(values)
    buffer.update([0], {"obs": [1.0]})
    weight = torch.ones((), requires_grad=True, device=target.device)
    (buffer.sample(1, 2)["obs"] * weight).sum().backward()
    assert weight.grad == 2
    assert buffer.sample(1, 2, out=out)["pixel"].tolist() == [[1, 1]]


def test_a_buffer_too_large_says_what_it_needs(target):
    buffer = target.buffer(2e9)
    with pytest.raises(MemoryError, match=r"'image' 24\.6 TB.*'reward' 8\.0 GB.*Quantize"):
        buffer.add({"image": np.zeros((64, 64, 3), np.uint8), "reward": 0, "is_last": False})
    assert (len(buffer), buffer.stats()["bytes"]) == (0, 0)


def test_dropping_a_buffer_frees_it_without_the_garbage_collector(target):
    gc.disable()
    try:
        buffer = filled(target, 8, [4])
        buffer.sample(1, 2)
        storage = weakref.ref(buffer._writer.backend.storage)
        del buffer
        assert storage() is None
    finally:
        gc.enable()


def test_write_back_to_an_evicted_row_is_dropped(target):
    buffer = filled(target, 4, [5])
    buffer.update([0, 2, -1, 5], {"step": [100, 102, 103, 104]})
    assert buffer.sample(1, 4)["step"].tolist() == [[1, 102, 3, 4]]


def test_the_last_duplicate_wins_in_every_field(target):
    buffer = target.buffer(4)
    buffer.extend({"a": np.zeros((3, 40)), "b": np.zeros(3), "is_last": np.zeros(3)})
    turn = np.arange(600.0)
    buffer.update(np.arange(600) % 2, {"a": turn[:, None].repeat(40, 1), "b": turn})
    rows = buffer.sample(1, 3)[0]
    assert rows["b"].tolist() == [598, 599, 0]
    assert (rows["a"] == rows["b"][:, None]).all()


@pytest.mark.large
def test_one_thread_adds_while_another_samples(target):
    buffer = target.buffer(32, num_envs=2)

    def add(number):
        image = np.full((2, 50_000), number, np.int32)
        buffer.add({"image": image, "step": image[:, 0], "is_last": [False, False]})

    for number in range(4):
        add(number)
    enough = threading.Event()

    def keep_adding():
        number = 4
        while not enough.is_set():
            add(number)
            number += 1
        return number

    with ThreadPoolExecutor(1) as pool:
        adder, newest = pool.submit(keep_adding), set()
        try:
            while len(newest) < 100 and not adder.done():
                batch = buffer.sample(4, 4)
                assert (batch["image"] == batch["step"][..., None]).all()
                assert (batch["step"].diff() == 1).all()
                assert torch.equal(batch["step"].long(), batch["id"] // 2)
                newest.add(batch["step"].max().item())
        finally:
            enough.set()
    assert buffer.stats()["rows_added"] == 2 * adder.result()


def _read_only(x):
    x.flags.writeable = False
    return x


def _unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 4, np.uint8), 4)
    moved[...] = x
    return moved


@pytest.mark.large
@pytest.mark.parametrize("width", [2048, 2049])
@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray, _read_only, _unaligned])
def test_a_large_update_keeps_every_bit_and_its_last_duplicate(target, width, layout):
    buffer = target.buffer(100)
    buffer.extend({"x": np.zeros((120, width), np.float32), "is_last": np.zeros(120, bool)})
    rng = np.random.default_rng(0)
    ids, bits = rng.integers(0, 130, 300), rng.integers(-(2**31), 2**31, (300, width), np.int32)
    buffer.update(ids, {"x": layout(bits.view(np.float32))})
    wanted = np.zeros((130, width), np.int32)
    for i, row in zip(ids, bits, strict=True):
        wanted[i] = row
    assert np.array_equal(buffer.read([20], 100)["x"][0].view(torch.int32).cpu(), wanted[20:120])
