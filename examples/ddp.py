"""DQN on CartPole over several processes, each with its own env and its shard of the buffer.

    torchrun --standalone --nproc-per-node 2 examples/ddp.py --checkpoint runs/ddp

Each rank takes a GPU if there are enough, and else the CPU. Run it again to resume.
"""

import argparse
import copy
import os
from pathlib import Path

import gymnasium as gym
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gpu_replay import Prioritized
from gpu_replay.integrations.distributed import Shard
from gpu_replay.integrations.gymnasium import Record

BATCH, WARM_UP, REPORT = 64, 300, 1000


def train(steps: int, checkpoint: Path | None, device: torch.device) -> None:
    rank = dist.get_rank()
    torch.manual_seed(0)  # The shards still draw differently.
    values = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    ).to(device)
    if checkpoint and (checkpoint / "model.pt").exists():
        values.load_state_dict(torch.load(checkpoint / "model.pt", device, weights_only=True))
        buffer = Shard.load(checkpoint, device=device)
    else:
        buffer = Shard(50_000, device=device)
    learner, target = DistributedDataParallel(values), copy.deepcopy(values)
    optimizer = torch.optim.Adam(values.parameters(), 1e-3)
    env = gym.wrappers.RecordEpisodeStatistics(Record(gym.make("CartPole-v1"), buffer), 10)
    obs, _ = env.reset(seed=rank + len(buffer))
    env.action_space.seed(rank)
    print(f"Rank {rank} starts with {len(buffer)} rows")

    for step in range(1, steps + 1):
        with torch.no_grad():
            action = values(torch.as_tensor(obs, device=device)).argmax().item()
        if env.np_random.random() < max(0.05, 1 - len(buffer) / 2000):
            action = env.action_space.sample()
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
        if step < WARM_UP:  # The same on every rank, so all sample and step together.
            continue

        batch = buffer.sample_transitions(BATCH, n_step=3, by=Prioritized(0.6, 0.6))
        with torch.no_grad():
            best = target(batch["next", "obs"]).amax(1)
            wanted = batch["next", "reward"] + batch["bootstrap"] * best
        errors = learner(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - wanted
        optimizer.zero_grad()
        (batch["weight"] * errors.square()).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch["id"], errors.abs() + 1e-3)
        if step % 100 == 0:
            target.load_state_dict(values.state_dict())

        if step % REPORT == 0 or step == steps:
            if checkpoint:
                buffer.save(checkpoint)
            if rank == 0:
                print(
                    f"Step {step}: mean return {sum(env.return_queue) / len(env.return_queue):.0f}"
                )
            if checkpoint and rank == 0:
                torch.save(values.state_dict(), checkpoint / "model.new")
                os.replace(checkpoint / "model.new", checkpoint / "model.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="env steps per rank")
    parser.add_argument("--checkpoint", type=Path, help="a folder that every rank sees")
    options = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.steps, options.checkpoint, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
