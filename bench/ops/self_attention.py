from compilefast.ops.attention.self_attention import (
    guided_self_attention,
    self_attention,
    self_attention_reference,
)
from compilefast.ops.attention.wide_attention import wide_attention

from .timing import Calls, random, report

SHAPES = [(4096, 8, 40), (9216, 5, 64), (2304, 10, 64), (576, 20, 64), (4096, 10, 64), (1024, 20, 64)]
SHAPES += [(144, 20, 64)]  # for the short kernel


def calls(tokens: int, heads: int, head_size: int) -> Calls:
    packed = random(2, tokens, 3 * heads * head_size)
    q, k, v = packed.chunk(3, -1)
    same_q, same_k, same_v = packed[:1].repeat(2, 1, 1).chunk(3, -1)
    scale = head_size**-0.5
    return {
        "ours": lambda: self_attention(q, k, v, heads, scale),
        "SDPA": lambda: self_attention_reference(q, k, v, heads, scale),
        "guided, equal halves": lambda: guided_self_attention(same_q, same_k, same_v, heads, scale),
        "guided, differing": lambda: guided_self_attention(q, k, v, heads, scale),
    }


def share_calls(queries: int, keys: int, heads: int) -> Calls:
    q, (k, v) = random(1, queries, heads * 64), random(1, keys, 2 * heads * 64).chunk(2, -1)
    return {
        "ours": lambda: self_attention(q, k, v, heads, 0.125),
        "SDPA": lambda: self_attention_reference(q, k, v, heads, 0.125),
    }


def wide_calls(tokens: int) -> Calls:
    q, k, v = (random(1, tokens, 512) for _ in range(3))
    return {
        "ours": lambda: wide_attention(q, k, v, 512**-0.5),
        "SDPA": lambda: self_attention_reference(q, k, v, 1, 512**-0.5),
    }


def main() -> None:
    report("Self-attention (tokens, heads, head size)", calls, SHAPES)
    shares = [(1024, 4096, 20), (2048, 4096, 20), (4096, 16384, 10), (8192, 16384, 10)]
    report("A patch's queries over all keys (queries, keys, heads of 64)", share_calls, shares)
    report("The VAE's attention, one head of 512 (tokens)", wide_calls, [(4096,), (9216,), (16384,)])


if __name__ == "__main__":
    main()
