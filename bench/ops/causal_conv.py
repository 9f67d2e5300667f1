import torch
import torch.nn.functional as F

from compilefast.ops.conv.causal_conv import causal_conv, causal_conv_reference

from .timing import Calls, random, report

SHAPES = [(1, 60, 104, 384), (2, 120, 208, 384), (4, 240, 416, 192), (4, 480, 832, 96)]


def calls(frames: int, height: int, width: int, channels: int) -> Calls:
    x, cache = random(1, channels, frames, height, width), random(1, channels, 2, height, width)
    weight, bias = random(channels, channels, 3, 3, 3, std=(27 * channels) ** -0.5), random(channels)
    operands = x.movedim(1, -1).contiguous(), cache.movedim(1, -1), 0, weight.movedim(1, -1), bias, None
    return {
        "causal_conv": lambda: causal_conv(*operands),
        "cuDNN, channels last": lambda: causal_conv_reference(*operands),
        "PyTorch": lambda: F.conv3d(F.pad(torch.cat([cache, x], 2), (1, 1, 1, 1)), weight, bias),
    }


def main() -> None:
    report("3x3x3 convolution after two cached frames (frames, height, width, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
