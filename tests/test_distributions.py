"""Chi-square tests of each way to draw. The interpreter is covered by giving the same bits."""

import itertools
from collections import Counter

import numpy as np
import pytest

from gpu_replay import PerEpisode

from .helpers import assert_shares, filled
from .model import Model

pytestmark = pytest.mark.large

DRAWS = 60_000


def per_episode(model, ids):
    rows = model.live()
    starts = Counter(rows[i].episode for i in ids)
    return {i: 1 / starts[rows[i].episode] for i in ids}


@pytest.fixture(params=[3, 70], ids=["3 envs", "70 envs"])
def uneven(request, target):
    """Envs that were masked at different rates: some rings have wrapped, others are near empty."""
    envs, rng = request.param, np.random.default_rng(0)
    buffer, model = target.buffer(envs * 24, num_envs=envs), Model(envs, 24)
    for _ in range(60):
        mask, last = rng.random(envs) < np.linspace(1, 0.1, envs), rng.random(envs) < 0.17
        buffer.add({"reward": np.zeros(envs), "is_last": last}, mask=mask)
        for env in np.flatnonzero(mask):
            model.add(env, {"reward": 0.0}, last=last[env])
    return buffer, model


@pytest.mark.parametrize("by", [None, PerEpisode()], ids=["uniform", "per episode"])
@pytest.mark.parametrize(
    "options", [{}, {"cross_episodes": True}, {"pad": "edge"}, {"shift": {"reward": -2}}], ids=str
)
def test_windows(uneven, options, by):
    buffer, model = uneven
    ids = model.windows(4, **options)
    draws = buffer.sample(DRAWS, 4, by=by, **options)["id"][:, 0].tolist()
    assert_shares(draws, per_episode(model, ids) if by else dict.fromkeys(ids, 1))


@pytest.mark.parametrize("by", [None, PerEpisode()], ids=["uniform", "per episode"])
def test_transitions(uneven, by):
    buffer, model = uneven
    ids = model.transitions(3, 0.9)
    draws = buffer.sample_transitions(DRAWS, n_step=3, by=by)["id"].tolist()
    assert_shares(draws, per_episode(model, ids) if by else dict.fromkeys(ids, 1))


def test_episodes(uneven):
    buffer, model = uneven
    draws = buffer.sample_episodes(DRAWS, 24)["id"][:, 0].tolist()
    assert_shares(draws, {episode.rows[0].id: 1 for episode in model.whole_episodes()})


def test_episodes_without_replacement_come_in_every_order_alike(target):
    buffer = filled(target, 8, [1] * 4)
    draws = [buffer.sample_episodes(3, 1, replace=False)["id"][:, 0] for _ in range(600)]
    orders = dict.fromkeys(itertools.permutations(range(4), 3), 1)
    assert_shares([tuple(ids.tolist()) for ids in draws], orders)


def test_draws_are_independent_within_and_between_calls(target):
    buffer = filled(target, 8, [5])
    draws = np.array([buffer.sample(2, 1)["id"][:, 0].tolist() for _ in range(2000)]).ravel()
    pairs = dict.fromkeys(itertools.product(range(5), repeat=2), 1)
    for start in (0, 1):
        assert_shares(list(zip(draws[start:-1:2], draws[start + 1 :: 2], strict=True)), pairs)


@pytest.mark.parametrize(("by", "share"), [(None, 0.1), (PerEpisode(), 0.5)])
def test_the_share_of_a_short_episode(target, by, share):
    draws = filled(target, 16, [3, 11]).sample(DRAWS, 3, by=by)["step"][:, 0].tolist()
    assert_shares(draws, {0: share} | dict.fromkeys(range(3, 12), (1 - share) / 9))
