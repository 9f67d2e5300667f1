from compilefast.ops import dispatch
from compilefast.ops.norm.group_moments import join_patches, measure_groups

from .timing import Calls, random, report

RANKS, GROUPS = 4, 32
SHAPES = [(64, 256, 320), (32, 128, 640), (16, 64, 1280), (32, 128, 1920)]


def calls(rows: int, columns: int, channels: int) -> Calls:
    x = random(1, rows, columns, channels)

    def moments(is_stale: bool) -> object:
        _, records = measure_groups(x, GROUPS, RANKS)
        return join_patches(records, records[0], 0, is_stale, channels)

    by_pytorch = dispatch.references_only()(moments)
    return {
        "ours": lambda: moments(False),
        "PyTorch": lambda: by_pytorch(False),
        "ours, stale": lambda: moments(True),
        "PyTorch, stale": lambda: by_pytorch(True),
    }


def main() -> None:
    report("A patch's moments, without their transfer (rows, columns, channels)", calls, SHAPES)


if __name__ == "__main__":
    main()
