"""Device functions that several kernels share."""

from __future__ import annotations

from compilefast.ops.toolchain import INTERPRETED, gdc_launch_dependents, gdc_wait, jit, tl


@jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait until the kernel before has finished, then let the next be scheduled.

    No kernel reads even its weights before this, so any kernel may precede it.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@jit
def prefetch(vector: tl.tensor, size: tl.tensor, present: tl.tensor) -> None:
    """Start moving up to 32 KB of a parameter to L2, which it has left since the last step.

    L2 is coherent, so unlike a load this may come before `await_inputs`.
    """
    if not INTERPRETED:
        line: tl.constexpr = 1024 // vector.dtype.element_ty.primitive_bitwidth
        addresses = (vector + tl.minimum(tl.arange(0, 256) * line, size - 1)).to(tl.int64)
        if present != 0:
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.u32 $0, 0;",
                "=r,l",
                [addresses],
                tl.int32,
                is_pure=False,
                pack=1,
            )


@jit
def vector_block(
    block: tl.tensor, row_vectors: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Row and column, each [BLOCK, 1], of one block of a matrix's vectors taken in order."""
    start = block.to(tl.int64) * BLOCK
    first_row = start // row_vectors
    index = (start - first_row * row_vectors).to(tl.int32) + tl.arange(0, BLOCK)[:, None]
    return first_row + index // row_vectors, index % row_vectors


@jit
def sigmoid2(x: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^x), in three instructions."""
    denominator = 1.0 + tl.exp2(x)
    if INTERPRETED:
        result = 1.0 / denominator
    else:
        result = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, is_pure=True, pack=1
        )
    return result


@jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid2(x * -1.4426950408889634)


@jit
def gelu(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """GELU by `erf`, or for 16-bit results as the logistic of an odd quintic, which is within 3e-5 of it."""
    if EXACT:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        square = tl.minimum(x * x, 50.0)  # The quintic turns back beyond this.
        gate = sigmoid2(x * (-2.3011213 + square * (-0.10677573 + square * 0.0010142631)))
    return x * gate


@jit
def e4m3_scale(peak: tl.tensor) -> tl.tensor:
    """The scale that takes `peak` to e4m3's largest value. It has an inverse even for a row of zeros."""
    return tl.maximum(peak, 1e-20) * (1 / 448)


@jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """The nearest e4m3 value to fp32 `x`."""
    if INTERPRETED:  # Its own conversion drops a carry into the exponent, and mistakes subnormals.
        step = tl.exp2(tl.floor(tl.log2(tl.maximum(tl.abs(x), 1 / 64))) - 3)
        steps = tl.floor(tl.abs(x) / step + 0.5)
        code = tl.minimum((tl.log2(step) + 9) * 8 + steps, 126) + tl.where(x < 0, 128, 0)
        result = code.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    else:
        result = x.to(tl.float8e4nv)
    return result


@jit
def scaled_geglu(value: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """GEGLU in seven instructions, of operands that come divided by the root of 2.

    It is `gelu`'s quintic under the hardware's tanh. A factor stops at 0, before the quintic turns back.
    """
    square = gate * gate
    if INTERPRETED:
        factor = tl.maximum(0.10466778 - 0.0019884794 * square, 0.0)
        tanh = 2.0 * sigmoid2(gate * (1.1278464 + factor * square) * -2.8853900817779268) - 1.0
    else:
        factor = tl.inline_asm_elementwise(
            "fma.rn.sat.f32 $0, $1, -0.0019884794, 0.10466778;",
            "=f,f",
            [square],
            tl.float32,
            is_pure=True,
            pack=1,
        )
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;",
            "=f,f",
            [gate * (1.1278464 + factor * square)],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    half = value * gate
    return half + half * tanh
