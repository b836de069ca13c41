"""A replay buffer for reinforcement learning that stays on the GPU."""

from .buffer import ReplayBuffer
from .codecs import Quantize
from .episodic import EpisodeBuffer
from .errors import NotEnoughData
from .mixing import Mixture
from .reads import Read
from .selectors import PerEpisode

__all__ = [
    "EpisodeBuffer",
    "Mixture",
    "NotEnoughData",
    "PerEpisode",
    "Quantize",
    "Read",
    "ReplayBuffer",
]
