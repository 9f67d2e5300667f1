import torch
from torch import Tensor

from compilefast.ops.bias_residual import bias_residual


def phase_weights(w: Tensor) -> Tensor:
    def fold(taps: Tensor, dim: int) -> Tensor:
        first, middle, last = taps.unbind(dim)
        return torch.stack(
            [torch.stack([first, middle + last], dim), torch.stack([first + middle, last], dim)]
        )

    phases = fold(fold(w.to(torch.promote_types(w.dtype, torch.float32)), -2), -3)
    return phases.flatten(0, 2).to(w.dtype).contiguous()


def interleave_phases(y: Tensor, bias: Tensor | None = None) -> Tensor:
    batch, height, width, channels = y.shape[0], y.shape[1] - 1, y.shape[2] - 1, y.shape[3] // 4
    phases = y.unflatten(-1, (2, 2, channels))
    rows = [torch.stack([phases[:, a : a + height, b : b + width, a, b] for b in (0, 1)], 3) for a in (0, 1)]
    return bias_residual(torch.stack(rows, 2).reshape(batch, 2 * height, 2 * width, channels), bias)
