import numpy as np
import pytest
import torch

pytest.importorskip("stable_baselines3")

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from gpu_replay.dropin.sb3 import ReplayBuffer

from ..helpers import assert_shares, distinct

BOX = spaces.Box(-99, 99, (2,), np.float64)


def numbered(device, size=40, space=BOX, wrap=lambda x: x.repeat(2, 1), **options):
    """Env 0 terminates at step 1 and env 1 times out at step 2. Resets add 10."""
    buffer, obs = ReplayBuffer(size, space, BOX, device, 2, **options), np.array([[0.0], [50.0]])
    for t in range(4):
        done = np.array([t == 1, t == 2])
        infos = [{}, {"TimeLimit.truncated": t == 2}]
        buffer.add(wrap(obs), wrap(obs + 1), obs.repeat(2, 1) + 0.5, -obs[:, 0], done, infos)
        obs = obs + 1 + 10 * done[:, None]
    return buffer


@pytest.mark.parametrize(("timeouts", "ends"), [(True, {1}), (False, {1, 52})])
def test_transitions_keep_their_final_observation(device, timeouts, ends):
    options = {"optimize_memory_usage": True, "handle_timeout_termination": timeouts}
    buffer = numbered(device, **options)
    obs, action, then, done, reward, discount = buffer.sample(128)
    assert [x.shape for x in (obs, action, done, reward)] == [(128, 2)] * 2 + [(128, 1)] * 2
    assert [x.dtype for x in (obs, action, done, reward)] == [torch.float64] + [torch.float32] * 3
    assert distinct(obs[:, 0]) == {0, 1, 12, 13, 50, 51, 52, 63}
    assert all(x.all() for x in (then == obs + 1, action == obs + 0.5, reward == -obs))
    assert distinct(obs[done[:, 0] == 1, 0]) == ends
    assert (buffer.size(), buffer.full, discount) == (4, False, None)


@pytest.mark.large
def test_a_full_buffer_draws_its_newest_transitions_uniformly(device):
    obs = numbered(device, size=6).sample(4000).observations
    assert_shares(obs[:, 0], dict.fromkeys((12, 13, 52, 63), 1))


def test_n_step_returns(device):
    obs, _, then, done, reward, discount = numbered(device, n_steps=2, gamma=0.5).sample(128)
    rows = distinct(torch.cat([obs[:, :1], then[:, :1], done, reward, discount], 1))
    assert rows > {(0, 2, 1, -0.5, 0), (51, 53, 0, -77, 0.25), (52, 53, 0, -52, 0.5)}


def test_dict_observations_and_a_reset(device):
    space = spaces.Dict({"x": BOX, "id": spaces.Discrete(99)})
    buffer = numbered(device, space=space, wrap=lambda x: {"x": x.repeat(2, 1), "id": x[:, 0]})
    batch = buffer.sample(16)
    assert (type(batch.observations), batch.observations["id"].dtype) == (dict, torch.int64)
    assert (batch.next_observations["x"] == batch.observations["id"] + 1).all()
    buffer.reset()
    assert (buffer.size(), len(buffer.core)) == (0, 0)


def test_batches_are_normalized_as_by_sb3s_own_buffer():
    seen = []
    for kind in (ReplayBuffer, None):
        env = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))
        model = DQN("MlpPolicy", env, replay_buffer_class=kind, learning_starts=99, seed=0)
        batch = model.learn(60).replay_buffer.sample(3000, env)
        seen.append(([x.dtype for x in batch[:5]], distinct(torch.cat(batch[:5], 1))))
    assert seen[0] == seen[1]


def test_sac_learns_pendulum_and_resumes_from_its_saved_buffer(tmp_path):
    def make():
        options = {"learning_rate": 2e-3, "gamma": 0.98, "tau": 0.02, "batch_size": 128, "seed": 0}
        options |= {"optimize_memory_usage": True, "policy_kwargs": {"net_arch": [64, 64]}}
        return SAC(
            "MlpPolicy", gym.make("Pendulum-v1"), replay_buffer_class=ReplayBuffer, **options
        )

    model = make().learn(5000)
    assert evaluate_policy(model, model.get_env())[0] > -400  # Random torques get about -1200.
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    assert (tmp_path / "buffer.pkl").stat().st_size < 200_000
    resumed = make()
    resumed.load_replay_buffer(tmp_path / "buffer.pkl")
    assert torch.equal(*(m.replay_buffer.sample(64).rewards for m in (model, resumed)))
    assert resumed.learn(110).replay_buffer.size() == 5110
