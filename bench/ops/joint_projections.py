import torch
import torch.nn.functional as F
from torch import Tensor

from compilefast.ops.attention.joint_projections import linear_to_tokens

from .timing import Calls, random, report

# FLUX and Qwen-Image.
WRITES = [(512, 4096, 3072), (37, 4096, 3072)]
# SD3.5's streams at 1024 and 512 px, and in a larger batch.
READS = [(2, 4096, 333, 1536), (2, 333, 4096, 1536), (2, 1024, 333, 1536), (8, 4096, 333, 1536)]


def writing_calls(first: int, second: int, width: int) -> Calls:
    text, image = random(1, first, width), random(1, second, width)
    weight, bias = random(width, width, std=width**-0.5), random(width)

    def in_place() -> Tensor:
        joint = linear_to_tokens(text, weight, bias, None, 0, first + second)
        return linear_to_tokens(image, weight, bias, joint, first, first + second)

    def joined() -> Tensor:
        return torch.cat([F.linear(text, weight, bias), F.linear(image, weight, bias)], 1)

    return {
        "ours": in_place,
        "PyTorch": joined,
        "torch.compile": torch.compile(joined, dynamic=False),
        "cuBLAS alone": lambda: (F.linear(text, weight, bias), F.linear(image, weight, bias)),
    }


def reading_calls(batch: int, tokens: int, others: int, width: int) -> Calls:
    x = random(batch, tokens + others, width)[:, :tokens]
    dense, weight, bias = x.contiguous(), random(width, width, std=width**-0.5), random(width)
    return {
        "image by image": lambda: linear_to_tokens(x, weight, bias, None, 0, tokens),
        "from a copy": lambda: F.linear(x.contiguous(), weight, bias),
        "PyTorch": lambda: F.linear(x, weight, bias),
        "torch.compile": torch.compile(lambda: F.linear(x, weight, bias), dynamic=False),
        "cuBLAS alone": lambda: F.linear(dense, weight, bias),
    }


def main() -> None:
    report("Two projections into a joint sequence (tokens of each, width)", writing_calls, WRITES)
    report("A projection of one stream (batch, its tokens, the other's, width)", reading_calls, READS)


if __name__ == "__main__":
    main()
