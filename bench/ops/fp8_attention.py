import torch

from compilefast.ops.attention.self_attention import self_attention, self_attention_reference
from compilefast.ops.fp8 import E4M3
from compilefast.ops.fp8.attention import HEAD_SIZE, fp8_self_attention

from .timing import Calls, random, report

SHAPES = [(9216, 5), (2304, 10), (576, 20), (4096, 10), (1024, 20)]


def calls(tokens: int, heads: int) -> Calls:
    packed, scale = random(2, tokens, 3 * heads * HEAD_SIZE), HEAD_SIZE**-0.5
    wide, narrow = packed.chunk(3, -1), packed.to(E4M3).chunk(3, -1)
    scales = torch.full((heads,), scale, device="cuda")
    return {
        "ours in e4m3": lambda: fp8_self_attention(narrow[0], narrow[1], narrow[2], scales),
        "ours in fp16": lambda: self_attention(wide[0], wide[1], wide[2], heads, scale),
        "SDPA in fp16": lambda: self_attention_reference(wide[0], wide[1], wide[2], heads, scale),
    }


def main() -> None:
    report("FP8 self-attention (tokens, heads of 64)", calls, SHAPES)


if __name__ == "__main__":
    main()
