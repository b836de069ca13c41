"""From a TorchRL collector into a buffer, and on to a loss. It takes only TensorDict."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from ..buffer import ReplayBuffer
from ..errors import quote, real
from ..hindsight import Hindsight
from ..mixing import Mixture
from ..selectors import Ordered, Selector
from ..source import Fields
from ..store.schema import as_key

__all__ = ["extend", "sample", "update_priorities"]

_ECHOES = ("done", "terminated", "truncated", "reward")
"""On the top level, these only repeat what the step before has under `next`."""


def extend(buffer: ReplayBuffer, batch: TensorDictBase) -> None:
    """Append a collector's batch or an env's rollout: `[T]`, or `[num_envs, T]`.

    Every key is stored, but for the flags and the reward of the top level. An episode carries on
    from batch to batch, and ends where `next.done` is true or the collector's `traj_ids` change.
    """
    if not isinstance(batch, TensorDictBase):
        raise ValueError(f"batch: expected a TensorDict, got {type(batch).__name__}")
    if "steps_to_next_obs" in batch:
        raise ValueError(
            "'steps_to_next_obs': expected single steps, got those of a MultiStep. "
            "Collect without it, and give n_step to sample"
        )
    if (mask := batch.get(("collector", "mask"), None)) is not None:
        if buffer.num_envs is not None:
            raise ValueError(
                "('collector', 'mask'): padded trajectories need a buffer without num_envs"
            )
        batch = batch[mask].exclude(("collector", "mask"))
    envs = () if buffer.num_envs is None else (buffer.num_envs,)
    if not batch.ndim or batch.shape[:-1] != envs or "time" in batch.names[:-1]:
        raise ValueError(
            f"batch: expected the batch size [{', '.join([*map(str, envs), 'T'])}] for a buffer "
            f"with num_envs={buffer.num_envs}, got {list(batch.shape)} with names {batch.names}"
        )
    if (done := batch.get(("next", "done"), None)) is None:
        raise ValueError(f"('next', 'done') missing from the batch, which has {list(batch.keys())}")
    steps = {key: value for key, value in batch.items() if key not in _ECHOES}
    arrival = steps["next"] = {key: value for key, value in steps["next"].items() if key != "done"}
    truncated = arrival.get("truncated")
    if "terminated" not in arrival:
        arrival["terminated"] = done if truncated is None else done & ~truncated
    arrival["truncated"] = done if truncated is None else done | truncated
    reward = arrival.get("reward")
    if isinstance(reward, torch.Tensor) and reward.shape == (*batch.shape, 1):
        arrival["reward"] = reward[..., 0]
    if (trajectories := batch.get(("collector", "traj_ids"), None)) is not None:
        # On both levels it is an observation, so a new value starts an episode.
        arrival["collector", "traj_ids"] = trajectories
    buffer.extend_transitions(steps)


def sample(
    source: ReplayBuffer | Mixture,
    batch_size: int,
    *,
    n_step: int = 1,
    gamma: float | None = None,
    fields: Fields = None,
    hindsight: Hindsight | None = None,
    by: Selector | None = None,
) -> TensorDict:
    """`sample_transitions`, in the form that TorchRL's losses read.

    `next` has `reward`, `done`, `terminated` and `truncated`, and the top level has
    `steps_to_next_obs`, all with a trailing 1. `Prioritized` gives `priority_weight`.

    Args:
        gamma: The loss's discount, which the rewards of `n_step` > 1 are summed with.
    """
    if gamma is None and n_step != 1:
        raise ValueError(f"gamma: expected the loss's discount for n_step={n_step}, got None")
    gamma = 1.0 if gamma is None else gamma
    options: Any = {"n_step": n_step, "gamma": gamma, "fields": fields, "hindsight": hindsight}
    batch = source.sample_transitions(batch_size, with_steps=True, by=by, **options)
    arrival = batch.get("next")
    for key in map(as_key, arrival.keys(include_nested=True) if n_step > 1 else ()):
        if key[-1] == "reward" and key[0] != "reward":
            raise ValueError(f"{quote(('next', *key))}: n_step sums only ('next', 'reward')")
    del batch["bootstrap"]
    batch.set("steps_to_next_obs", batch.pop("steps")[:, None])
    terminated, truncated = arrival.get("terminated")[:, None], arrival.get("truncated")[:, None]
    arrival.set("terminated", terminated).set("truncated", truncated)
    arrival.set("done", terminated | truncated)
    reward = arrival.get("reward", None)
    if isinstance(reward, torch.Tensor) and reward.ndim == 1:
        arrival.set("reward", reward[:, None])
    if (weight := batch.pop("weight", None)) is not None:
        batch.set("priority_weight", weight)
    if isinstance(by, Ordered):  # By this key, the losses skip the padding of a last batch.
        batch.set(("collector", "mask"), batch.get("valid"))
    return batch


def update_priorities(
    source: ReplayBuffer | Mixture,
    batch: TensorDictBase,
    *,
    key: str | tuple[str, ...] = "td_error",
    eps: float = 1e-8,
) -> None:
    """Give each transition of `batch` the error that a loss has written into it, plus `eps`.

    Of several errors for one transition, the largest counts. Without `eps`, a transition whose
    error is 0 would never be drawn again.
    """
    ids, errors = batch.get("id", None), batch.get(key, None)
    if ids is None or errors is None:
        raise ValueError(
            f"{'id' if ids is None else key!r} missing: expected a batch from sample, "
            "after a loss has seen it"
        )
    errors = errors.detach().reshape(*ids.shape, -1).abs().amax(-1).float()
    source.update_priorities(ids, errors + real("eps", eps, 0, 1e30))
