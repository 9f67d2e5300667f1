import torch

from compilefast.ops.linear.geglu import gated, gated_reference

from .timing import Calls, random, report

SHAPES = [(4128, 10240), (4608, 18432), (512, 10240)]  # Z-Image, FLUX.2 and T5-XXL


def calls(rows: int, width: int) -> Calls:
    operands = random(rows, width), random(rows, width), "silu"
    compiled = torch.compile(gated_reference, dynamic=False)
    return {
        "ours": lambda: gated(*operands),
        "PyTorch": lambda: gated_reference(*operands),
        "torch.compile": lambda: compiled(*operands),
    }


def main() -> None:
    report("SwiGLU (rows, width)", calls, SHAPES)


if __name__ == "__main__":
    main()
