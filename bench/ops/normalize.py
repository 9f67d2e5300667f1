from unittest import mock

from compilefast.ops import library
from compilefast.ops.norm import normalize
from compilefast.ops.norm.moments import measure

from .timing import Calls, random, report

SHAPES = [(8, 1280), (16, 1280), (16, 2560), (32, 640), (32, 1280)]


def calls(side: int, channels: int) -> Calls:
    (x, moments), vector = measure(random(2, side, side, channels)), random(channels)

    def ours(small_up_to: int) -> object:
        with mock.patch.object(normalize, "MAX_SMALL_ELEMENTS", small_up_to):
            return normalize.normalize(x, moments, None, None, vector, vector, 32, 1e-5, False)

    return {
        "one launch": lambda: ours(x.numel()),
        "two launches": lambda: ours(0),
        "PyTorch, which measures too": lambda: library.torch_group_norm(x, vector, vector, 32, 1e-5),
    }


def main() -> None:
    report("GroupNorm from its moments (side, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
