import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops.norm.modulated_norm import (
    Norm,
    Residual,
    fp8_residual_norm,
    gated_residual,
    modulated_norm,
    residual_norm,
)

from .timing import Calls, random, report

SHAPES = [(1, 4608, 3072), (1, 512, 3072), (2, 4096, 1536), (2, 4096, 1152), (1, 7800, 1536), (1, 4128, 3840)]


def adaptive(x: Tensor, branch: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    total = x + gate * branch
    return F.layer_norm(total, total.shape[-1:], eps=1e-6) * (1 + scale) + shift, total


def calls(images: int, tokens: int, width: int) -> Calls:
    x, branch, weight = random(images, tokens, width), random(images, tokens, width), random(width)
    gate, scale, shift = random(images, 1, 3 * width).chunk(3, -1)
    residual, norm = Residual(branch, gate), Norm(True, 1e-6, scale=scale, scale_offset=1.0, shift=shift)
    sandwich = residual._replace(tanh=True, branch_eps=1e-5, branch_weight=weight)
    scaled = norm._replace(centred=False, weight=weight, shift=None)
    compiled = torch.compile(adaptive, dynamic=False)
    return {
        "ours": lambda: residual_norm(x, x.dtype, *residual, *norm),
        "torch.compile": lambda: compiled(x, branch, gate, scale, shift),
        "PyTorch": lambda: adaptive(x, branch, gate, scale, shift),
        "ours, to e4m3": lambda: fp8_residual_norm(x, x.dtype, *residual, *norm),
        "ours, sandwich": lambda: residual_norm(x, x.dtype, *sandwich, *scaled),
        "norm alone": lambda: modulated_norm(x, x.dtype, *norm),
        "residual alone": lambda: gated_residual(x, x.dtype, *residual),
        "addcmul": lambda: torch.addcmul(x, gate, branch),
    }


def main() -> None:
    report("Gated residual, LayerNorm, scale and shift (images, tokens, width)", calls, SHAPES)


if __name__ == "__main__":
    main()
