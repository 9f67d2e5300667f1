import torch
import torch.nn.functional as F

from compilefast.ops.linear.geglu import gated, gated_reference
from compilefast.ops.linear.linear_geglu import _launch, linear_gated

from .timing import Calls, random, report

SHAPES = [(4128, 10240), (4608, 18432), (512, 10240)]  # Z-Image, FLUX.2 and T5-XXL
PRODUCTS = [(4160, 10240, 3840), (1088, 10240, 3840), (512, 10240, 4096)]


def calls(rows: int, width: int) -> Calls:
    operands = random(rows, width), random(rows, width), "silu"
    compiled = torch.compile(gated_reference, dynamic=False)
    return {
        "ours": lambda: gated(*operands),
        "PyTorch": lambda: gated_reference(*operands),
        "torch.compile": lambda: compiled(*operands),
    }


def product_calls(rows: int, width: int, depth: int) -> Calls:
    x, (value, gate) = random(rows, depth), (random(width, depth, std=depth**-0.5) for _ in range(2))
    return {
        "by our rule": lambda: linear_gated(x, value, gate, None, "silu"),
        "our kernel": lambda: _launch(x, value, gate, None, "silu", is_packed=False),
        "cuBLAS + gated": lambda: gated(F.linear(x, value), F.linear(x, gate), "silu"),
    }


def main() -> None:
    report("SwiGLU (rows, width)", calls, SHAPES)
    report("With its two products (rows, width, depth)", product_calls, PRODUCTS)


if __name__ == "__main__":
    main()
