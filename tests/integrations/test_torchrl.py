"""A collector's batches go in, and TorchRL's losses give the values that the raw episodes do."""

import functools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from gpu_replay import Mixture, Ordered, Prioritized, ReplayBuffer
from gpu_replay.integrations.torchrl import extend, sample, update_priorities

from ..helpers import transition
from ..standin import watched

pytest.importorskip("gymnasium")
pytest.importorskip("torchrl")

from torchrl import envs, modules, objectives
from torchrl.collectors import Collector

GAMMA = 0.9


def linear(inputs, outputs):
    torch.manual_seed(inputs + outputs)
    return torch.nn.Linear(inputs, outputs)


class Critic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear(4, 1)

    def forward(self, observation, action):
        return self.layer(torch.cat([observation, action], -1))


@functools.cache
def collected(name, num_envs, limit, **options):
    """Three batches of 25 steps per env, as a collector gave them."""

    def make():
        return envs.GymEnv(name)

    transform = envs.Compose(envs.StepCounter(limit), envs.InitTracker(), envs.RewardSum())
    env = envs.TransformedEnv(envs.SerialEnv(num_envs, make) if num_envs else make(), transform)
    env.set_seed(0)
    torch.manual_seed(0)
    frames = 25 * (num_envs or 1)
    collector = Collector(env, None, frames_per_batch=frames, total_frames=3 * frames, **options)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    return batches


def filled(target, batches, num_envs):
    buffer = target.buffer(400, num_envs=num_envs)
    for batch in batches:
        extend(buffer, batch)
    return buffer


def by_hand(batches, n_step=3, gamma=GAMMA):
    """The raw steps, env by env, with each one's return, number of steps and last `next`."""
    rows = []
    for steps in torch.cat(batches, -1).reshape(-1, 75):
        rewards, dones = (steps["next", key][:, 0].tolist() for key in ("reward", "done"))
        for t in range(75):
            k = 1
            while k < n_step and t + k < 75 and not dones[t + k - 1]:
                k += 1
            rows.append((sum(gamma**j * rewards[t + j] for j in range(k)), k, len(rows) + k - 1))
    raw = torch.cat(batches, -1).reshape(-1)
    returns, counts, lasts = map(torch.tensor, zip(*rows, strict=True))
    return raw, returns, counts, raw["next"][lasts]


def everything(source, count, **options):
    return sample(source, count, **{"n_step": 3, "gamma": GAMMA, "by": Ordered()} | options).cpu()


def dqn(**options):
    network = linear(4, 2)
    actor = modules.QValueActor(network, in_keys=["observation"], action_space="one-hot")
    loss = objectives.DQNLoss(actor, action_space="one-hot", delay_value=False, **options)
    loss.make_value_estimator(gamma=GAMMA)
    return loss, network


def dqn_errors(network, batches):
    raw, returns, counts, then = by_hand(batches)
    alive, short = ~then["terminated"][:, 0], counts < 3
    for kind in (~alive, alive & then["done"][:, 0], ~then["done"][:, 0]):
        assert (kind & short).any()  # Cut by a termination, a truncation and the newest row.
    targets = returns + GAMMA**counts * alive * network(then["observation"]).amax(-1)
    return ((network(raw["observation"]) * raw["action"]).sum(-1) - targets).detach() ** 2


@pytest.mark.large
@pytest.mark.parametrize("num_envs", [None, 2])
def test_dqns_loss_at_three_steps(target, num_envs):
    batches = collected("CartPole-v1", num_envs, 17)
    loss, network = dqn()
    errors = dqn_errors(network, batches)
    batch = everything(filled(target, batches, num_envs), len(errors) + 9)  # With padding.
    torch.testing.assert_close(loss(batch)["loss"], errors.mean())
    torch.testing.assert_close(batch["td_error"][: len(errors), 0], errors)


@pytest.mark.large
@pytest.mark.parametrize("num_envs", [None, 2])
def test_ddpgs_loss_at_three_steps(target, num_envs):
    batches = [batch.clone() for batch in collected("Pendulum-v1", num_envs, 8)]
    for batch in batches:  # Pendulum never terminates, so some of its timeouts stand in.
        odd = batch["collector", "traj_ids"][..., None] % 3 == 1
        batch["next", "terminated"] = batch["next", "done"] & odd
        batch["next", "truncated"] = batch["next", "done"] & ~odd
    policy, critic = linear(3, 1), Critic()
    loss = objectives.DDPGLoss(
        TensorDictModule(policy, ["observation"], ["action"]),
        modules.ValueOperator(critic, ["observation", "action"]),
        delay_value=False,
    )
    loss.make_value_estimator(gamma=GAMMA)
    raw, returns, counts, then = by_hand(batches)
    alive = ~then["terminated"][:, 0]
    assert not alive.all()
    later = critic(then["observation"], policy(then["observation"]))[:, 0]
    errors = (
        critic(raw["observation"], raw["action"])[:, 0] - returns - GAMMA**counts * alive * later
    )
    batch = everything(filled(target, batches, num_envs), len(errors))
    torch.testing.assert_close(loss(batch)["loss_value"], errors.pow(2).mean())


@pytest.mark.large
@pytest.mark.parametrize("gamma", [0, 1e-30, 0.5, 1 - 2**-24, 1])
@pytest.mark.parametrize("n_step", [1, 3, 50])
def test_every_key_is_exact_at_any_gamma(target, gamma, n_step):
    batches = collected("CartPole-v1", 2, 17)
    raw, returns, counts, then = by_hand(batches, n_step, gamma)
    batch = everything(filled(target, batches, 2), len(raw), n_step=n_step, gamma=gamma)
    assert torch.equal(batch["steps_to_next_obs"], counts[:, None])
    torch.testing.assert_close(batch["next", "reward"], returns[:, None].float())
    for key in ("observation", "action", "step_count", "is_init", ("collector", "traj_ids")):
        assert torch.equal(batch[key], raw[key]), key
    for key in ("observation", "step_count", "episode_reward", "done", "terminated"):
        assert torch.equal(batch["next", key], then[key]), key
    assert torch.equal(batch["next", "truncated"], then["truncated"] & ~then["terminated"])


def test_steps_are_exact_where_rounding_blurs_the_discount():
    buffer = ReplayBuffer(2000, device="cpu")
    buffer.add_episode({"obs": torch.arange(1500), "reward": torch.ones(1500)})
    batch = everything(buffer, 1499, n_step=1400, gamma=1 - 5e-6)
    assert torch.equal(batch["steps_to_next_obs"][:, 0], batch["next", "obs"] - batch["obs"])


def test_steps_are_those_of_the_draw_if_a_write_follows_it(monkeypatch):
    buffer = ReplayBuffer(50, device="cpu")
    buffer.add_transition(transition(0, 0, 1))

    def draw_then_write(*arguments, **options):
        batch = ReplayBuffer.sample_transitions(buffer, *arguments, **options)
        buffer.add_transition(transition(1, 0, 2))
        return batch

    monkeypatch.setattr(buffer, "sample_transitions", draw_then_write)
    assert everything(buffer, 1)["steps_to_next_obs"].tolist() == [[1]]


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_steps_in_a_mixture_of_rings_that_have_wrapped(target, gamma):
    buffers = [target.buffer(size, num_envs=2) for size in (14, 22, 8)]
    obs = torch.arange(24).reshape(2, 12)
    for period, buffer in enumerate(buffers, 4):
        last = obs % period == period - 1
        buffer.extend({"obs": obs, "reward": obs, "is_last": last, "is_terminal": last})
    batch = everything(Mixture(buffers, [1, 2, 0]), 60, gamma=gamma, by=None)
    assert torch.equal(batch["steps_to_next_obs"][:, 0], batch["next", "obs"] - batch["obs"])
    assert set(batch["steps_to_next_obs"][:, 0].tolist()) == {1, 2, 3}


@pytest.mark.large
def test_a_loss_reads_the_weights_and_its_errors_become_priorities(target):
    batches = collected("CartPole-v1", 2, 17)
    buffer, (loss, network) = filled(target, batches, 2), dqn()
    errors, by = dqn_errors(network, batches), Prioritized(alpha=1, beta=1)
    every = everything(buffer, len(errors))
    loss(every)
    update_priorities(buffer, every, eps=0.5)
    batch = everything(buffer, 64, by=by)
    drawn = errors[(batch["id"][:, None] == every["id"]).int().argmax(1)]
    weights = (drawn + 0.5).min() / (drawn + 0.5)
    torch.testing.assert_close(batch["priority_weight"], weights)
    torch.testing.assert_close(loss(batch)["loss"], (drawn * weights).sum() / weights.sum())


def handmade(**arrival):
    """Four steps that all observe the same, with these entries under `next`."""
    same = torch.zeros(4, 1)
    arrival = {key: torch.tensor(value)[:, None].bool() for key, value in arrival.items()}
    step = {"observation": same, "reward": same + 9, "next": {"observation": same, **arrival}}
    step["next"]["reward"] = same + 1
    return TensorDict(step, [4])


@pytest.mark.parametrize(
    ("flags", "terminated", "truncated"),
    [
        ({}, [0, 1, 0, 1], [0, 0, 0, 0]),
        ({"terminated": [0, 1, 0, 0]}, [0, 1, 0, 0], [0, 0, 0, 1]),
        ({"truncated": [0, 1, 0, 0]}, [0, 0, 0, 1], [0, 1, 0, 0]),
    ],
)
def test_done_fills_in_for_a_missing_flag(target, flags, terminated, truncated):
    buffer = filled(target, [handmade(done=[0, 1, 0, 1], **flags)], None)
    arrival = everything(buffer, 4, n_step=1)["next"]
    assert arrival["terminated"][:, 0].tolist() == terminated
    assert arrival["truncated"][:, 0].tolist() == truncated


def test_a_new_trajectory_ends_an_episode_that_looks_the_same(target):
    batch = handmade(done=[0, 0, 0, 0]).set(("collector", "traj_ids"), torch.tensor([0, 0, 1, 1]))
    before = batch.clone()
    steps = everything(filled(target, [batch], None), 4)["steps_to_next_obs"]
    assert steps[:, 0].tolist() == [2, 1, 2, 1]
    assert (batch == before).all()


@pytest.mark.filterwarnings("ignore:split_trajs")
def test_the_padding_of_split_trajectories_is_left_out():
    batches, buffer = collected("CartPole-v1", 2, 17, split_trajs=True), ReplayBuffer(400)
    for batch in batches:
        extend(buffer, batch)
    assert buffer.count_windows(2) == 150
    batch = everything(buffer, 150)
    moved = batch["next", "step_count"] - batch["step_count"]
    assert torch.equal(batch["steps_to_next_obs"], moved)
    with pytest.raises(ValueError, match="without num_envs"):
        extend(ReplayBuffer(400, num_envs=2), batches[0])


def test_no_call_waits_for_the_device():
    buffer = ReplayBuffer(400, num_envs=2, device="meta", backend="portable")
    steps = collected("CartPole-v1", 2, 17)[0].to("meta")

    def cycle():
        extend(buffer, steps)
        batch = sample(buffer, 8, n_step=3, gamma=GAMMA, by=Prioritized())
        update_priorities(buffer, batch.set("td_error", batch["next", "reward"]))

    cycle()
    cycle()
    with watched() as log:
        cycle()
    assert "index_put_" in log.kernels
    assert "upload" not in log.kernels


def test_bad_batches_are_refused():
    good = handmade(done=[0, 0, 0, 1])
    square = good.expand(4, 4).clone()
    for num_envs, batch, message in [
        (4, good, r"batch size \[4, T\]"),
        (None, square, r"batch size \[T\]"),
        (4, square.clone().refine_names("time", None), "names"),
        (None, good.to_dict(), "expected a TensorDict"),
        (None, good.exclude(("next", "done")), r"\('next', 'done'\) missing"),
        (None, good.clone().set("steps_to_next_obs", torch.ones(4)), "MultiStep"),
        (None, good.clone().set_non_tensor("note", "text"), "'note'"),
    ]:
        buffer = ReplayBuffer(100, num_envs=num_envs)
        with pytest.raises(ValueError, match=message):
            extend(buffer, batch)
        assert not len(buffer)


def test_bad_samples_and_updates_are_refused():
    buffer = ReplayBuffer(100)
    extend(buffer, handmade(done=[0, 0, 0, 1]).set(("next", "agents", "reward"), torch.ones(4, 2)))
    with pytest.raises(ValueError, match="gamma: expected the loss's discount"):
        sample(buffer, 4, n_step=3)
    with pytest.raises(ValueError, match=r"\('next', 'agents', 'reward'\): n_step sums only"):
        sample(buffer, 4, n_step=3, gamma=GAMMA)
    with pytest.raises(ValueError, match="'td_error' missing"):
        update_priorities(buffer, sample(buffer, 4))
