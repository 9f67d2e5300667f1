import torch.nn.functional as F

from compilefast.ops.conv.upsample_conv import interleave_phases, phase_weights

from .timing import Calls, random, report

SHAPES = [
    (2, 8, 1280),
    (2, 16, 1280),
    (2, 32, 640),
    (2, 32, 1280),
    (2, 64, 640),
    (1, 128, 512),
    (1, 512, 256),
]


def calls(images: int, side: int, channels: int) -> Calls:
    x, bias = random(images, side, side, channels).movedim(-1, 1), random(channels)
    weight = random(channels, 3, 3, channels, std=(9 * channels) ** -0.5)
    folded = phase_weights(weight).movedim(-1, 1)
    return {
        "four phases": lambda: interleave_phases(F.conv2d(x, folded, padding=1).movedim(1, -1), bias),
        "PyTorch": lambda: F.conv2d(
            F.interpolate(x, scale_factor=2.0), weight.movedim(-1, 1), bias, padding=1
        ),
        "phase_weights": lambda: phase_weights(weight),
    }


def main() -> None:
    report("Upsample + convolution (images, input side, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
