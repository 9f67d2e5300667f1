import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops.fp8.quantize import quantize_rows, quantize_rows_reference
from compilefast.ops.fp8.quantize_activated import quantize_activated

from .timing import Calls, random, report

SHAPES = [
    (4096, 12288, 0),
    (4608, 12288, 3072),
    (8192, 6144, 0),
    (7800, 8960, 0),
    (4096, 3072, 0),
    (8192, 1536, 0),
]


def activated(x: Tensor, head: Tensor | None) -> tuple[Tensor, Tensor]:
    y = F.gelu(x, approximate="tanh")
    return quantize_rows_reference(y if head is None else torch.cat([head, y], -1))


def calls(rows: int, width: int, head_width: int) -> Calls:
    x, factor = random(rows, width), random(rows, width)
    head = random(rows, head_width) if head_width else None
    compiled = torch.compile(activated, dynamic=False)
    return {
        "ours, GELU": lambda: quantize_activated(x, "gelu_tanh", None, head),
        "torch.compile, GELU": lambda: compiled(x, head),
        "ours, SwiGLU": lambda: quantize_activated(x, "silu", factor, head),
        "ours, x alone": lambda: quantize_activated(x),
        "quantize_rows": lambda: quantize_rows(x),
    }


def main() -> None:
    report("Activation and e4m3 (rows, width, width of what stands before it)", calls, SHAPES)


if __name__ == "__main__":
    main()
