import torch.nn.functional as F

from compilefast.ops.fold_norm import fold_norm
from compilefast.ops.layer_norm import layer_norm
from compilefast.ops.normed_linear import normed_linear

from .timing import Calls, random, report

LEVELS = [(8192, 320), (2048, 640), (512, 1280), (8192, 640), (2048, 1280)]


def calls(rows: int, depth: int, width: int) -> Calls:
    x, weight, vector = random(rows, depth), random(width, depth, std=depth**-0.5), random(depth)
    folded = fold_norm(weight, None, vector, vector, vector)
    return {
        "ours": lambda: normed_linear(x, vector, 1e-5, *folded),
        "layer_norm + cuBLAS": lambda: F.linear(layer_norm(x, vector, vector, 1e-5, vector), weight),
        "cuBLAS alone": lambda: F.linear(x, weight),
    }


def main() -> None:
    shapes = [(rows, depth, parts * depth) for rows, depth in LEVELS if depth <= 640 for parts in (1, 3)]
    report("LayerNorm + linear (rows, input width, output width)", calls, shapes)


if __name__ == "__main__":
    main()
