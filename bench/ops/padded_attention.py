import torch.nn.functional as F

from compilefast.ops.attention.padded_attention import (
    key_lengths,
    padded_attention,
    padded_attention_reference,
)

from .timing import Calls, random, report

HEADS, HEAD_SIZE, KEYS = 16, 72, 300  # PixArt-Sigma


def calls(queries: int, unmasked: int) -> Calls:
    q, k, v = (random(2, tokens, HEADS * HEAD_SIZE) for tokens in (queries, KEYS, KEYS))
    mask = F.pad(q.new_zeros(2, 1, 1, unmasked), (0, 512 - unmasked), value=-10000)[..., :KEYS]
    lengths, scale = key_lengths(k, HEADS), HEAD_SIZE**-0.5
    return {
        "ours": lambda: padded_attention(q, k, v, mask, lengths, HEADS, scale),
        "SDPA": lambda: padded_attention_reference(q, k, v, mask, HEADS, scale),
    }


def main() -> None:
    shapes = [(4096, 40), (4096, 120), (4096, 300), (1024, 40)]
    report("Attention over a padded prompt (queries, unmasked keys)", calls, shapes)


if __name__ == "__main__":
    main()
