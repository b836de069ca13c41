"""Cases of sampling that replay buffers are known to get wrong, each with its right answer."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from gpu_replay import NotEnoughData, PerEpisode

from .helpers import assert_same_bits, distinct, filled, leaves, numbered, transition


def test_no_window_crosses_the_write_position(target):
    buffer = target.buffer(8)
    for step in range(11):
        buffer.add({"step": step, "is_last": False})
    for cross in (False, True):
        windows = distinct(buffer.sample(100, 3, cross_episodes=cross)["step"])
        assert windows == {(start, start + 1, start + 2) for start in range(3, 9)}


def test_the_leftover_of_an_evicted_episode_is_skipped(target):
    buffer = filled(target, 8, [5, 6])
    for options in ({}, {"pad": "zero"}, {"by": PerEpisode()}):
        assert distinct(buffer.sample(64, 3, **options)["step"][:, 0]) == {5, 6, 7, 8}


def test_windows_cross_episode_ends_only_on_request(target):
    buffer = filled(target, 16, [4, 3])
    assert distinct(buffer.sample(64, 3)["step"][:, 0]) == {0, 1, 4}
    batch = buffer.sample(64, 3, cross_episodes=True)
    assert distinct(batch["step"][:, 0]) == {0, 1, 2, 3, 4}
    assert torch.equal(batch["is_first"], (batch["step"] == 0) | (batch["step"] == 4))
    assert torch.equal(batch["is_last"], (batch["step"] == 3) | (batch["step"] == 6))


@pytest.mark.parametrize(("pad", "padded"), [("zero", (1, 2, 0, 0)), ("edge", (1, 2, 2, 2))])
def test_a_short_episode_is_padded_and_write_back_skips_the_padding(target, pad, padded):
    buffer = target.buffer(16)
    buffer.extend(numbered([2, 6], start=1))
    assert distinct(buffer.sample(32, 4)["step"][:, 0]) == {3, 4, 5}
    batch = buffer.sample(32, 4, pad=pad)
    assert batch.batch_size == (32, 4)
    short = batch[batch["step"][:, 0] == 1]
    assert distinct(short["step"]) == {padded}
    assert distinct(short["valid"]) == {(True, True, False, False)}
    assert distinct(short["id"]) == {(0, 1, -1, -1)}
    buffer.update(short["id"], {"step": torch.where(short["valid"], 50, 99)})
    assert buffer.read(range(8), 1)["step"][:, 0].tolist() == [50, 50, 3, 4, 5, 6, 7, 8]


def test_with_nothing_to_draw_the_error_gives_the_longest_episode(target):
    buffer = target.buffer(16)
    assert not buffer.can_sample(1)
    with pytest.raises(NotEnoughData, match="empty"):
        buffer.sample(1, 3)
    buffer.extend(numbered([2, 2, 2]))
    assert (buffer.can_sample(2), buffer.can_sample(3)) == (True, False)
    for _ in range(2):
        with pytest.raises(NotEnoughData, match="longest episode has 2"):
            buffer.sample(1, 3)
    buffer.extend(numbered([3], start=6))
    assert buffer.sample(1, 3)["step"].tolist() == [[6, 7, 8]]


@pytest.mark.large
def test_one_valid_window_in_a_million_rows_is_found(target):
    buffer = filled(target, 1_000_003, [2] * 300_000 + [3] + [2] * 200_000)
    assert distinct(buffer.sample(64, 3)["step"]) == {(600_000, 600_001, 600_002)}


def test_a_window_comes_from_one_env(target):
    buffer = target.buffer(30, num_envs=3)
    for step in range(6):
        buffer.add({"obs": np.arange(3) * 10 + step, "is_last": [False] * 3})
    starts = [env * 10 + step for env in range(3) for step in range(3)]
    assert distinct(buffer.sample(100, 4)["obs"]) == {tuple(range(s, s + 4)) for s in starts}


@pytest.mark.parametrize("announced", [True, False])
def test_the_final_observation_is_kept_and_a_reset_is_no_transition(target, announced):
    buffer = target.buffer(16)
    buffer.add_transition(transition(10, 0, 11))
    buffer.add_transition(transition(11, 1, 12, truncated=announced))
    buffer.add_transition(transition(20, 2, 21, terminated=True, truncated=True))
    assert len(buffer) == 5
    batch = buffer.sample_transitions(32)
    keys = ["obs", "action", *[("next", key) for key in ("obs", "terminated", "truncated")]]
    got = distinct(torch.stack([batch[key].long() for key in keys], 1))
    assert got == {(10, 0, 11, 0, 0), (11, 1, 12, 0, 1), (20, 2, 21, 1, 0)}


def test_observations_share_a_row_by_their_bits(target):
    buffer = target.buffer(16)
    buffer.add_transition(transition(1.0, 0, float("nan")))
    buffer.add_transition(transition(float("nan"), 0, 0.0))
    assert len(buffer) == 3
    buffer.add_transition(transition(-0.0, 0, 2.0))
    assert len(buffer) == 5


@pytest.mark.parametrize(
    ("end", "bootstrap"), [({"truncated": True}, 0.25), ({"terminated": True}, 0.0), ({}, 0.25)]
)
def test_n_step_is_cut_at_the_end_or_the_newest_row(target, end, bootstrap):
    buffer = target.buffer(16)
    for step, reward in enumerate([1.0, 2.0, 4.0]):
        buffer.add_transition(transition(step, 0, step + 1, reward, **(end if step == 2 else {})))
    if end:
        buffer.add_transition(transition(3, 0, 9, float("nan")))
    batch = buffer.sample_transitions(32, n_step=3, gamma=0.5)
    second = batch[batch["obs"] == 1]
    assert distinct(second["next", "reward"]) == {4.0}
    assert distinct(second["next", "obs"]) == {3}
    assert distinct(second["bootstrap"]) == {bootstrap}
    assert distinct(second["next", "truncated"]) == {"truncated" in end}
    assert distinct(batch[batch["obs"] == 0]["next", "reward"]) == {3.0}


@pytest.mark.parametrize("n_step", [8, 9, 17, 100])
def test_a_long_return_sums_each_step_once(target, n_step):
    buffer, steps = target.buffer(32), numbered([21, 4])
    buffer.extend(steps | {"reward": 2.0 ** steps["step"]})
    for gamma in (0.5, 0.25):
        batch = buffer.sample_transitions(64, n_step=n_step, gamma=gamma)
        columns = batch["step"], batch["next", "step"], batch["next", "reward"], batch["bootstrap"]
        for now, then, reward, bootstrap in torch.column_stack(columns).tolist():
            assert then == min(now + n_step, 20 if now < 20 else 24)
            terms = [2 ** (now + 1 + k) * gamma**k for k in range(int(then - now))]
            assert (reward, bootstrap) == (sum(terms), gamma ** len(terms))


def test_gamma_may_change_on_every_call(target):
    buffer = target.buffer(16)
    buffer.add_transition(transition(0, 0, 1, 1.0))
    for gamma in (0.5, 1, 0.0, 0.25):
        assert buffer.sample_transitions(1, gamma=gamma)["bootstrap"].tolist() == [gamma]


@pytest.mark.parametrize("width", [(), (1,), (5,)])
def test_the_previous_action_at_any_width(target, width):
    buffer = target.buffer(16)
    for action in (10, 11, 12, 13):
        buffer.add({"action": np.full(width, action), "is_last": action == 12})
    previous = buffer.read([0, 2], 2, cross_episodes=True, shift={"action": -1})["action"]
    assert previous.shape == (2, 2, *width)
    assert distinct(previous.reshape(4, -1).T) == {(0, 10, 11, 0)}


def test_a_row_whose_previous_row_is_evicted_is_not_drawn(target):
    buffer = filled(target, 4, [6])
    assert distinct(buffer.sample(32, 1, shift={"step": -1})["step"]) == {(2,), (3,), (4,)}


def test_after_a_wrap_what_no_transition_supplied_is_zero(target):
    buffer = target.buffer(4)
    for step in range(9):
        buffer.add_transition(transition(step, 7.0, step + 1, 7.0))
    buffer.add_transition(transition(50, 1.0, 51, 2.0, terminated=True))
    rows = buffer.read([9], 3, cross_episodes=True)
    assert rows["obs"].tolist() == [[9, 50, 51]]
    assert rows["action"].tolist() == [[0, 1, 0]]
    assert rows["reward"].tolist() == [[7, 0, 2]]


def test_episodes_are_whole_finished_and_never_cut(target):
    buffer = filled(target, 12, [3, 2, 4, 5], finished=False)
    batch = buffer.sample_episodes(2, 4, replace=False)
    assert distinct(batch["step"]) == {(3, 4, 0, 0), (5, 6, 7, 8)}
    with pytest.raises(NotEnoughData, match="2 whole"):
        buffer.sample_episodes(3, 5, replace=False)
    with pytest.raises(ValueError, match="longest has 4"):
        buffer.sample_episodes(1, 3)


def test_reading_leaves_the_random_stream_alone(target):
    buffer, twin = filled(target, 64, [50]), filled(target, 64, [50])
    buffer.read([3], 2)
    with pytest.raises(NotEnoughData):
        buffer.sample(4, 60)
    assert_same_bits(buffer.sample(8, 2), twin.sample(8, 2))


def test_a_batch_is_an_ordinary_tensordict_that_shares_no_state(target):
    buffer = filled(target, 16, [9])
    first, second = buffer.sample_transitions(3), buffer.sample_transitions(3)
    first.names = ["batch"]
    first["next", "extra"] = first["id"]
    first.lock_()
    for batch in (second, buffer.sample_transitions(3)):
        for level in (batch, batch["next"]):
            assert vars(level).keys() == vars(TensorDict({}, [3], device=target.device)).keys()
            assert (level.names, level.is_locked, "extra" in level) == ([None], False, False)


def test_out_is_filled_in_place_with_the_same_batch(target):
    buffer, twin = filled(target, 64, [3, 50]), filled(target, 64, [3, 50])
    for call in (
        lambda b, **out: b.sample(8, 5, pad="zero", time_major=True, **out),
        lambda b, **out: b.sample_transitions(8, n_step=2, **out),
        lambda b, **out: b.sample_episodes(3, 50, **out),
        lambda b, **out: b.read([4, 7], 3, **out),
    ):
        out = call(buffer).apply(torch.ones_like)
        call(twin)
        addresses = [tensor.data_ptr() for tensor in leaves(out).values()]
        assert call(buffer, out=out) is out
        assert addresses == [tensor.data_ptr() for tensor in leaves(out).values()]
        assert_same_bits(out, call(twin))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: out[:2],
        lambda out: out.transpose(0, 1),
        lambda out: out.exclude("step"),
        lambda out: out.set("step", out["step"].int()),
        lambda out: out.set("step", out["id"]),
        lambda out: out.to("meta"),
        lambda out: out.to_dict(),
    ],
)
def test_a_wrong_out_is_refused(target, spoil):
    buffer = filled(target, 16, [9])
    out = spoil(buffer.sample(4, 4))
    with pytest.raises(ValueError, match="out"):
        buffer.sample(4, 4, out=out)


def test_autograd_notices_an_overwritten_out(target):
    buffer = target.buffer(8)
    buffer.extend({"obs": np.ones(4, np.float32), "is_last": np.zeros(4)})
    batch = buffer.sample(2, 2)
    loss = (batch["obs"] * torch.ones((), requires_grad=True, device=target.device)).sum()
    buffer.sample(2, 2, out=batch)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("call", "names"),
    [
        (lambda b: b.sample(0, 2), "batch_size"),
        (lambda b: b.sample(2, 2.5), "length"),
        (lambda b: b.sample(2, [2]), "length"),
        (lambda b: b.sample(2, 2, pad="mirror"), "pad"),
        (lambda b: b.sample(2, 2, pad="zero", cross_episodes=True), "cross_episodes"),
        (lambda b: b.sample(2, 2, shift={"acton": -1}), "acton"),
        (lambda b: b.sample(2, 2, shift={"step": 0.5}), "shift"),
        (lambda b: b.sample(2, 2, shift=-1), "shift"),
        (lambda b: b.sample(2, 2, by=PerEpisode), "by"),
        (lambda b: b.sample_transitions(2, n_step=0), "n_step"),
        (lambda b: b.sample_transitions(2, gamma=1.5), "gamma"),
        (lambda b: b.sample_transitions(2, gamma=float("nan")), "gamma"),
        (lambda b: b.sample_transitions(2, gamma=None), "gamma"),
        (lambda b: b.sample_episodes(2, -1), "max_length"),
        (lambda b: b.read([[0]], 2), "ids"),
        (lambda b: b.read([0.5], 2), "ids"),
        (lambda b: b.read([8], 2), "newest row"),
    ],
)
def test_a_bad_option_is_named(target, call, names):
    with pytest.raises(ValueError, match=names):
        call(filled(target, 16, [9]))


def test_only_a_few_queues_are_kept_and_a_dropped_one_comes_back(target):
    buffer = filled(target, 20, [12])
    sizes = []
    for length in range(2, 10):
        buffer.sample(1, length)
        sizes.append(buffer.stats()["bookkeeping_bytes"])
    assert sizes[0] < sizes[3] == sizes[-1]
    buffer.extend(numbered([1] * 16 + [2], start=12))
    assert distinct(buffer.sample(32, 2)["step"]) == {(10, 11), (28, 29)}


@pytest.mark.parametrize("options", [{}, {"cross_episodes": True}, {"pad": "zero"}])
def test_long_windows_are_right_whether_or_not_they_pass_the_end_of_the_ring(target, options):
    buffer = target.buffer(3 * 40, num_envs=3)
    t = np.arange(55)[None].repeat(3, 0)
    number = 3 * t + np.arange(3)[:, None]
    wide = number[..., None, None] + np.arange(6).reshape(2, 3)
    rows = {"x": number, "wide": wide, "odd": t[..., None] % 2 == 1, "none": wide[..., :0]}
    buffer.extend(rows | {"is_last": t == 39, "is_terminal": t == 39})
    starts = range(15, 39 if options.get("cross_episodes") else 24)
    first = buffer.read([45, 46], 17, **options)
    calls = [
        (buffer.read([3 * s + 2, 46], 17, **options, out=first.clone() if s % 2 else None), s)
        for s in (*starts[7:11], starts[-1])
    ]
    for batch, start in (*calls, (first, 15), (buffer.sample(2, 17, **options), None)):
        assert all(value.is_contiguous() for value in batch.values())
        batch = batch.cpu()
        ids, valid = batch["id"], batch["valid"]
        assert start in (None, ids[0, 0] // 3)
        assert (ids.diff() == 3)[valid[:, 1:]].all()
        assert torch.equal(batch["x"], ids * valid)
        assert torch.equal(batch["wide"][..., 1, 2], (ids + 5) * valid)
        assert torch.equal(batch["odd"][..., 0], (ids // 3 % 2 == 1) & valid)
        assert torch.equal(batch["is_first"], ids // 3 == 40)
        assert torch.equal(batch["is_last"], ids // 3 == 39)
        assert torch.equal(batch["is_terminal"], ids // 3 == 39)
