"""The shapes of the Fetch tasks. Four transitions in five get a later goal of their episode."""

from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict

from gpu_replay import Hindsight

from .. import contenders
from ..contenders import Unfit, on_host
from ..workloads import Workload

WORKLOAD = Workload("hindsight", 1, 1_000_008, (25,), 4, 50, 256)
VARIANTS = [WORKLOAD, replace(WORKLOAD, name="hindsight-2048", batch=2048)]
RATIO, GOAL = 0.8, 3
_SUM = np.ones(GOAL, np.float32)


def reward(achieved, goal):
    """Gymnasium-Robotics' sparse reward, in the array library that it is given."""
    if isinstance(goal, torch.Tensor):
        if not goal.is_cpu:
            return (torch.linalg.vector_norm(achieved - goal, dim=-1) > 0.05) * -1.0
        achieved, goal = achieved.numpy(), goal.numpy()
    gap = achieved - goal
    return -((gap * gap).dot(_SUM) > 0.05**2).astype(np.float32)


def rows(start, count):
    """A goal that was achieved holds its row's number, and one that was set is -1."""
    labels = {key: value[0] for key, value in WORKLOAD.labels(start, count).items()}
    achieved = np.repeat(labels["action"][:, :1], GOAL, 1)
    goals = {"achieved_goal": achieved, "desired_goal": np.full_like(achieved, -1)}
    return {"observation": WORKLOAD.observations(count)[0], **goals}, labels


def moves(start, count):
    """Each row with the one after it. An episode's last row is no transition, so it repeats one."""
    obs, labels = rows(start - 1, count + 2)
    now = np.arange(1, count + 1) - labels["is_last"][1:-1]
    before, after = ({key: value[at] for key, value in obs.items()} for at in (now, now + 1))
    return before, labels["action"][now], after, labels["reward"][now], labels["is_last"][1:-1]


class Ours(contenders.Ours):
    def create(self):
        super().create()
        self.hindsight = Hindsight(
            reward, "future", RATIO, goal="desired_goal", achieved="achieved_goal"
        )

    def prepare(self, start, count):
        obs, labels = rows(start, count)
        flat = obs | labels
        return {key: self.place(value[None]) for key, value in flat.items()}

    def sample(self, out=None):
        return self.buffer.sample_transitions(
            self.workload.batch, hindsight=self.hindsight, out=out
        )

    def goals(self, batch):
        return batch["action"], batch["desired_goal"], batch["next", "reward"]


class OursGraph(contenders.OursGraph, Ours):
    pass


class TorchRL(contenders.TorchRL):
    def create(self):
        from torchrl.data import HERReplayBuffer, LazyTensorStorage

        def judge(batch):
            result = reward(batch["next", "achieved_goal"], batch["desired_goal"])
            return torch.as_tensor(result)

        storage = LazyTensorStorage(self.size, device=self.device)
        self.buffer = HERReplayBuffer(
            judge, her_ratio=RATIO, storage=storage, batch_size=self.workload.batch
        )

    def prepare(self, start, count):
        before, action, after, earned, done = moves(start, count)
        steps = {**before, "action": action, "next": {**after, "reward": earned, "done": done}}
        return TensorDict(steps, [count]).to(self.device)

    def sample(self):
        return self.buffer.sample()

    def goals(self, batch):
        return batch["action"], batch["desired_goal"], batch["next", "reward"]


class StableBaselines(contenders.Contender):
    """It adds one step at a time, so its arrays are filled directly."""

    needs = ("stable_baselines3",)

    def create(self):
        from gymnasium.spaces import Box, Dict
        from stable_baselines3 import HerReplayBuffer

        spaces = Dict({key: Box(-1, 1, x.shape[1:]) for key, x in rows(0, 1)[0].items()})
        actions = Box(-1, 1, (self.workload.action,))
        self.buffer = HerReplayBuffer(self.size, spaces, actions, self, self.device)

    def env_method(self, name, achieved, goal, infos, indices):
        return [reward(achieved, goal)]

    def prepare(self, start, count):
        return start, moves(start, count)

    def extend(self, steps):
        buffer, (start, (before, action, after, earned, done)) = self.buffer, steps
        at, length = np.arange(start, start + len(done)), self.workload.episode + 1
        for key in before:
            buffer.observations[key][at, 0] = before[key]
            buffer.next_observations[key][at, 0] = after[key]
        buffer.actions[at, 0], buffer.rewards[at, 0], buffer.dones[at, 0] = action, earned, done
        buffer.ep_start[at, 0], buffer.ep_length[at, 0], buffer.full = (
            at // length * length,
            length,
            True,
        )

    def add(self, step):
        before, action, after, earned, done = step[1]
        self.buffer.add(before, after, action, earned, done, [{}])

    def sample(self):
        return self.buffer.sample(self.workload.batch)

    def goals(self, batch):
        return batch.actions, batch.observations["desired_goal"], batch.rewards[:, 0]


class Cpprb(contenders.Contender):
    """It relabels once, as an episode ends, and stores each transition five times."""

    needs = ("cpprb",)

    def create(self):
        import cpprb

        if self.device != "cpu":
            raise Unfit("cpprb has no GPU storage")
        fields = {key: {"shape": self.workload.obs[0] + GOAL} for key in ("obs", "next_obs")}
        self.buffer = cpprb.HindsightReplayBuffer(
            self.size,
            fields | {"act": {"shape": self.workload.action}, "done": {}},
            self.workload.episode + 1,
            lambda then, action, goal: reward(then[:, -GOAL:], goal),
            goal_func=lambda obs: obs[:, -GOAL:],
            goal_shape=(GOAL,),
            prioritized=False,
        )

    def prepare(self, start, count):
        before, action, after, _, done = moves(start, count)
        obs, then = (np.hstack([x["observation"], x["achieved_goal"]]) for x in (before, after))
        return {"obs": obs, "act": action, "next_obs": then, "done": done}

    def extend(self, steps):
        ends = np.flatnonzero(steps["done"]) + 1
        for part in np.split(np.arange(len(steps["done"])), ends):
            if len(part):
                self.add({key: value[part] for key, value in steps.items()})

    def add(self, step):
        self.buffer.add(**step)
        if step["done"][-1]:
            self.buffer.on_episode_end(np.full(GOAL, -1, np.float32))

    def sample(self):
        return self.buffer.sample(self.workload.batch)

    def goals(self, batch):
        return batch["act"], batch["goal"], batch["rew"][:, 0]


CONTENDERS = {
    "gpu_replay": Ours,
    "gpu_replay-graph": OursGraph,
    "torchrl": TorchRL,
    "cpprb": Cpprb,
    "sb3": StableBaselines,
}


def check(contender, batch):
    action, goal, earned = map(on_host, contender.goals(batch))
    relabelled = goal[:, 0] >= 0
    ahead = (goal[:, 0] - action[:, 0])[relabelled]
    assert abs(relabelled.mean() - RATIO) < 0.15
    assert 0 <= ahead.min() < ahead.max() <= WORKLOAD.episode  # TorchRL may take the row's own.
    assert np.array_equal(earned[relabelled] == 0, ahead == 1)
