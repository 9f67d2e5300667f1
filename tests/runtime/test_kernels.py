"""A fused op is asked for its kernels once, and not again for each size."""

from unittest import mock

import torch
import torch.nn.functional as F

from compilefast.graph.record import record
from compilefast.ops import dispatch
from compilefast.passes import run_passes
from compilefast.runtime import kernels


def test_a_new_size_asks_for_nothing_and_a_new_width_dtype_or_card_does(monkeypatch):
    def is_asked(tokens, width, dtype=torch.float32):
        weight, x = torch.ones(width, dtype=dtype), torch.ones(2, tokens, width, dtype=dtype)
        graph = record(lambda x: F.layer_norm(x, (width,), weight, weight), [weight], [x]).graph
        run_passes(graph, ())
        with mock.patch.object(kernels, "compile_kernels") as compiler:
            kernels.prepare_kernels(graph)
        return compiler.called and len(list(compiler.call_args.args[0])) == 1

    monkeypatch.setattr(kernels, "_prepared", set())
    assert is_asked(5, 64) and not is_asked(9, 64)
    assert is_asked(9, 128) and is_asked(9, 64, torch.bfloat16)
    with dispatch.hopper_kernels(allowed=False):
        assert is_asked(9, 64)
