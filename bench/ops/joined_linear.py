import torch
import torch.nn.functional as F

from compilefast.ops.library import linear_into

from .timing import Calls, random, report

# FLUX's single blocks at 1024 and 512 px, and the edges of the pass's rule.
SHAPES = [(4608, 3072, 12288), (1536, 3072, 12288), (256, 3072, 12288), (8192, 1408, 1408)]


def calls(rows: int, width: int, tail_width: int) -> Calls:
    head, tail, joined = random(rows, width), random(rows, tail_width), random(rows, width + tail_width)
    weight, bias = random(width, width + tail_width, std=0.01), random(width)

    def unfused() -> torch.Tensor:
        return F.linear(torch.cat([head, tail], -1), weight, bias)

    return {
        "ours": lambda: linear_into(tail, weight[:, width:], F.linear(head, weight[:, :width], bias)),
        "PyTorch": unfused,
        "torch.compile": torch.compile(unfused, dynamic=False),
        "cuBLAS alone": lambda: F.linear(joined, weight, bias),
    }


def main() -> None:
    report("Linear of a concatenation (rows, width of the head and the output, of the tail)", calls, SHAPES)


if __name__ == "__main__":
    main()
