"""The first two columns decide `scaled_mm.WIDEST_TUNED`, and the last two `fp8_blocks.BREAK_EVEN_WIDTH`."""

import torch.nn.functional as F

from compilefast.ops.fp8.fp8_linear import fp8_linear
from compilefast.ops.fp8.quantize import quantize_rows
from compilefast.ops.fp8.quantize_activated import quantize_activated
from compilefast.ops.fp8.scaled_mm import library_is_preferred, scaled_mm_linear

from .timing import Calls, random, report

STREAMS = [(4096, 3072), (512, 3072), (32, 3072), (8192, 1536), (8192, 1152)]
OTHERS = [(4608, 3072, 21504), (4608, 15360, 3072), (4128, 3840, 20480), (4128, 10240, 3840)]


def calls(rows: int, depth: int, width: int) -> Calls:
    shapes = (rows, depth), (width, depth), (width,)
    x, weight, bias = (random(*shape).bfloat16() for shape in shapes)
    values, weights = quantize_rows(x), quantize_rows(weight)
    chosen = scaled_mm_linear if library_is_preferred(depth, width, x.dtype, x.device) else fp8_linear
    return {
        "fp8_linear": lambda: fp8_linear(*values, *weights, bias, x.dtype),
        "_scaled_mm": lambda: scaled_mm_linear(*values, *weights, bias, x.dtype),
        "by rule, with quantising": lambda: chosen(*quantize_activated(x), *weights, bias, x.dtype),
        "cuBLAS": lambda: F.linear(x, weight, bias),
    }


def main() -> None:
    layers = [(1, 1), (1, 3), (1, 4), (4, 1)]
    shapes = [
        (rows, inputs * width, outputs * width) for rows, width in STREAMS for inputs, outputs in layers
    ]
    report(
        "A transformer's FP8 layers, with bf16 results (rows, input width, output width)",
        calls,
        [*shapes, *OTHERS],
    )


if __name__ == "__main__":
    main()
