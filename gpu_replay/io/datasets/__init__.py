"""Loaders for the datasets of other libraries. Each returns a ReplayBuffer.

They share these keywords:
    keys: The fields to load. By default all but `infos` and `log_*`.
    exclude: Fields to leave out. In both lists a key stands for all that are nested under it.
    float32: Store float64 values as float32.
    into: A buffer to append to. The dataset is read twice, so that an error changes nothing.
    capacity: That of the new buffer. By default the dataset's rows.
    evict: Let rows be evicted if the dataset does not fit, which is otherwise a ValueError.
    device, seed, codecs, host, backend: For the new buffer.
"""

from .d4rl import load_d4rl
from .minari import load_minari
from .npz import load_npz
from .tdmpc2 import load_tdmpc2

__all__ = ["load_d4rl", "load_minari", "load_npz", "load_tdmpc2"]
