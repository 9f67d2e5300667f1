"""Random inputs in the forms that diffusers' models take."""

from dataclasses import dataclass

import torch

BATCH = 2
CHANNELS = 4  # of a latent
TOKENS = 6  # of a prompt
TEXT = 16  # the width of a prompt's embedding
POOLED = 8
VOCABULARY = 32


def call(*args, **kwargs):
    return args, kwargs


@dataclass(frozen=True)
class Draw:
    """The shapes and settings of one call. Each method gives fresh values."""

    side: int = 4
    scale: float = 0.75
    padding: int = 0

    @property
    def batch(self):
        """For a model that takes one size only, and so must differ by its batch."""
        return self.side // 2

    def normal(self, *shape):
        return torch.randn(shape)

    def image(self, channels=CHANNELS, zoom=1):
        return torch.randn(BATCH, channels, 4 * zoom, self.side * zoom)

    def video(self, channels=CHANNELS, frames=2, zoom=1, batch=BATCH):
        return torch.randn(batch, channels, frames, 4 * zoom, self.side * zoom)

    def frames_first(self, channels=CHANNELS):
        return self.video(channels).transpose(1, 2)

    def patches(self, channels=CHANNELS):
        return torch.randn(BATCH, 2 * self.side, channels)

    def patch_ids(self, axes=3):
        return torch.randint(8, (2 * self.side, axes)).float()

    def text(self, width=TEXT):
        return torch.randn(BATCH, TOKENS, width)

    def text_ids(self, axes=3):
        return torch.zeros(TOKENS, axes)

    def pooled(self, width=POOLED):
        return torch.randn(BATCH, width)

    def token_ids(self):
        return torch.randint(3, VOCABULARY, (self.batch, TOKENS))

    def mask(self, dtype=torch.int64, batch=BATCH):
        """The last prompt is padded. Code that skips a full mask must not be replayed for it."""
        mask = torch.ones(batch, TOKENS, dtype=dtype)
        mask[-1, TOKENS - self.padding :] = 0
        return mask

    def timestep(self):
        return torch.randint(1, 1000, ())

    def timesteps(self, batch=BATCH):
        return self.timestep().expand(batch)

    def sigmas(self):
        return torch.rand(BATCH)

    def rotation(self, tokens, width=16):
        angles = torch.randn(tokens, width // 2).repeat_interleave(2, dim=1)
        return angles.cos(), angles.sin()
