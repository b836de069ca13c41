"""Record stores the transitions that the envs themselves made, whatever resets them."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from gpu_replay import FrameStack, Hindsight, Ordered, ReplayBuffer

from ..standin import compile_only, watched

gym = pytest.importorskip("gymnasium")

from gymnasium import spaces  # noqa: E402
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv  # noqa: E402

from gpu_replay.integrations.gymnasium import Record  # noqa: E402

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
NUMBER = spaces.Box(-1e6, 1e6, (1,))


class Counter(gym.Env):
    """Observes `start + 10 * episode + step`, and logs its transitions.

    Episodes end in turn by termination, by truncation and by both.
    """

    observation_space, action_space = NUMBER, spaces.Discrete(7)

    def __init__(self, start=0, length=3):
        self.start, self.length = start, length
        self.episode, self.log = -1, []

    def number(self):
        return self.start + 10 * self.episode + self.t

    def observe(self):
        return np.array([self.number()], np.float32)

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        before = self.number()
        self.t += 1
        over = self.t == self.length
        terminated, truncated = over and self.episode % 3 != 1, over and self.episode % 3 != 0
        self.log.append(
            (before, action, self.number(), self.t / 2, terminated, over and not terminated)
        )
        return self.observe(), self.t / 2, terminated, truncated, {}


class Nested(Counter):
    observation_space = spaces.Dict(x=NUMBER, pair=spaces.Tuple([spaces.Discrete(9999), NUMBER]))
    action_space = spaces.Tuple([spaces.Discrete(7), spaces.Dict(push=NUMBER)])

    def observe(self):
        return {"x": super().observe(), "pair": (self.number(), -super().observe())}

    def step(self, action):
        return super().step(action[0])


class Still(Counter):
    def number(self):
        return 0


class Thrifty(Counter):
    """Has one observation array, and overwrites the action."""

    action_space = NUMBER

    def observe(self):
        array = vars(self).setdefault("array", np.zeros(1, np.float32))
        array[:] = self.number()
        return array

    def step(self, action):
        action[:] = -1
        return super().step(0)


class ThriftyView(Thrifty):
    def observe(self):
        return super().observe()[:]


class ThriftyInside(Thrifty):
    observation_space = spaces.Dict(pair=spaces.Tuple([spaces.Discrete(9999), NUMBER]))

    def observe(self):
        return {"pair": (self.number(), super().observe())}


class Tensors(gym.vector.VectorEnv):
    """Three envs that count in one tensor, end after 2, 3 and 4 steps, and reuse every tensor."""

    num_envs, single_observation_space, single_action_space = 3, NUMBER, spaces.Discrete(7)

    def __init__(self, mode, device, final="tensor"):
        self.metadata, self.mode, self.final = {"autoreset_mode": mode}, mode, final
        self.length = torch.arange(2, 5, device=device)
        self.t, self.episode = self.length * 0, self.length * 0 - 1
        self.obs, self.done = torch.zeros(3, 1, device=device), self.length < 0

    def restart(self, mask):
        self.t *= ~mask
        self.episode += mask
        self.done &= ~mask

    def observe(self):
        return self.obs.copy_((1000 * (self.length - 2) + 10 * self.episode + self.t)[:, None])

    def reset(self, *, seed=None, options=None):
        self.restart((options or {}).pop("reset_mask", self.length > 0).clone())
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        action.zero_()
        if self.mode is NEXT:
            self.restart(self.done.clone())
        done, reward, info = self.t == self.length, self.t / 2, {}
        flags = done & (self.episode % 3 != 1), (done & (self.episode % 3 != 0)).float()
        self.done.copy_(done)
        if self.mode is SAME:
            final = self.observe().clone()
            info = {"tensor": {"final_obs": final}, "list": {"final_obs": list(final)}, None: {}}
            info = info[self.final]
            self.restart(done)
        return self.observe(), reward, *flags, info


def everything(buffer, **options):
    return buffer.sample_transitions(buffer.count_windows(2), by=Ordered(), **options)


def stored(buffer, obs=("obs",), action="action"):
    """All transitions, env by env and oldest first, in the form of `Counter.log`."""
    batch = everything(buffer)
    rest = [("next", key) for key in ("reward", "terminated", "truncated")]
    columns = [batch[key].reshape(-1).tolist() for key in (obs, action, ("next", *obs), *rest)]
    return list(zip(*columns, strict=True))


def vector(mode, kind=Counter, make=SyncVectorEnv, **options):
    envs = [partial(kind, 1000 * i, 2 + i) for i in range(3)]
    return make(envs, autoreset_mode=mode, **options)


def forked(envs, **options):
    """Importing TorchRL makes "spawn" the default, where each worker would import torch."""
    if sys.platform != "linux":
        pytest.skip("needs fork")
    return AsyncVectorEnv(envs, context="fork", **options)


def logged(envs):
    return [entry for log in envs.unwrapped.get_attr("log") for entry in log]


def run(envs, steps, policy=lambda obs: obs[:, 0].astype(int) % 7):
    obs, _ = envs.reset()
    for _ in range(steps):
        obs, _, terminated, truncated, _ = envs.step(policy(obs))
        done = terminated | (truncated != 0)
        on_device = isinstance(done, torch.Tensor)
        if envs.metadata["autoreset_mode"] is DISABLED and (on_device or done.any()):
            obs, _ = envs.reset(options={"reset_mask": done})


def first_episodes(transitions):
    return [entry for entry in transitions if entry[0] % 1000 < 30]


def reference():
    envs = vector(SAME)
    run(envs, 12)
    return first_episodes(logged(envs))


@pytest.mark.large
@modes
@pytest.mark.parametrize("copy", [True, False])
def test_every_mode_gives_the_same_transitions(target, mode, copy):
    buffer = target.buffer(300, num_envs=3)
    envs = Record(vector(mode, copy=copy), buffer)
    assert isinstance(envs, gym.vector.VectorWrapper)
    run(envs, 15)
    assert stored(buffer) == logged(envs)
    assert first_episodes(stored(buffer)) == reference()
    assert len(buffer) == len(logged(envs)) + buffer.stats()["episodes"]


def test_a_single_env_gives_rows_for_windows(target):
    buffer = target.buffer(50)
    env = Record(Counter(length=2), buffer)
    assert isinstance(env, gym.Wrapper)
    for _ in range(2):
        env.reset()
        env.step(3)
        assert env.step(4)[0] == env.unwrapped.number()
    batch = buffer.sample(2, 3, by=Ordered())
    assert batch["obs"].squeeze(-1).tolist() == [[0, 1, 2], [10, 11, 12]]
    assert batch["action"].tolist() == [[3, 4, 0]] * 2
    assert batch["reward"].tolist() == [[0, 0.5, 1]] * 2
    assert batch["is_last"].tolist() == [[False, False, True]] * 2
    assert batch["is_terminal"][:, -1].tolist() == [True, False]


def test_a_single_env_under_autoreset_stores_no_reset():
    buffer = ReplayBuffer(50, device="cpu")
    env = Record(gym.wrappers.RecordEpisodeStatistics(gym.wrappers.Autoreset(Counter())), buffer)
    env.reset()
    for _ in range(10):
        env.step(1)
    assert stored(buffer) == env.unwrapped.log
    assert len(env.unwrapped.log) == 8


@modes
def test_dicts_and_tuples_nest(mode):
    buffer = ReplayBuffer(300, num_envs=3, device="cpu")
    envs = Record(vector(mode, Nested, copy=False), buffer)
    run(envs, 9, lambda obs: (obs["pair"][0] % 7, {"push": obs["x"]}))
    assert stored(buffer, ("obs", "pair", "0"), ("action", "0")) == logged(envs)
    batch = everything(buffer)
    assert torch.equal(batch["next", "obs", "x"], batch["obs", "x"] + 1)
    assert torch.equal(batch["next", "obs", "pair", "1"], -batch["next", "obs", "x"])
    assert torch.equal(batch["action", "1", "push"], batch["obs", "x"])


def test_final_observations_come_from_a_list_of_infos_too():
    buffer = ReplayBuffer(300, num_envs=3, device="cpu")
    envs = Record(gym.wrappers.vector.DictInfoToList(vector(SAME)), buffer)
    run(envs, 9)
    assert stored(buffer) == logged(envs)


def test_a_reset_to_an_equal_observation_ends_the_episode(target):
    buffer = target.buffer(50)
    for _ in range(2):  # The second wrapper finds the first one's episode open.
        env = Record(Still(length=99), buffer)
        for steps in (2, 0, 1):
            env.reset()
            for _ in range(steps):
                env.step(1)
    batch = everything(buffer, n_step=3, gamma=1)
    assert batch["next", "reward"].tolist() == [1.5, 1, 0.5] * 2
    assert batch["next", "truncated"].tolist() == [True] * 5 + [False]
    assert (len(buffer), buffer.stats()["episodes"]) == (10, 4)


@modes
def test_a_partial_reset_ends_only_its_own_episodes(target, mode):
    buffer = target.buffer(60, num_envs=3)
    envs = Record(vector(mode, Still), buffer)
    envs.reset()
    envs.step([1, 1, 1])
    for mask in ([False, True, False], [True, False, False]):
        envs.reset(options={"reset_mask": np.array(mask)})
    envs.step([2, 2, 2])
    assert [entry[-1] for entry in stored(buffer)] == [True, False, True, False, False, False]
    assert len(buffer) == 11


@pytest.mark.parametrize("mask", [None, [True, False, False], [False, False, True]])
@pytest.mark.parametrize(
    "make",
    [SyncVectorEnv, forked, partial(forked, shared_memory=False)],
    ids=["sync", "async", "async-unshared"],
)
def test_a_manual_reset_meets_a_pending_autoreset(make, mask):
    buffer = ReplayBuffer(60, num_envs=3, device="cpu")
    envs = Record(vector(NEXT, make=make), buffer)
    run(envs, 2)  # The first env has just ended.
    envs.reset(options=mask and {"reset_mask": np.array(mask)})
    for _ in range(3):
        envs.step(np.ones(3, int))
    assert [entry[:5] for entry in stored(buffer)] == [entry[:5] for entry in logged(envs)]
    envs.close()


def test_what_the_env_or_the_agent_overwrites_is_stored_as_it_was():
    buffer = ReplayBuffer(50, device="cpu")
    env = Record(Thrifty(), buffer)
    obs, _ = env.reset()
    for t in range(3):
        action = np.array([t + 5], np.float32)
        obs[:] = 99
        obs, *_ = env.step(action, raw=action)
    assert [entry[:3] for entry in stored(buffer)] == [(0, 5, 1), (1, 6, 2), (2, 7, 3)]
    assert everything(buffer)["raw"].tolist() == [[5], [6], [7]]


@pytest.mark.parametrize(
    ("space", "actions", "dtype"),
    [
        (spaces.Discrete(999), [np.int64(1), 2, np.array([3]), torch.tensor(4)], torch.int64),
        (spaces.Discrete(999), [np.uint8(1), np.int64(300), True, 2.0], torch.int64),
        (NUMBER, [np.array([0.5]), np.array([1.5], np.float32), 2.5], torch.float32),
        (NUMBER, [0, 0.5, [1.5], torch.ones(1, requires_grad=True)], torch.float32),
        (NUMBER, [torch.ones(1, dtype=torch.bfloat16), np.float32(1025.5)], torch.float32),
        (spaces.MultiBinary(1), [np.ones(1, np.int8), np.zeros(1, np.int64)], torch.int8),
    ],
)
def test_actions_take_their_spaces_dtype(space, actions, dtype):
    inner, buffer = Counter(length=9), ReplayBuffer(50, device="cpu")
    inner.action_space = space
    env = Record(inner, buffer)
    env.reset()
    for action in actions:
        env.step(action)
    got = everything(buffer)["action"]
    assert (got.dtype, got.shape[1:]) == (dtype, space.shape)
    assert got.reshape(-1).tolist() == [torch.as_tensor(action).item() for action in actions]
    assert all(entry[1] is action for entry, action in zip(inner.log, actions, strict=True))


def test_python_numbers_as_observations():
    buffer = ReplayBuffer(50, device="cpu")
    env = Record(gym.make("FrozenLake-v1", is_slippery=False), buffer)
    env.reset()
    env.step(2)
    env.step(1)
    assert stored(buffer) == [(0, 2, 1, 0, False, False), (1, 1, 5, 0, True, False)]


def test_extras_stand_beside_the_action(target):
    buffer = target.buffer(60, num_envs=3)
    envs = Record(vector(NEXT), buffer)
    for _ in range(2):
        obs, _ = envs.reset()
        for _ in range(3):
            value = torch.tensor(obs[:, 0], requires_grad=True)
            obs, *_ = envs.step([1, 1, 1], log_prob=-value, latent={"h": obs})
    batch = everything(buffer)
    assert torch.equal(batch["log_prob"], -batch["obs"][:, 0])
    assert torch.equal(batch["latent", "h"], batch["obs"])
    assert set(batch["next"].keys()) == {"obs", "reward", "terminated", "truncated"}


@pytest.mark.large
@modes
@pytest.mark.parametrize(("padding", "pad"), [("reset", "edge"), ("zero", "zero")])
def test_frame_stacks_are_stored_frame_by_frame(target, mode, padding, pad):
    def stacked(*arguments):
        return gym.wrappers.FrameStackObservation(Counter(*arguments), 4, padding_type=padding)

    plain = target.buffer(300, num_envs=3)
    packed = target.buffer(300, num_envs=3, codecs={"obs": FrameStack(4, pad)})
    envs = Record(Record(vector(mode, stacked), plain), packed)
    for _ in range(2):
        run(envs, 7, lambda obs: [1, 1, 1])
    packed.check()
    assert (everything(packed) == everything(plain)).all()
    assert packed.stats()["field_bytes"]["obs"] * 4 == plain.stats()["field_bytes"]["obs"]


@modes
def test_dict_goals_suit_hindsights_default_keys(mode):
    class Reach(Counter):
        observation_space = spaces.Dict(achieved_goal=NUMBER, desired_goal=NUMBER)

        def observe(self):
            return {"achieved_goal": super().observe(), "desired_goal": np.float32([-1])}

    buffer = ReplayBuffer(300, num_envs=3, device="cpu")
    run(Record(vector(mode, Reach), buffer), 12, lambda obs: [1, 1, 1])
    hindsight = Hindsight(lambda achieved, goal: (achieved == goal)[:, 0], "final", 1)
    batch = buffer.sample_transitions(100, hindsight=hindsight)
    here = batch["obs", "achieved_goal"]
    assert torch.equal(batch["obs", "desired_goal"], here - here % 10 + 2 + here // 1000)
    ends = batch["next", "terminated"] | batch["next", "truncated"]
    assert torch.equal(batch["next", "reward"], ends.float())


TENSOR_CASES = [(NEXT, None), (DISABLED, None), (SAME, "tensor"), (SAME, "list")]


@pytest.mark.large
@pytest.mark.parametrize(("mode", "final"), TENSOR_CASES)
def test_tensor_envs_give_the_same_transitions(target, mode, final):
    buffer = target.buffer(300, num_envs=3)
    run(Record(Tensors(mode, target.device, final), buffer), 15, lambda obs: obs[:, 0].long() % 7)
    buffer.check()
    assert first_episodes(stored(buffer)) == reference()


@pytest.mark.parametrize("backend", ["portable", "triton"])
@pytest.mark.parametrize(("mode", "final"), [*TENSOR_CASES, (SAME, None)])
def test_tensor_envs_never_wait(monkeypatch, backend, mode, final):
    pytest.importorskip("triton")
    # The kernels read nothing on the host, and compiling each variant takes seconds.
    monkeypatch.setattr("gpu_replay.backends.triton.launch.Launch.__call__", lambda *_: None)
    buffer = ReplayBuffer(300, num_envs=3, device="meta", backend=backend)
    envs = Record(Tensors(mode, "meta", final), buffer)

    def cycle():
        obs, _ = envs.reset()
        for t in range(3):
            obs, _, terminated, *_ = envs.step(obs[:, 0].long(), value=obs)
            if t:
                envs.reset(options={"reset_mask": terminated})
        envs.step(obs[:, 0].int(), value=obs)

    with compile_only():
        cycle()
        cycle()
        with watched() as log:
            cycle()
    assert ("index_put_" in log.kernels) == (backend == "portable")


def test_an_end_without_its_final_observation_is_an_error(target):
    buffer = target.buffer(60, num_envs=3)
    envs = Record(Tensors(SAME, target.device, None), buffer)
    with pytest.raises(ValueError, match="final_obs"):
        run(envs, 3, lambda obs: obs[:, 0].long() % 7)
    assert all(entry[2] == entry[0] + 1 for entry in stored(buffer))


@pytest.mark.parametrize("kind", [Thrifty, ThriftyView, ThriftyInside])
def test_a_final_observation_that_the_reset_overwrote_is_an_error(kind):
    envs = Record(vector(SAME, kind), ReplayBuffer(60, num_envs=3, device="cpu"))
    with pytest.raises(ValueError, match="env 0 reuses its observation"):
        run(envs, 2, lambda obs: np.zeros((3, 1), np.float32))


def test_a_wrapper_may_give_the_final_observation_another_structure():
    class Named(gym.vector.VectorWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.single_observation_space = spaces.Dict(x=NUMBER)

        def reset(self, **options):
            obs, info = self.env.reset(**options)
            return {"x": obs}, info

        def step(self, actions):
            obs, *rest, info = self.env.step(actions)
            finals = [x if x is None else {"x": x} for x in info.get("final_obs", [])]
            return {"x": obs}, *rest, {"final_obs": finals}

    buffer = ReplayBuffer(60, num_envs=3, device="cpu", seed=0)
    run(Record(Named(vector(SAME)), buffer), 5, lambda obs: np.zeros(3, int))
    batch = buffer.sample_transitions(64)
    assert batch["next", "terminated"].any()
    assert torch.equal(batch["next", "obs", "x"], batch["obs", "x"] + 1)


def test_a_step_after_the_end_needs_a_reset(target):
    buffer = target.buffer(60, num_envs=3)
    envs = Record(Tensors(NEXT, target.device), buffer, autoreset_mode="Disabled")
    with pytest.raises(gym.error.ResetNeeded, match="autoreset_mode"):
        run(envs, 4, lambda obs: obs[:, 0].long() % 7)
    assert all(entry[2] == entry[0] + 1 for entry in stored(buffer))


def test_a_single_env_needs_its_resets():
    env = Record(Counter(length=1), ReplayBuffer(50, device="cpu"))
    with pytest.raises(gym.error.ResetNeeded, match="first step"):
        env.step(0)
    env.reset()
    env.step(0)
    with pytest.raises(gym.error.ResetNeeded, match="after the end"):
        env.step(0)
    assert len(env.unwrapped.log) == 1


def test_no_episode_spans_a_refused_step():
    buffer = ReplayBuffer(50, device="cpu")
    env = Record(Still(length=9), buffer)
    env.reset()
    env.step(1)
    with pytest.raises(ValueError, match="'surprise'"):
        env.step(2, surprise=1.0)
    env.step(3)
    assert [(entry[1], entry[-1]) for entry in stored(buffer)] == [(1, True), (3, False)]


@pytest.mark.parametrize(
    ("action", "extras", "message"),
    [
        ((0.7, {"push": 1}), {}, r"\('action', '0'\): expected values that its space's int64"),
        ((1,), {}, r"'action': expected the entries \[0, 1\]"),
        ((1, {"push": 1, "pull": 1}), {}, r"expected the entries \['push'\]"),
        ((1, {"push": 1}), {"obs": 1}, "'obs': Record writes this key"),
    ],
)
def test_a_bad_action_is_refused_before_the_env_moves(action, extras, message):
    env = Record(Nested(), ReplayBuffer(50, device="cpu"))
    env.reset()
    with pytest.raises(ValueError, match=message):
        env.step(action, **extras)
    assert not env.unwrapped.log


def test_a_missing_mode_must_be_given():
    inner, buffer = vector(SAME), ReplayBuffer(300, num_envs=3, device="cpu")
    del inner.metadata["autoreset_mode"]
    with pytest.raises(ValueError, match=r"autoreset_mode: .*env\.metadata"):
        Record(inner, buffer)
    envs = Record(inner, buffer, autoreset_mode=SAME)
    envs.reset()
    for _ in range(5):
        envs.step([1, 1, 1])
    assert stored(buffer) == logged(envs)


def test_another_vector_env_in_another_mode_does_not_mislead():
    inner, buffer = vector(SAME), ReplayBuffer(300, num_envs=3, device="cpu")
    vector(NEXT)
    run(Record(inner, buffer), 5)
    assert stored(buffer) == logged(inner)


def test_what_cannot_be_recorded_is_refused_at_once():
    wordy = Counter()
    wordy.observation_space = spaces.Dict(mission=spaces.Text(9))
    for env, num_envs, message in [
        (vector(NEXT), None, "num_envs=3 for this env, got None"),
        (vector(NEXT), 2, "num_envs=3 for this env, got 2"),
        (Counter(), 1, "num_envs=None for this env, got 1"),
        (wordy, None, r"\('obs', 'mission'\): expected a space of numbers"),
        ("CartPole-v1", None, "env: expected a gymnasium Env"),
    ]:
        with pytest.raises(ValueError, match=message):
            Record(env, ReplayBuffer(60, num_envs=num_envs, device="cpu"))


def test_gymnasium_is_imported_only_when_used():
    script = (
        "import sys, gpu_replay, gpu_replay.integrations.torchrl\n"
        "assert not {'gymnasium', 'torchrl'} & sys.modules.keys()\n"
        "sys.modules['gymnasium'] = None\n"
        "import gpu_replay.integrations.gymnasium"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'gpu-replay[gymnasium]'" in result.stderr
