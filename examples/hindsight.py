"""Flip one bit at a time until all match a goal: the same DQN with and without hindsight.

Only the goal itself is rewarded, and chance almost never finds it. Hindsight samples failed
episodes as if their goal had been a state that they did reach.
"""

import argparse
import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from tqdm import trange

from gpu_replay import Hindsight, ReplayBuffer

ENVS, BATCH, WIDTH = 128, 256, 256
GAMMA, EPSILON, TARGET_PERIOD, TEST_EPISODES = 0.9, 0.1, 10, 1000


def reached(achieved: Tensor, goal: Tensor) -> Tensor:
    """The reward, and also the end of an episode."""
    return (achieved == goal).all(-1)


def values(q: nn.Module, obs: dict[str, Tensor]) -> Tensor:
    """The value of flipping each bit."""
    return q(torch.cat([obs["achieved_goal"], obs["desired_goal"]], -1).float() * 2 - 1)


def play(q: nn.Module, envs: int, bits: int, epsilon: float) -> Iterator[dict]:
    """A transition per env and step, all on the network's device. An episode has `bits` tries."""
    device = next(q.parameters()).device
    flips = torch.eye(bits, dtype=torch.bool, device=device)
    state, goal = torch.rand(2, envs, bits, device=device) < 0.5
    age = torch.zeros(envs, dtype=torch.long, device=device)
    while True:
        obs = {"achieved_goal": state, "desired_goal": goal}  # The keys Hindsight looks for.
        with torch.no_grad():
            best = values(q, obs).argmax(1)
        explore = torch.rand(envs, device=device) < epsilon
        action = torch.where(explore, torch.randint_like(best, bits), best)
        state, age = state ^ flips[action], age + 1
        success, timeout = reached(state, goal), age == bits
        arrival = {
            "obs": {"achieved_goal": state, "desired_goal": goal},
            "reward": success.float(),
            "terminated": success,
            "truncated": timeout & ~success,
        }
        yield {"obs": obs, "action": action, "next": arrival}
        over = success | timeout
        fresh = torch.rand(2, envs, bits, device=device) < 0.5
        state, goal = torch.where(over[:, None], fresh, torch.stack([state, goal]))
        age = age * ~over


def success_rate(q: nn.Module, bits: int) -> float:
    """Of the greedy policy, over one fresh episode per env. That is over within `bits` steps."""
    source = play(q, TEST_EPISODES, bits, epsilon=0.0)
    successes = torch.stack([next(source)["next"]["terminated"] for _ in range(bits)])
    return successes.any(0).float().mean().item()


def train(name: str, hindsight: Hindsight | None, bits: int, steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    buffer = ReplayBuffer(100_000, num_envs=ENVS)  # On the GPU, if there is one.
    q = nn.Sequential(nn.Linear(2 * bits, WIDTH), nn.ReLU(), nn.Linear(WIDTH, bits))
    target_q = copy.deepcopy(q.to(buffer.device))
    optimizer = torch.optim.Adam(q.parameters(), 2e-3, fused=True)
    source = play(q, ENVS, bits, EPSILON)
    for step in trange(steps, desc=name, mininterval=0.5):
        buffer.add_transition(next(source))
        # The two runs differ in this argument alone. What is stored keeps its real goal.
        batch = buffer.sample_transitions(BATCH, gamma=GAMMA, hindsight=hindsight)
        with torch.no_grad():
            value = values(target_q, batch["next", "obs"]).amax(1).clamp(0, 1)
            target = batch["next", "reward"] + batch["bootstrap"] * value
        chosen = values(q, batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.mse_loss(chosen, target).backward()
        optimizer.step()
        if step % TARGET_PERIOD == 0:
            target_q.load_state_dict(q.state_dict())
    return q


def main(bits: int, steps: int, seed: int) -> None:
    # 4 in 5 transitions get a goal from later in their episode, and the reward and end to match.
    future = Hindsight(reward=reached, strategy="future", ratio=0.8, terminated=reached)
    for name, hindsight in (("with hindsight", future), ("without hindsight", None)):
        q = train(name, hindsight, bits, steps, seed)
        print(f"Success rate {name}: {success_rate(q, bits):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=6000, help="gradient steps of each run")
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
