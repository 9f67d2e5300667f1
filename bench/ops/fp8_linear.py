import torch
import torch.nn.functional as F

from compilefast.ops.fp8.fp8_linear import GROUP, fp8_linear, fp8_linear_geglu
from compilefast.ops.fp8.quantize import quantize_rows

from .timing import Calls, random, report

LEVELS = [(8192, 320), (2048, 640), (512, 1280), (8192, 640), (2048, 1280)]


def calls(rows: int, depth: int, width: int) -> Calls:
    x, weight = random(rows, depth), random(width, depth, std=depth**-0.5)
    (values, scales), (weights, weight_scales) = quantize_rows(x), quantize_rows(weight)
    op = fp8_linear_geglu if width == 8 * depth else fp8_linear
    given = scales[:, None].repeat(1, depth // GROUP) if depth == 4 * width else scales
    return {
        "ours": lambda: op(values, given, weights, weight_scales, None, x.dtype),
        "_scaled_mm by rows": lambda: torch._scaled_mm(
            values,
            weights.T,
            scales[:, None],
            weight_scales[None],
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        ),
        "cuBLAS fp16": lambda: F.linear(x, weight),
    }


def main() -> None:
    layers = [(1, 1), (1, 3), (1, 8), (4, 1)]
    shapes = [(rows, inputs * width, outputs * width) for rows, width in LEVELS for inputs, outputs in layers]
    report("FP8 linear (rows, input width, output width); ours adds GEGLU to the widest", calls, shapes)


if __name__ == "__main__":
    main()
