import itertools

import torch.nn.functional as F

from compilefast.ops.conv import plain_conv
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.conv.library_conv import Operands
from compilefast.ops.fp8 import E4M3
from compilefast.ops.norm.moments import measure

from .timing import Calls, random, report

SHAPES = [
    (2, 8, 1280),
    (2, 16, 1280),
    (2, 64, 320),
    (2, 96, 320),
    (2, 128, 320),
    (1, 256, 512),
    (1, 512, 256),
    (1, 1024, 128),
]


def calls(images: int, side: int, channels: int) -> Calls:
    x, residual = random(2, images, side, side, channels)
    bias, x8 = random(channels), x.to(E4M3)
    # Several copies, since in a step the weights do not stay in L2.
    copies = random(4, channels, 3, 3, channels, std=(9 * channels) ** -0.5)
    weights, weights8, scales = itertools.cycle(copies), itertools.cycle(copies.to(E4M3)), bias.float()

    def cudnn() -> object:
        y = F.conv2d(x.movedim(-1, 1), next(weights).movedim(-1, 1), padding=1)
        return measure(y.movedim(1, -1), bias, None, residual)

    return {
        "conv_gemm": lambda: conv_gemm(x, next(weights), bias, None, residual),
        "plain kernel": lambda: plain_conv.launch(Operands(x, next(weights), bias, None, residual)),
        "in FP8": lambda: conv_gemm(x8, next(weights8), bias, None, residual, None, None, None, scales),
        "cuDNN, measure": cudnn,
    }


def main() -> None:
    report("3x3 convolution + bias + residual, and moments (images, side, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
