import numpy as np
import pytest

from gpu_replay.dropin.diffuser import ReplayBuffer

from ..helpers import distinct


def path(start, length, terminal=False, timeout=False):
    t, end = np.arange(start, start + length), np.arange(length) == length - 1
    rows = {"observations": np.stack([t, -t], 1), "rewards": t + 0.5}
    return rows | {"terminals": end & terminal, "timeouts": end & timeout}


def numbered(device="cpu", room=5):
    buffer = ReplayBuffer(room, 4, -100, device=device)
    for one in (path(10, 2, terminal=True, timeout=True), path(20, 4, timeout=True), path(30, 3)):
        buffer.add_path(one)
    return buffer


def test_fields_are_padded_float32_arrays_with_the_penalty():
    buffer = numbered()
    buffer.truncate_path(2, 1)
    buffer.finalize()
    assert buffer.observations is buffer["observations"]
    assert {(type(x), x.dtype.name) for _, x in buffer.items()} == {(np.ndarray, "float32")}
    assert buffer.observations[0].tolist() == [[10, -10], [11, -11], [0, 0], [0, 0]]
    assert buffer.rewards[:2, :, 0].tolist() == [[10.5, -88.5, 0, 0], [20.5, 21.5, 22.5, 23.5]]
    assert (buffer.n_episodes, buffer.n_steps, buffer.path_lengths.tolist()) == (3, 7, [2, 4, 1])
    buffer["normed"], buffer.rewards = buffer.rewards * 2, buffer.rewards * 0
    assert (buffer.normed[1, 0, 0], buffer["rewards"].any()) == (41, False)
    assert " observations: (3, 4, 2)" in repr(buffer)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"extra": np.zeros(4)}, "extra"),
        ({"rewards": np.zeros(1)}, "'rewards'"),
        ({"observations": np.ones(4)}, "'observations'"),
        ({"observations": np.ones((5, 2))}, "1 to 4 steps"),
        ({"terminals": [0, 0, 0, 1], "timeouts": [1, 0, 0, 0]}, "'timeouts'"),
    ],
)
def test_a_bad_path_is_named_and_leaves_no_trace(change, words):
    buffer = numbered()
    with pytest.raises(ValueError, match=words):
        buffer.add_path(path(40, 4) | change)
    assert (buffer.n_episodes, any(x[3:].any() for _, x in buffer.items())) == (3, False)


def test_a_full_buffer_says_so():
    with pytest.raises(IndexError, match="max_n_episodes"):
        numbered(room=3).add_path(path(0, 1))


def test_windows_on_the_device_are_those_that_the_dataset_indexes(device):
    buffer = numbered(device)
    buffer["normed"] = buffer.observations[..., :1] - 1
    batch = buffer.windows(3).sample(64)
    assert distinct(batch["normed"][..., 0]) == {(9, 10, -1), (19, 20, 21), (29, 30, 31)}
    assert (batch["padding"] == (batch["observations"][..., 0] == 0)).all()
    batch = buffer.windows(2, use_padding=False, keys=["observations"]).sample(64)
    assert distinct(batch["observations"][..., 0]) == {(20, 21), (21, 22), (30, 31)}
