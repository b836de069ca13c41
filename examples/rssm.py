"""A small recurrent state-space model in the manner of PlaNet, for 64×64 frames.

Tensors are time-major. Frames are `[T, B, 64, 64, 3]` in ±0.5.
"""

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

HIDDEN, BELIEF, STATE = 128, 96, 8
FREE_NATS = 1.0


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ELU(), nn.Linear(HIDDEN, outputs))


def gaussian(parameters: Tensor) -> Normal:
    mean, spread = parameters.chunk(2, -1)
    return Normal(mean, nn.functional.softplus(spread) + 0.1, validate_args=False)


class WorldModel(nn.Module):
    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 4), nn.ELU(), nn.Conv2d(16, 32, 2, 2), nn.ELU()),
            *(nn.Flatten(), nn.Linear(32 * 8 * 8, HIDDEN), nn.LayerNorm(HIDDEN)),
        )
        self.inputs = nn.Sequential(nn.Linear(STATE + action_size, BELIEF), nn.ELU())
        self.cell = nn.GRUCell(BELIEF, BELIEF)
        self.prior = mlp(BELIEF, 2 * STATE)
        self.posterior = mlp(BELIEF + HIDDEN, 2 * STATE)
        self.reward = mlp(BELIEF + STATE, 1)
        self.decoder = nn.Sequential(
            *(mlp(BELIEF + STATE, 32 * 8 * 8), nn.ELU(), nn.Unflatten(1, (32, 8, 8))),
            *(nn.ConvTranspose2d(32, 16, 2, 2), nn.ELU(), nn.ConvTranspose2d(16, 3, 4, 4)),
        )

    def unroll(self, frames: Tensor, previous_actions: Tensor) -> tuple[Tensor, Normal, Normal]:
        """Features for each action, and the posterior and prior for each frame.

        Where the frames run out before the actions do, the model goes on from its prior alone.
        """
        seen = self.encoder(frames.flatten(0, 1).permute(0, 3, 1, 2)).unflatten(0, frames.shape[:2])
        belief = seen.new_zeros(frames.shape[1], BELIEF)
        state = seen.new_zeros(frames.shape[1], STATE)
        beliefs, states, posteriors = [], [], []
        for t, action in enumerate(previous_actions):
            belief = self.cell(self.inputs(torch.cat([state, action], -1)), belief)
            if t < len(seen):
                posteriors.append(self.posterior(torch.cat([belief, seen[t]], -1)))
                state = gaussian(posteriors[-1]).rsample()
            else:
                state = gaussian(self.prior(belief)).mean
            beliefs.append(belief)
            states.append(state)
        features = torch.cat([torch.stack(beliefs), torch.stack(states)], -1)
        prior = gaussian(self.prior(features[: len(seen), :, :BELIEF]))
        return features, gaussian(torch.stack(posteriors)), prior

    def decode(self, features: Tensor) -> Tensor:
        frames = self.decoder(features.flatten(0, 1)).permute(0, 2, 3, 1)
        return frames.unflatten(0, features.shape[:2])

    def loss(self, frames: Tensor, previous_actions: Tensor, rewards: Tensor) -> Tensor:
        features, posterior, prior = self.unroll(frames, previous_actions)
        pixels = nn.functional.mse_loss(self.decode(features), frames) * frames[0, 0].numel() / 2
        reward = nn.functional.mse_loss(self.reward(features).squeeze(-1), rewards) / 2
        divergence = kl_divergence(posterior, prior).sum(-1).clamp(min=FREE_NATS).mean()
        return pixels + reward + divergence

    @torch.no_grad()
    def predict(self, frames: Tensor, previous_actions: Tensor) -> Tensor:
        return self.decode(self.unroll(frames, previous_actions)[0])
