from compilefast.ops.conv.transpose import dense_frames, laid_out

from .timing import Calls, random, report

SHAPES = [(60, 104, 384), (240, 416, 192), (480, 832, 96)]


def calls(height: int, width: int, channels: int) -> Calls:
    first, last = random(1, channels, 2, height, width), random(1, 2, height, width, channels).movedim(-1, 1)
    return {
        "to last": lambda: dense_frames(first.movedim(1, -1)),
        "PyTorch, to last": lambda: first.movedim(1, -1).contiguous(),
        "to first": lambda: laid_out(first.stride(), last),
        "PyTorch, to first": last.contiguous,
    }


def main() -> None:
    report("Two frames between channels first and last (height, width, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
