import torch
import torch.nn.functional as F

from compilefast.ops.conv.winograd_conv import PLAIN, winograd_input, winograd_weights
from compilefast.ops.conv.winograd_output import winograd_output

from .timing import Calls, random, report

SHAPES = [(2, 16, 1280), (2, 24, 1280), (2, 32, 640), (2, 32, 1280), (2, 48, 640), (2, 64, 320), (2, 64, 640)]


def calls(images: int, side: int, channels: int) -> Calls:
    x, weight = random(images, side, side, channels), random(channels, 3, 3, channels, std=0.01)
    stored = weight.movedim(-1, 1).contiguous().movedim(1, -1)
    taps = winograd_weights(weight, PLAIN).mT
    return {
        "Winograd": lambda: winograd_output(torch.bmm(winograd_input(x, PLAIN), taps), images, side, side),
        "cuDNN": lambda: F.conv2d(x.movedim(-1, 1), weight.movedim(-1, 1), padding=1),
        "winograd_weights": lambda: winograd_weights(stored, PLAIN),
    }


def main() -> None:
    report("3x3 convolution (images, side, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
