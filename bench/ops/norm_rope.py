import torch

from compilefast.ops.attention.norm_rope import Form, Stream, norm_rope, norm_rope_reference

from .timing import Calls, random, report

RMS = Form(128, "rms", eps=1e-6)
# By the batch, the heads and the tokens of each stream.
FORMS = {
    (1, 24, 512, 4096): RMS._replace(rotation="neighbours"),  # FLUX
    (1, 24, 4608): RMS._replace(rotation="neighbours"),
    (2, 24, 4096, 333): RMS._replace(head_size=64),  # SD3.5
    (1, 12, 7800): RMS._replace(rotation="complex", across_heads=True),  # Wan
    (1, 24, 37, 4096): RMS._replace(rotation="complex"),  # Qwen-Image
    (1, 30, 4128): RMS._replace(rotation="complex"),  # Z-Image
}


def calls(batch: int, heads: int, *counts: int) -> Calls:
    form = FORMS[batch, heads, *counts]
    width = heads * form.head_size

    def stream(tokens: int) -> Stream:
        q, k, v = (random(batch, tokens, width) for _ in range(3))
        q_weight, k_weight = (random(width if form.across_heads else form.head_size) for _ in range(2))
        cos, sin = (random(1, tokens, 1, form.head_size).float() if form.rotation else None for _ in range(2))
        return Stream(q, k, v if len(counts) > 1 else None, q_weight, k_weight, cos=cos, sin=sin)

    operands = (*(operand for tokens in counts for operand in stream(tokens)), form)
    compiled, as_large = torch.compile(norm_rope_reference, dynamic=False), torch.cat(norm_rope(*operands))
    return {
        "ours": lambda: norm_rope(*operands),
        "PyTorch": lambda: norm_rope_reference(*operands),
        "torch.compile": lambda: compiled(*operands),
        "a copy of as much": as_large.clone,
    }


def main() -> None:
    report("Norm on Q and K, RoPE and the join (batch, heads, tokens of each stream)", calls, FORMS)


if __name__ == "__main__":
    main()
