import torch
import torch.nn.functional as F

from compilefast.ops.library import linear_gelu

from .timing import Calls, random, report

# FLUX's single and text streams, SD3.5, PixArt and Wan.
SHAPES = [(4608, 3072, 12288), (512, 3072, 12288), (8192, 1536, 6144), (8192, 1152, 4608), (7800, 1536, 8960)]


def calls(rows: int, depth: int, width: int) -> Calls:
    x, weight, bias = random(rows, depth), random(width, depth, std=depth**-0.5), random(width)

    def unfused() -> torch.Tensor:
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")

    return {
        "ours": lambda: linear_gelu(x, weight, bias),
        "PyTorch": unfused,
        "torch.compile": torch.compile(unfused, dynamic=False),
        "cuBLAS alone": lambda: F.linear(x, weight, bias),
    }


def main() -> None:
    report("Linear + tanh-GELU (rows, input width, output width)", calls, SHAPES)


if __name__ == "__main__":
    main()
