import torch
from torch.utils._pytree import tree_leaves

from compilefast.graph.nodes import Stage
from compilefast.graph.record import record
from compilefast.options import Options
from compilefast.passes import PASS_NAMES
from compilefast.runtime.outputs import copied_out
from compilefast.runtime.program import build_program


def randn(*shapes):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def compiled(function, weights, inputs, conditioning=(), disable=(), relative_error=None, **options):
    """Compile `function(*weights, *inputs)`, check its numbers on fresh inputs, and return the program.

    In float64, a rewrite that is an identity leaves next to no error. Only FP8 needs `relative_error`.
    """
    recording = record(lambda *tensors: function(*weights, *tensors), weights, inputs)
    with torch.no_grad():
        program = build_program(
            recording, weights, inputs, conditioning, Options(disable=disable, **options), in_loop=True
        )
        fresh = [torch.randn_like(x) if x.is_floating_point() else x for x in inputs]
        given = [x.clone() for x in (*weights, *fresh)]
        slots = [torch.empty(slot.shape, dtype=slot.dtype) for slot in program.stages.slots]
        tensors = [*given, *program.constants, *slots]
        program.stages.run(tensors)
        outputs = program.stages.run(tensors, Stage.STEP)  # it must find its inputs and slots intact
        torch.testing.assert_close(given, [*weights, *fresh], rtol=0, atol=0)
        laid_out = copied_out(program, outputs, None)
        found, expected = program.result.build(laid_out, given), function(*weights, *fresh)
    if relative_error is None:
        torch.testing.assert_close(found, expected)
    else:
        for output, exact in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            assert (output - exact).norm() <= relative_error * exact.norm()
    return program


def matches(name, function, weights, inputs, **options):
    assert name in PASS_NAMES
    return compiled(function, weights, inputs, **options).rewrites.get(name, 0)


def step_ops(function, weights, inputs, **options):
    return compiled(function, weights, inputs, **options).stages.step_ops
