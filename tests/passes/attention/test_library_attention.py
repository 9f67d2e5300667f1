import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from compilefast.graph.nodes import Stage
from tests.passes.helpers import compiled, matches, randn

BATCH, HEADS, QUERIES = 2, 3, 4


def layers(make_mask, count=2):
    def function(scores, context, x):
        for _ in range(count):
            x = F.scaled_dot_product_attention(x, context, context, make_mask(scores))
        return x

    return function


def inputs(keys):
    return randn((BATCH, keys), (BATCH, HEADS, keys, 8), (BATCH, HEADS, QUERIES, 8))


def masks_seen(program, given):
    """What each attention of one step gets."""
    masks = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            masks.extend(args[3:4] if op is torch.ops.aten.scaled_dot_product_attention.default else ())
            return op(*args, **(kwargs or {}))

    with torch.inference_mode(), Watch():
        slots = [torch.empty(slot.shape, dtype=slot.dtype) for slot in program.stages.slots]
        program.stages.run([*(x.clone() for x in given), *program.constants, *slots], Stage.WEIGHTS)
    return masks


MASKS = {
    "boolean": lambda s: (s > 0)[:, None, None],
    "boolean, expanded": lambda s: (s > 0)[:, None, None].expand(-1, HEADS, QUERIES, -1),
    "boolean, repeated": lambda s: (s > 0)[:, None, None].repeat(1, 1, QUERIES, 1),
    "additive": lambda s: s[:, None, None],
    "by head": lambda s: s[:, None].repeat_interleave(HEADS, 0).view(BATCH, HEADS, 1, -1),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_prepared_outside_the_step(name):
    program = compiled(layers(MASKS[name]), [], inputs(11), conditioning=(0,))
    assert program.rewrites["library_attention"] == 2
    assert program.stages.step_ops == {"scaled_dot_product_attention": 2}
    masks = masks_seen(program, inputs(11))
    assert [(m.shape, m.dtype, m.stride(0)) for m in masks] == [((BATCH, 1, 1, 11), torch.float64, 16)] * 2


def test_layers_share_the_work_on_a_mask_of_the_step():
    ops = compiled(layers(MASKS["boolean"], 3), [], inputs(11)).stages.step_ops
    assert (ops["log"], ops["constant_pad_nd"], ops["scaled_dot_product_attention"]) == (1, 1, 3)


def test_one_layer_only_loses_its_repeats():
    ops = compiled(layers(MASKS["by head"], 1), [], inputs(11)).stages.step_ops
    assert ops == {"scaled_dot_product_attention": 1}


def test_a_query_that_may_see_no_key():
    function = layers(lambda s: (s > 0)[:, None, None] & (torch.arange(QUERIES)[:, None] > 0))
    assert matches("library_attention", function, [], inputs(11)) == 2


def test_the_callers_switches_still_choose_the_kernel():
    program = compiled(layers(MASKS["boolean"]), [], inputs(11))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RuntimeError, match=r"No (viable|available)"):
        masks_seen(program, inputs(11))


@pytest.mark.parametrize(
    ("make_mask", "keys", "count"),
    [
        (lambda s: None, 11, 2),
        (MASKS["additive"], 16, 2),
        (MASKS["boolean"], 11, 1),
        (lambda s: s[:, None].repeat(HEADS, 1, 1).view(BATCH, HEADS, 1, -1), 16, 2),
        (lambda s: s[:, None, None, :8].repeat(1, 1, 1, 2), 16, 2),
        (lambda s: s[:, None, None].expand(-1, -1, 2, -1).repeat(1, 1, 2, 1), 16, 2),
    ],
)
def test_near_miss(make_mask, keys, count):
    assert matches("library_attention", layers(make_mask, count), [], inputs(keys)) == 0
