"""A replay buffer for reinforcement learning that stays on the GPU."""

from .buffer import ReplayBuffer
from .codecs import Quantize
from .errors import NotEnoughData
from .selectors import PerEpisode

__all__ = ["NotEnoughData", "PerEpisode", "Quantize", "ReplayBuffer"]
