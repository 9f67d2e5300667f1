from compilefast.ops.norm.channel_norm import channel_norm, channel_norm_reference

from .timing import Calls, random, report

SHAPES = [(6240, 384), (49920, 384), (399360, 192), (1597440, 96)]


def calls(pixels: int, channels: int) -> Calls:
    operands = random(pixels, channels), random(channels), None, channels**0.5, 1e-12, True
    return {
        "channel_norm": lambda: channel_norm(*operands),
        "PyTorch": lambda: channel_norm_reference(*operands),
    }


def main() -> None:
    report("RMSNorm over channels + SiLU (pixels, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
