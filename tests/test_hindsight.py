"""Hindsight relabelling."""

import numpy as np
import pytest
import torch

from gpu_replay import Hindsight, Mixture, NotEnoughData, Prioritized, Read

from .helpers import assert_shares, distinct, transition

GOAL = ("obs", "desired_goal")


def near(achieved, goal):
    return (achieved == goal).all(-1).float()


def walk(buffer, places, finished=True, terminated=False):
    """An episode through these places, after the goal 99, with a reward of -5 for each step."""
    seen = [{"achieved_goal": [float(x)], "desired_goal": [99.0]} for x in places]
    for t in range(1, len(places)):
        end = finished and t == len(places) - 1
        buffer.add_transition(transition(seen[t - 1], t, seen[t], -5, end and terminated, end))
    return buffer


def moves(batch):
    columns = [batch["obs", "achieved_goal"], batch[GOAL], batch["next", GOAL]]
    return list(map(tuple, torch.column_stack([*columns, batch["next", "reward"]]).tolist()))


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [
        ("final", {10: [13], 11: [13], 12: [13]}),
        ("future", {10: [11, 12, 13], 11: [12, 13], 12: [13]}),
        ("episode", {10: [11, 12, 13], 11: [11, 12, 13], 12: [11, 12, 13]}),
    ],
)
def test_goals_come_uniformly_from_the_same_episode(target, strategy, goals):
    buffer = walk(walk(target.buffer(16), [10, 11, 12, 13]), [20, 21])
    batch = buffer.sample_transitions(2000, hindsight=Hindsight(near, strategy, 0.75))
    shares = {}
    for place, options in (goals | {20: [21]}).items():
        shares[place, 99, 99, -5] = 0.25
        shares |= {(place, goal, goal, goal == place + 1): 0.75 / len(options) for goal in options}
    assert_shares(moves(batch), shares)
    assert torch.equal(batch["hindsight", "relabelled"], batch[GOAL][:, 0] != 99)
    assert (buffer.sample_transitions(64)[GOAL] == 99).all()


def test_an_open_episode_has_a_future_but_no_final_goal(target):
    buffer = walk(target.buffer(16), [10, 11], finished=False)
    assert set(moves(buffer.sample_transitions(8, hindsight=Hindsight(near, ratio=1)))) == {
        (10, 11, 11, 1)
    }
    with pytest.raises(NotEnoughData, match="finished"):
        buffer.sample_transitions(8, hindsight=Hindsight(near, "final"))


def test_termination_follows_the_new_goal_on_request(target):
    buffer = walk(target.buffer(16), [10, 11, 12], terminated=True)
    hindsight = Hindsight(near, "episode", 0.5, terminated=near)
    batch = buffer.sample_transitions(300, gamma=0.5, hindsight=hindsight)
    keys = (("next", "obs", "achieved_goal"), GOAL, ("next", "terminated"), ("next", "truncated"))
    assert distinct(torch.column_stack([batch[key] for key in (*keys, "bootstrap")])) == {
        *((11, 99, 0, 0, 0.5), (11, 11, 1, 0, 0), (11, 12, 0, 0, 0.5)),
        *((12, 99, 1, 0, 0), (12, 11, 0, 1, 0.5), (12, 12, 1, 0, 0)),
    }


def test_it_combines_with_priorities_stacks_mixing_and_out(target):
    buffers = [walk(target.buffer(8), places) for places in ([10, 11, 12], [20, 21])]
    buffers[0].update_priorities([0], [0])
    fields = {"obs": "obs", "reward": "reward", "past": Read(("obs", "achieved_goal"), stack=2)}
    options = {"hindsight": Hindsight(near, "final", 1), "by": Prioritized(), "fields": fields}
    with torch.inference_mode():
        out = Mixture(buffers, [1, 1]).sample_transitions(4, **options)
    Mixture(buffers, [1, 1]).sample_transitions(4, out=out, **options)
    assert moves(out) == [(11, 12, 12, 1)] * 2 + [(20, 21, 21, 1)] * 2
    assert out["past"][..., 0].tolist() == [[10, 11]] * 2 + [[0, 20]] * 2


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.numpy(),
        lambda x: x.double().numpy(),
        lambda x: x.bool().numpy(),
        lambda x: x.bfloat16(),
        lambda x: x.long().repeat(2, 1).T[:, 0],
        lambda x: x.tolist(),
    ],
    ids=["array", "float64 array", "bool array", "bfloat16", "strided", "list"],
)
def test_a_reward_may_come_in_any_form(target, form):
    buffer = walk(target.buffer(8), [10, 11, 12])
    hindsight = Hindsight(lambda a, g: form(near(a, g).cpu()), "final", 0.5)
    assert set(moves(buffer.sample_transitions(64, hindsight=hindsight))) == {
        *((10, 12, 12, 0), (10, 99, 99, -5), (11, 12, 12, 1), (11, 99, 99, -5))
    }


def test_a_reward_is_converted_once_and_must_be_numbers(target):
    buffer = walk(target.buffer(8), [10, 11])
    mixed = Hindsight(lambda a, g: [np.float16(0.5), 5001], ratio=1)
    assert buffer.sample_transitions(2, hindsight=mixed)["next", "reward"].tolist() == [0.5, 5001]
    with pytest.raises(TypeError, match="object"):
        buffer.sample_transitions(2, hindsight=Hindsight(lambda a, g: np.array([None, None])))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize(
    "shape", [(), (0,), (2, 3), pytest.param((99, 99), marks=pytest.mark.large)]
)
def test_a_goal_of_any_shape_is_replaced_whole(target, shape, dtype):
    buffer = target.buffer(8)
    achieved = torch.arange(3, dtype=dtype).view(3, *[1] * len(shape)).expand(3, *shape)
    obs = {"achieved_goal": achieved, "desired_goal": torch.full_like(achieved, 99)}
    buffer.add_episode({"obs": obs, "reward": torch.zeros(2)})
    hindsight = Hindsight(lambda a, g: torch.ones(len(g)), "final", 0.5)
    batch = buffer.sample_transitions(64, hindsight=hindsight)
    chosen = batch["hindsight", "relabelled"]
    assert distinct(chosen) == {False, True}
    assert torch.equal(batch["next", "reward"], chosen.float())
    for level in (batch, batch["next"]):
        assert (level[GOAL][chosen] == 2).all()
        assert (level[GOAL][~chosen] == 99).all()


def test_a_goal_may_be_the_agents_and_a_reward_may_have_a_graph(target):
    buffer = target.buffer(8)
    buffer.add_transition(transition([1.0], 0, [2.0]) | {"goal": [9.0]})
    scale = torch.full((), 3.0, requires_grad=True, device=target.device)
    hindsight = Hindsight(lambda a, g: near(a, g) * scale, ratio=1, goal="goal", achieved="obs")
    batch = buffer.sample_transitions(1, hindsight=hindsight)
    assert (batch["goal"].item(), batch["next", "reward"].item()) == (2, 3)
    assert not batch["next", "reward"].requires_grad


@pytest.mark.parametrize(
    ("hindsight", "options", "message"),
    [
        (Hindsight(near), {"n_step": 2}, "hindsight and n_step"),
        (Hindsight(near, goal="goal"), {}, "hindsight's goal: expected a key among"),
        (Hindsight(near, achieved="action"), {}, "under 'next'"),
        (Hindsight(near, achieved="reward"), {}, "expected the goal's"),
        (Hindsight(near), {"fields": ["obs"]}, "hindsight's reward"),
        (Hindsight(near), {"fields": {"obs": "obs", "reward": "reward", "g": GOAL}}, "old goal"),
        (Hindsight(near), {"fields": {"obs": Read("obs", stack=2)}}, "no shift or stack"),
        (Hindsight(lambda a, g: a - g), {}, r"shape \(4,\), got \(4, 1\)"),
        ("future", {}, "expected None or a Hindsight"),
    ],
)
def test_what_cannot_be_relabelled_is_refused_by_name(target, hindsight, options, message):
    with pytest.raises(ValueError, match=message):
        walk(target.buffer(8), [1, 2]).sample_transitions(4, hindsight=hindsight, **options)


@pytest.mark.parametrize("options", [{"strategy": "random"}, {"ratio": np.nan}, {"terminated": 1}])
def test_a_bad_hindsight_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Hindsight(near, **options)
