import torch.nn.functional as F

from compilefast.ops.norm.group_norm import group_norm, skip_group_norm
from compilefast.ops.norm.moments import measure
from compilefast.ops.norm.normalize import normalize

from .timing import Calls, random, report

SHAPES = [
    (2, 8, 1280),
    (2, 16, 1280),
    (2, 32, 640),
    (2, 64, 320),
    (2, 128, 960),
    (1, 512, 256),
    (1, 1024, 128),
]


def calls(images: int, side: int, channels: int) -> Calls:
    x, residual = random(images, side, side, channels), random(images, side, side, channels)
    weight, bias = random(channels), random(channels)
    planar = x.movedim(-1, 1).contiguous()
    _, moments = measure(x)
    return {
        "from moments": lambda: normalize(x, moments, None, None, weight, bias, 32, 1e-5, True),
        "measure, with residual": lambda: measure(x, bias, None, residual),
        "ours": lambda: group_norm(x, weight, bias, 32, 1e-5, True),
        "ours, with residual": lambda: skip_group_norm(x, weight, bias, 32, 1e-5, True, bias, residual),
        "PyTorch NCHW": lambda: F.silu(F.group_norm(planar, 32, weight, bias)),
        "PyTorch NHWC": lambda: F.silu(F.group_norm(x.movedim(-1, 1), 32, weight, bias)),
    }


def main() -> None:
    report("GroupNorm + SiLU (images, side, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
