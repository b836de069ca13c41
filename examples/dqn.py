"""Balance Gymnasium's CartPole with double DQN, from prioritized 3-step transitions."""

import argparse
import copy
from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import trange

from gpu_replay import Prioritized, ReplayBuffer

ENVS, BATCH, WIDTH = 8, 128, 128
WARM_UP, TARGET_PERIOD, TEST_EPISODES = 100, 20, 20

Policy = Callable[[np.ndarray], np.ndarray]


def make_envs(count: int) -> gym.vector.VectorEnv:
    envs = gym.make_vec("CartPole-v1", count)
    scale = np.array([1, 1, 10, 1], np.float32)  # The pole's angle is small, and matters most.
    return gym.wrappers.vector.TransformObservation(envs, lambda obs: obs * scale)


def transitions(policy: Policy, seed: int) -> Iterator[tuple[dict, np.ndarray]]:
    """A transition per env and step, and a mask of those that are real.

    A vector env spends the step after an episode's end on a reset, which is no transition.
    """
    envs = make_envs(ENVS)
    obs, _ = envs.reset(seed=seed)
    real = np.ones(ENVS, bool)
    while True:
        action = policy(obs)
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        flags = {"terminated": terminated, "truncated": truncated}
        arrival = {"obs": next_obs, "reward": reward, **flags}
        yield {"obs": obs, "action": action, "next": arrival}, real
        obs, real = next_obs, ~(terminated | truncated)


def mean_return(policy: Policy, seed: int) -> float:
    """Over one fresh episode per env."""
    envs = make_envs(TEST_EPISODES)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(TEST_EPISODES), np.ones(TEST_EPISODES, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(policy(obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def main(steps: int, seed: int) -> None:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    buffer = ReplayBuffer(100_000, num_envs=ENVS)  # On the GPU, if there is one.
    q = nn.Sequential(
        nn.Linear(4, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2)
    ).to(buffer.device)
    target_q = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    epsilon = 1.0

    @torch.no_grad()
    def greedy(obs: np.ndarray) -> np.ndarray:
        return q(torch.as_tensor(obs, device=buffer.device)).argmax(1).cpu().numpy()

    def explore(obs: np.ndarray) -> np.ndarray:
        return np.where(rng.random(ENVS) < epsilon, rng.integers(2, size=ENVS), greedy(obs))

    source = transitions(explore, seed)
    for step in trange(-WARM_UP, steps, desc="training", mininterval=0.5):
        transition, real = next(source)
        buffer.add_transition(transition, mask=real)  # It gets the highest priority so far.
        if step < 0:
            continue
        done = step / steps
        epsilon = max(0.05, 1 - 3 * done)

        # As beta rises to 1, the weights undo all the bias of drawing by priority.
        by = Prioritized(alpha=0.6, beta=0.4 + 0.6 * done)
        batch = buffer.sample_transitions(BATCH, n_step=3, gamma=0.99, by=by)
        with torch.no_grad():
            # "next" is up to 3 steps on, and its reward is their discounted sum. "bootstrap" is
            # the discount that is left: 0 if the pole fell, but not if the time ran out.
            next_obs = batch["next", "obs"]
            value = target_q(next_obs).gather(1, q(next_obs).argmax(1, keepdim=True))[:, 0]
            target = batch["next", "reward"] + batch["bootstrap"] * value
        error = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - target
        optimizer.zero_grad()
        (batch["weight"] * error.square()).mean().backward()
        optimizer.step()
        schedule.step()
        # A priority of 0 would never be drawn again.
        buffer.update_priorities(batch["id"], error.detach().abs() + 0.01)
        if step % TARGET_PERIOD == 0:
            target_q.load_state_dict(q.state_dict())

    score = mean_return(greedy, seed + 1)
    print(f"Mean return of the greedy policy over {TEST_EPISODES} episodes: {score:.1f} of 500")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="gradient steps")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
