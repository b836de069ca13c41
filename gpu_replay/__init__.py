"""A replay buffer for reinforcement learning that stays on the GPU."""

from .buffer import ReplayBuffer
from .codecs import FrameStack, Narrow, OneHot, Quantize
from .episodic import EpisodeBuffer
from .errors import CheckpointError, NotEnoughData
from .hindsight import Hindsight
from .mixing import Mixture
from .reads import Read
from .selectors import Epochs, Online, Ordered, PerEpisode, Prioritized, Recent

__all__ = [
    "CheckpointError",
    "EpisodeBuffer",
    "Epochs",
    "FrameStack",
    "Hindsight",
    "Mixture",
    "Narrow",
    "NotEnoughData",
    "OneHot",
    "Online",
    "Ordered",
    "PerEpisode",
    "Prioritized",
    "Quantize",
    "Read",
    "Recent",
    "ReplayBuffer",
]
