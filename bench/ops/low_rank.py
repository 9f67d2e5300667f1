import torch
import torch.nn.functional as F

from compilefast.ops.library import linear_gelu_into, linear_into, up_projection

from .timing import Calls, random, report

SHAPES = [(4608, 3072, 3072, 64), (4608, 3072, 12288, 64), (512, 3072, 3072, 16), (8192, 1536, 1536, 64)]


def calls(rows: int, depth: int, width: int, rank: int) -> Calls:
    x, weight, bias = random(rows, depth), random(width, depth, std=depth**-0.5), random(width)
    down, up = random(rank, depth, std=depth**-0.5), random(width, rank, std=0.05)

    def term() -> torch.Tensor:
        return up_projection(F.linear(x, down), up, 0.7, bias, None)

    def unfused() -> torch.Tensor:
        return F.linear(x, weight, bias) + F.linear(F.linear(x, down), up) * 0.7

    return {
        "ours": lambda: linear_into(x, weight, term()),
        "term last": lambda: up_projection(F.linear(x, down), up, 0.7, None, F.linear(x, weight, bias)),
        "PyTorch": unfused,
        "torch.compile": torch.compile(unfused, dynamic=False),
        "no LoRA": lambda: F.linear(x, weight, bias),
        "ours with GELU": lambda: linear_gelu_into(x, weight, term()),
        "ours, then GELU": lambda: F.gelu(linear_into(x, weight, term()), approximate="tanh"),
    }


def main() -> None:
    report("Linear + an unmerged LoRA (rows, input width, output width, rank)", calls, SHAPES)


if __name__ == "__main__":
    main()
