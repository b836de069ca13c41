"""Record: a Gymnasium wrapper that writes every transition of an env into a buffer."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..buffer import ReplayBuffer
from ..errors import Key, quote
from ..extras import require
from ..runtime import dtypes
from ..runtime.arrays import Array, against
from ..runtime.device import Fault
from ..store.schema import Flag, Shape, as_array, flatten, is_python, keys_of

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", "gymnasium")

__all__ = ["Record"]

Mode = gym.vector.AutoresetMode
type Leaves = dict[Key, Array]

_OBS, _ACTION, _REWARD = ("obs",), ("action",), ("reward",)


def Record(
    env: gym.Env[Any, Any] | gym.vector.VectorEnv,
    buffer: ReplayBuffer,
    *,
    autoreset_mode: Mode | str | None = None,
) -> "RecordEnv | RecordVectorEnv":
    """Wrap `env`, so that each step is in `buffer` as `obs`, `action` and `reward` once it returns.

    `step(action, **extras)` also stores the agent's other values, such as `log_prob=...`. A reset
    is never stored as a transition, and one in mid-episode truncates that episode. Tensors on the
    buffer's device are never read by the host.

    Args:
        env: A `gymnasium.Env` or a `VectorEnv`. The result is a wrapper of the same kind.
        buffer: Its `num_envs` is the vector env's, or None for a single env.
        autoreset_mode: How `env` resets. By default a vector env's metadata tells, and a single
            env does not reset unless it is under Gymnasium's `Autoreset`.
    """
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        raise ValueError(f"env: expected a gymnasium Env or VectorEnv, got {env!r:.80}")
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"buffer: expected a ReplayBuffer, got {buffer!r:.80}")
    mode = _mode_of(env) if autoreset_mode is None else autoreset_mode
    try:
        mode = Mode(mode)
    except ValueError:
        raise ValueError(
            f"autoreset_mode: expected an AutoresetMode or one of {[m.value for m in Mode]}, in "
            f"env.metadata or as an argument of Record, got {mode!r}"
        ) from None
    kind = RecordVectorEnv if isinstance(env, gym.vector.VectorEnv) else RecordEnv
    return kind(env, buffer, mode)


class _Recorder:
    """Flags and masks here are NumPy bools or tensors on the buffer's device. None is all false."""

    env: Any

    def __init__(self, env: Any, buffer: ReplayBuffer, mode: Mode) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        vector = isinstance(env, gym.vector.VectorEnv)
        if buffer.num_envs != (count := env.num_envs if vector else None):
            raise ValueError(
                f"buffer: expected num_envs={count} for this env, got {buffer.num_envs}"
            )
        self.buffer, self._mode = buffer, mode
        self._lead: Shape = (env.num_envs,) if vector else ()
        self._all = np.ones(self._lead, bool)
        self._spaces = {
            _OBS: env.single_observation_space if vector else env.observation_space,
            _ACTION: env.single_action_space if vector else env.action_space,
        }
        for key, space in self._spaces.items():
            _check_space(key, space)
        self._remote = buffer.device if buffer._device.remote else None
        # Without shared memory, these workers carry out an autoreset even after a manual one.
        self._resets_twice = (
            mode is Mode.NEXT_STEP
            and isinstance(env.unwrapped, gym.vector.AsyncVectorEnv)
            and not env.unwrapped.shared_memory
        )
        self._obs: Leaves | None = None
        self._ended: Array | None = None
        """The envs whose episode is over, and which have not been reset yet."""
        self._cut: Array | None = None
        """The envs that start an episode, while the buffer may still have their last one open."""
        self._fault: Fault | None = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = self._all
        if self._lead and options and "reset_mask" in options:  # The env takes the key out.
            mask = self._flag("reset_mask", options["reset_mask"]) != 0
        result = self.env.reset(seed=seed, options=options)
        self._obs = self._leaves(_OBS, self._spaces[_OBS], result[0], self._lead)
        cut = self._without(mask, self._ended)
        self._cut = _unless_none_set(cut if self._cut is None else self._either(cut, self._cut))
        if self._ended is not None and not self._resets_twice:
            self._ended = _unless_none_set(self._without(self._ended, mask))
        return result

    def step(self, action: Any, **extras: Any) -> Any:
        """The env's `step`. `extras` are stored beside the action, and every step needs them."""
        obs, skipped, mode = self._obs, self._ended, self._mode
        if obs is None:
            raise gym.error.ResetNeeded("call reset on the Record wrapper before its first step")
        if self._fault:
            self._fault.poll()
        if mode is Mode.DISABLED and skipped is not None:
            self._refuse(skipped)
        agent = self._leaves(_ACTION, self._spaces[_ACTION], action, self._lead)
        if extras:
            agent |= _copied_extras(extras)
        result = self.env.step(action)
        then, reward, terminated, truncated, info = result

        # If this step is not stored, the next must not continue the episodes.
        cut, self._cut = self._cut, self._all
        self._obs = then = self._leaves(_OBS, self._spaces[_OBS], then, self._lead)
        flags = self._flag("terminated", terminated), self._flag("truncated", truncated)
        done = _unless_none_set(self._either(*flags))
        if mode is Mode.SAME_STEP:
            if done is not None:
                then, skipped = self._final(then, done, info)
        elif mode is Mode.DISABLED and skipped is not None:
            self._ended = skipped if done is None else self._either(skipped, done)
        else:
            self._ended = done
        if cut is not None and self.buffer._writer.fields:
            # The transition shares this row. Alone, it would continue from an equal observation.
            row = {_REWARD: np.zeros(np.shape(reward), np.float32), ("is_first",): self._all}
            self.buffer.add({**obs, **agent, **row}, mask=cut)
        arrival = {**then, _REWARD: reward, ("terminated",): flags[0], ("truncated",): flags[1]}
        mask = None if skipped is None else ~skipped
        self.buffer.add_transition({**obs, **agent, ("next",): arrival}, mask=mask)
        self._cut = None
        return result

    def _final(self, obs: Leaves, done: Array, info: Any) -> tuple[Leaves, Array | None]:
        """`obs` with the final observations put back, and the envs that lack theirs."""
        space, missing = self._spaces[_OBS], None
        listed = isinstance(info, list)  # As DictInfoToList makes it.
        given = [entry.get("final_obs") for entry in info] if listed else info.get("final_obs")
        if given is None:
            self._refuse(done)
            return obs, done
        if self._lead and (isinstance(given, list) or getattr(given, "dtype", None) == "O"):
            present = np.array([entry is not None for entry in given])
            if (missing := _unless_none_set(self._without(done, present))) is not None:
                self._refuse(missing)
            final = {key: _copied(value) for key, value in obs.items()}
            resets = getattr(self.env.unwrapped, "_env_obs", None)  # A SyncVectorEnv's.
            for i in np.flatnonzero(present).tolist():
                if resets and _overlap(given[i], resets[i]):
                    raise ValueError(
                        f"info['final_obs']: env {i} reuses its observation, so its reset has "
                        "overwritten the final one. Return copies, or use another autoreset mode"
                    )
                for key, value in self._leaves(_OBS, space, given[i], ()).items():
                    _check_final(key, value, obs[key].shape[1:])
                    final[key], value = self._placed(final[key], value)
                    final[key][i] = value
        else:
            final = self._leaves(_OBS, space, given, self._lead)
        for key, value in final.items():
            _check_final(key, value, obs[key].shape)
            where, value, other = self._placed(done, value, obs[key])
            select: Any = torch.where if isinstance(where, torch.Tensor) else np.where
            final[key] = select(against(where, value), value, other)
        return final, missing

    def _refuse(self, envs: Array) -> None:
        """Raise now if the host sees `envs`, or else in a later step if the device finds any."""
        error = _no_final_obs if self._mode is Mode.SAME_STEP else _no_reset
        if not isinstance(envs, torch.Tensor):
            raise error(False)
        self._fault = self._fault or Fault(self.buffer._device, error)
        self._fault.report(envs.any())

    def _leaves(self, key: Key, space: Any, value: Any, lead: Shape) -> Leaves:
        """A copy of each array in `value`, since envs and agents overwrite theirs."""
        if space.shape is not None:
            return {key: self._leaf(key, space, value, lead + space.shape)}
        parts = _parts(space)
        if isinstance(space, gym.spaces.Dict):
            fits = isinstance(value, Mapping) and set(value.keys()) == parts.keys()
        else:
            fits = isinstance(value, tuple | list | np.ndarray) and len(value) == len(parts)
        if not fits:
            raise ValueError(f"{quote(key)}: expected the entries {list(parts)}, got {value!r:.80}")
        leaves: Leaves = {}
        for name, part in parts.items():
            leaves |= self._leaves((*key, str(name)), part, value[name], lead)
        return leaves

    def _leaf(self, key: Key, space: Any, value: Any, shape: Shape) -> Array:
        """In the space's dtype, so that the first value to come by does not fix a narrower one."""
        if type(value) is np.ndarray and value.dtype == space.dtype and value.shape == shape:
            return value.copy()
        (array, given), wanted = as_array(key, value), dtypes.TORCH[space.dtype]
        if array.shape != shape and _squeezed(array.shape) == _squeezed(shape):
            array = array.reshape(shape)
        fits = given == wanted or dtypes.fits(given, wanted)
        if isinstance(array, torch.Tensor):
            if array.device == self._remote:  # Its values are unknown, so it is never narrowed.
                return array.to(wanted if fits else given, copy=True)
            array = (array.float() if given == torch.bfloat16 else array).numpy(force=True)
        if fits:
            return array.astype(space.dtype)
        with np.errstate(invalid="ignore"):
            narrow = array.astype(space.dtype)
        if (narrow != array).any():
            raise ValueError(
                f"{quote(key)}: expected values that its space's {space.dtype} holds, "
                f"got {value!r:.80}"
            )
        return narrow

    def _flag(self, name: str, value: Any) -> Array:
        return Flag((name,)).accept(value, self._lead, self._remote, None)

    def _placed(self, *values: Array) -> Any:
        """All on the device, if any is."""
        if self._remote is None or not any(isinstance(value, torch.Tensor) for value in values):
            return values
        types = [dtypes.TORCH.get(value.dtype, value.dtype) for value in values]
        return self.buffer._device.upload(list(values), types)

    def _either(self, a: Array, b: Array) -> Array:
        a, b = self._placed(a, b)
        return torch.logical_or(a, b) if isinstance(a, torch.Tensor) else a | b

    def _without(self, a: Array, b: Array | None) -> Array:
        if b is None:
            return a
        a, b = self._placed(a, b)
        return a & ~b


class RecordEnv(_Recorder, gym.Wrapper[Any, Any, Any, Any]):
    """What `Record` makes of a single env."""


class RecordVectorEnv(_Recorder, gym.vector.VectorWrapper):
    """What `Record` makes of a vector env."""

    def step(self, actions: Any, **extras: Any) -> Any:  # type: ignore[override]
        return super().step(actions, **extras)


def _mode_of(env: Any) -> Any:
    if isinstance(env, gym.vector.VectorEnv):
        return env.metadata.get("autoreset_mode")
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return Mode.NEXT_STEP
        env = env.env
    return Mode.DISABLED


def _parts(space: Any) -> Mapping[Any, Any]:
    return space.spaces if isinstance(space, gym.spaces.Dict) else dict(enumerate(space.spaces))


def _check_space(key: Key, space: Any) -> None:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for name, part in _parts(space).items():
            _check_space((*key, str(name)), part)
    elif getattr(space, "shape", None) is None or space.dtype not in dtypes.TORCH:
        raise ValueError(
            f"{quote(key)}: expected a space of numbers with a fixed shape, or a Dict or Tuple of "
            f"those, got {space!r:.80}"
        )


def _check_final(key: Key, value: Array, shape: Shape) -> None:
    if value.shape != shape:
        raise ValueError(
            f"info['final_obs']: expected shape {tuple(shape)} for {quote(key)}, "
            f"got {tuple(value.shape)}"
        )


def _overlap(a: Any, b: Any) -> bool:
    """Whether two observations have an array or a dict in common, at any depth."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a is b or any(_overlap(a[name], b[name]) for name in a if name in b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return any(map(_overlap, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.shares_memory(a, b)
    return a is b and isinstance(a, list | torch.Tensor)


def _copied(array: Array) -> Array:
    return array.clone() if isinstance(array, torch.Tensor) else array.copy()


def _copied_extras(extras: dict[str, Any]) -> Leaves:
    if taken := sorted(extras.keys() & {"obs", "reward", "next", "is_first"}):
        raise ValueError(f"{taken[0]!r}: Record writes this key itself, so an extra cannot have it")
    outline, values = flatten(extras)
    return {
        key: value if is_python(value) else _copied(as_array(key, value)[0])
        for key, value in zip(keys_of(outline), values, strict=True)
    }


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _unless_none_set(flags: Array) -> Array | None:
    return flags if isinstance(flags, torch.Tensor) or np.count_nonzero(flags) else None


def _no_final_obs(late: bool) -> Exception:
    return ValueError(
        "info['final_obs']: expected the final observation of each episode that ends in SAME_STEP "
        f"mode. {'An earlier' if late else 'This'} step lacked one, so that transition is lost"
    )


def _no_reset(late: bool) -> Exception:
    return gym.error.ResetNeeded(
        f"{'an earlier' if late else 'this'} step came after the end of an episode, with no reset "
        "between, and is not stored. If the env resets itself, give Record its autoreset_mode"
    )
