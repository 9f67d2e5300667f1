import torch.nn.functional as F

from compilefast.ops.attention.cross_attention import (
    cross_attention,
    cross_attention_reference,
    projected_cross_attention,
)

from .timing import Calls, random, report

SHAPES = [(4096, 8, 40), (1024, 8, 80), (256, 8, 160), (9216, 5, 64), (4096, 10, 64), (1024, 20, 64)]


def calls(queries: int, heads: int, head_size: int) -> Calls:
    width = heads * head_size
    x, weight = random(2, queries, width), random(width, width, std=width**-0.5)
    context = (random(2, 77, width), random(2, 77, width), heads, head_size**-0.5)
    return {
        "ours": lambda: cross_attention(x, *context),
        "SDPA": lambda: cross_attention_reference(x, *context),
        "ours, projected": lambda: projected_cross_attention(x, weight, *context),
        "cuBLAS + SDPA": lambda: cross_attention_reference(F.linear(x, weight), *context),
    }


def main() -> None:
    report("Cross-attention, 77 keys (queries, heads, head size)", calls, SHAPES)


if __name__ == "__main__":
    main()
