"""Small models that reach what the tiny pipelines do not."""

import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    """Over an image's tokens, with a prompt's joined to them."""

    def __init__(self, heads=5, key_heads=None, then=None, size=4):
        super().__init__()
        torch.manual_seed(0)
        self.heads, self.key_heads, self.then, self.size = heads, key_heads or heads, then, size
        self.q, self.out = nn.Linear(8, size * heads), nn.Linear(size * heads, 8)
        self.k, self.v = nn.Linear(8, size * self.key_heads), nn.Linear(8, size * self.key_heads)
        self.double()

    def forward(self, image, text, mask=None):
        x = torch.cat([text, image], 1)
        q, k, v = (
            layer(x).unflatten(2, (-1, self.size)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=self.heads != self.key_heads)
        y = y.transpose(1, 2).flatten(2)
        return self.out(getattr(y, self.then)(1) if self.then else y)[:, text.shape[1] :]


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1),
            nn.GroupNorm(2, 8),
            nn.Conv2d(8, 8, 7, padding=3, groups=2),  # its halo is more than a neighbour holds
            nn.Conv2d(8, 8, 3, padding=2, dilation=2),
            nn.Conv2d(8, 8, (3, 1)),
            nn.Conv2d(8, 8, 4, stride=3, padding=2),
            nn.Upsample(scale_factor=2),
            nn.Tanh(),
            nn.ConstantPad2d((0, 1, 3, 1), 0.5),
            nn.Conv2d(8, 4, 3, stride=2),
        ).double()

    def forward(self, x):
        return self.layers(x)


def drawn(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
