"""Frame stacks: rebuilt from single frames, and taken as Gymnasium's wrapper emits them."""

import pickle

import numpy as np
import pytest
import torch

from gpu_replay import FrameStack, Narrow, OneHot, Quantize, Read

from .helpers import distinct, numbered, snapshot, transition


def stacks(frames, pad="edge", depth=3):
    padded = [frames[0] * (pad == "edge")] * (depth - 1) + list(frames)
    return np.array([padded[i : i + depth] for i in range(len(frames))])


def pairs(buffer, count=200, **options):
    batch = buffer.sample_transitions(count, **options)
    return distinct(torch.cat([batch["obs"].flatten(1), batch["next", "obs"].flatten(1)], 1))


def refused(buffer, method, *arguments):
    with pytest.raises(ValueError, match="FrameStack"):  # noqa: PT012
        getattr(buffer, method)(*arguments)
        buffer.check()


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize(("pad", "a", "b"), [("edge", 1, 4), ("zero", 0, 0)])
def test_a_stack_holds_nothing_of_the_episode_before(target, pad, a, b, terminal):
    buffer, steps = target.buffer(8), numbered([3, 2], 1)
    buffer.extend(steps | {"is_terminal": steps["is_last"] & terminal})
    fields = {"obs": Read("step", stack=3, pad=pad)}
    wanted = {(a, a, 1, a, 1, 2), (a, 1, 2, 1, 2, 3), (b, b, 4, b, 4, 5)}
    assert pairs(buffer, fields=fields) == wanted


def test_a_row_whose_earlier_frames_were_evicted_is_not_drawn(target):
    buffer = target.buffer(5, codecs={"obs": FrameStack(3)})
    buffer.extend({"obs": stacks(np.arange(1, 8)), "is_last": np.zeros(7)})
    assert pairs(buffer) == {(3, 4, 5, 4, 5, 6), (4, 5, 6, 5, 6, 7)}
    assert distinct(buffer.sample(64, 1)["obs"][:, 0, 0]) == {3, 4, 5}


@pytest.mark.parametrize("how", ["add", "add_transition", "extend", "extend_transitions"])
@pytest.mark.parametrize("pad", ["edge", "zero"])
def test_gymnasiums_stacks_come_back_as_they_went_in(target, how, pad):
    gym = pytest.importorskip("gymnasium")
    padding, count = {"edge": "reset"}.get(pad, pad), 14 if target.slow else 60

    def make():
        env = gym.make("CartPole-v1", max_episode_steps=5)
        return gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)

    envs = gym.vector.SyncVectorEnv([make, make])
    obs, ended = envs.reset(seed=0)[0], np.zeros(2, bool)
    rows, moves, masks, wanted = [], [], [], set()
    for t in range(count):
        rows.append({"obs": obs, "is_last": ended})
        then, reward, terminated, truncated, _ = envs.step(np.array([t % 2, 1]))
        moves.append(transition(obs, np.zeros(2), then, reward, terminated, truncated))
        masks.append(~ended)
        if t < count - 1 or "transition" in how:
            wanted |= set(
                map(tuple, np.concatenate([obs, then], 1).reshape(2, -1)[~ended].tolist())
            )
        obs, ended = then, terminated | truncated

    buffer = target.buffer(400, num_envs=2, codecs={"obs": FrameStack(4, pad)})
    if how == "add":
        for t, row in enumerate(rows):
            buffer.add(target.put(row) if t % 2 else row)
    elif how == "add_transition":
        for move, mask in zip(moves, masks, strict=True):
            buffer.add_transition(move, mask=mask)
    else:
        items = (
            rows if how == "extend" else [m for m, k in zip(moves, masks, strict=True) if k.all()]
        )
        for part in (items[:2], items[2:9], items[9:]):
            joined = torch.utils._pytree.tree_map(lambda *x: np.stack(x, 1), *part)
            getattr(buffer, how)(target.put(joined))
    buffer.check()
    assert pairs(buffer, 20 * len(wanted)) == wanted
    assert buffer.stats()["field_bytes"]["obs"] == 401 * 4 * 4


@pytest.mark.parametrize("pad", ["edge", "zero"])
@pytest.mark.parametrize("spoiled", [0, 1])
def test_a_stack_that_would_not_be_rebuilt_is_refused(target, pad, spoiled):
    good = stacks(np.arange(1, 6), pad)
    bad = good.copy()
    bad[:, spoiled] += 10
    cases = [
        ("add", {"obs": bad[2], "is_last": False}),
        ("add", {"obs": good[3], "is_last": False}),  # A step was skipped.
        ("add", {"obs": good[2], "is_first": True}),
        ("add", {"obs": bad[0], "is_first": True}),
        ("extend", {"obs": np.stack([good[2], bad[3]]), "is_last": [0, 0]}),
        ("add_episode", {"obs": good[1:]}),
        ("add_episode", {"obs": np.stack([good[0], bad[1]])}),
        ("add_transition", transition(good[1], 0, bad[2])),
        ("add_transition", transition(good[2], 0, good[3])),
    ]
    for method, step in cases:
        buffer = target.buffer(8, codecs={"obs": FrameStack(3, pad)})
        buffer.add_transition(transition(good[0], 0, good[1]))
        before = snapshot(buffer)
        if method != "add_transition":
            zeros = np.zeros(step["obs"].shape[:-1], int)
            step |= {"action": zeros, "reward": zeros}
        refused(buffer, method, target.put(step))
        assert snapshot(buffer) == before


def test_a_reset_to_the_same_frame_starts_a_new_episode(target):
    buffer = target.buffer(8, codecs={"obs": FrameStack(2)})
    buffer.add_transition(transition([1, 1], 0, [1, 2]))
    buffer.add_transition(transition([2, 2], 0, [2, 3]))
    assert pairs(buffer) == {(1, 1, 1, 2), (2, 2, 2, 3)}


def test_a_masked_env_may_hold_anything_and_a_tiny_ring_works(target):
    buffer = target.buffer(2, num_envs=2, codecs={"obs": FrameStack(3)})
    for stack in stacks(np.arange(1, 6)):
        buffer.add({"obs": np.array([stack, [7, 8, 9]]), "is_last": [0, 0]}, mask=[1, 0])
    buffer.check()
    assert buffer.stats()["rows_added"] == 5


def test_a_bad_first_stack_fixes_nothing(target):
    buffer = target.buffer(8, codecs={"obs": FrameStack(2)})
    with pytest.raises(ValueError, match="FrameStack's `pad`"):
        buffer.add(target.put({"obs": [0, 1], "is_last": False}))
    buffer.add({"obs": [[0.5], [0.5]], "is_last": False})
    assert buffer.sample(1, 1)["obs"].tolist() == [[[[0.5], [0.5]]]]


@pytest.mark.parametrize("codec", [Quantize(0, 255), Narrow(), OneHot()])
def test_each_frame_may_have_a_codec_and_be_transposed(target, codec):
    frames = np.eye(3, dtype=np.float32)[np.random.default_rng(0).integers(3, size=(4, 2, 5))]
    given = stacks(frames)
    buffer = target.buffer(8, codecs={"obs": FrameStack(3, codec=codec)})
    for t in range(3):  # One side is packed on the host, and the other on the device.
        sides = [target.put(x) if (t + i) % 2 else x for i, x in enumerate(given[t : t + 2])]
        buffer.add_transition(transition(sides[0], 0, sides[1]))
    buffer = target.loads(pickle.dumps(buffer))
    batch = buffer.sample(1, 4, fields={"hwc": "obs", "chw": Read("obs", channels_first=True)})
    assert np.array_equal(batch["hwc"][0].cpu(), given)
    assert torch.equal(batch["chw"], batch["hwc"].movedim(-1, -3))


def test_what_a_frame_stack_cannot_do_is_refused_by_name(target):
    buffer = target.buffer(8, codecs={"obs": FrameStack(2)})
    with pytest.raises(ValueError, match="'obs': expected 2 frames"):
        buffer.add({"obs": [1, 1, 1], "is_last": False})
    buffer.add({"obs": [1, 1], "is_last": False})
    refused(buffer, "update", [0], {"obs": [[2, 2]]})
    with pytest.raises(ValueError, match="takes no shift or stack"):
        buffer.sample(1, 1, shift={"obs": 1})
    with pytest.raises(ValueError, match="'action': expected an observation"):
        target.buffer(8, codecs={"action": FrameStack(1)}).add({"action": [1], "is_last": 0})
    for options in ({"pad": "reset"}, {"pad": "zero", "codec": Quantize(-1, 1)}, {"codec": 3}):
        with pytest.raises(ValueError, match=next(iter(options))):
            FrameStack(2, **options)


@pytest.mark.large
@pytest.mark.parametrize("size", [8, 40, 100])
@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pad", ["edge", "zero"])
def test_large_batches_have_both_stacks_right(target, pad, dtype, size):
    buffer = target.buffer(16, num_envs=1)
    frames = torch.arange(1, 11, dtype=torch.uint8)[:, None].expand(1, 10, 6000)
    buffer.extend({"obs": frames, "is_last": torch.arange(10)[None] % 5 == 4})
    options = {"n_step": 3, "fields": {"obs": Read("obs", stack=4, pad=pad, dtype=dtype)}}
    fresh, out = (buffer.sample_transitions(size, **options) for _ in range(2))
    for batch in (fresh, buffer.sample_transitions(size, **options, out=out)):
        now = batch["id"][:, None]
        first = now // 5 * 5
        for level, newest in ((batch, now), (batch["next"], torch.minimum(now + 3, first + 4))):
            rows = newest + torch.arange(-3, 1, device=now.device)
            wanted = torch.where(rows < first, (first + 1) * (pad == "edge"), rows + 1)
            assert level["obs"].dtype == (dtype or torch.uint8)
            assert (level["obs"] == wanted[..., None]).all()
