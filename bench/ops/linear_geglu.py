import torch.nn.functional as F

from compilefast.ops.linear import plain_geglu
from compilefast.ops.linear.geglu import geglu
from compilefast.ops.linear.linear_geglu import linear_geglu

from .timing import Calls, random, report

SHAPES = [(8192, 320), (2048, 640), (512, 1280), (8192, 640), (2048, 1280)]


def calls(rows: int, depth: int) -> Calls:
    x, weight, bias = random(rows, depth), random(8 * depth, depth, std=depth**-0.5), random(8 * depth)
    return {
        "ours": lambda: linear_geglu(x, weight, bias),
        "plain kernel": lambda: plain_geglu.launch(x, weight, bias),
        "cuBLAS + geglu": lambda: geglu(F.linear(x, weight, bias)),
        "cuBLAS alone": lambda: F.linear(x, weight, bias),
    }


def main() -> None:
    report("Linear + GEGLU (rows, input width)", calls, SHAPES)


if __name__ == "__main__":
    main()
