"""Calls of the transformers' norms and residuals, and of a patch's moments."""

import torch

from compilefast.ops.norm.group_moments import join_patches, measure_groups
from compilefast.ops.norm.modulated_norm import Norm, Residual, gated_residual, modulated_norm, residual_norm
from compilefast.ops.norm.normalize import normalize
from tests.ops.cases import Call, _sum, by_name

KERNEL = "residual_layer_norm"
# What each family hands to the kernel. A name stands for its operand, or sets that switch.
FORMS = {
    "flux": ("centred", "gate", "scale", "shift"),
    "pixart": ("centred", "gate", "scale", "shift", "tables"),
    "wan": ("centred", "gate", "scale", "shift", "tables", "fp32_tables"),
    "z-image": ("gate", "tanh", "branch_weight", "weight", "scale"),
    "llama": ("weight",),
    "all": ("centred", "gate", "tanh", "branch_weight", "weight", "bias", "scale", "shift", "tables"),
}


def _product(*factors):
    result = 1
    for factor in factors:
        result = result if factor is None else result * factor
    return result


def _over_rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def exact_total(x, branch, gate, gate_table, tanh, branch_eps, branch_weight):
    gate = None if gate is None else _sum(gate, gate_table)
    branch = branch if branch_eps is None else _over_rms(branch, branch_eps)
    return x + _product(branch, branch_weight, gate.tanh() if tanh else gate)


def exact_norm(x, centred, eps, weight, bias, scale, scale_table, scale_offset, shift, shift_table):
    normal = _over_rms(x - x.mean(-1, keepdim=True) if centred else x, eps)
    factor = None if scale is None else _sum(scale, scale_table, scale_offset)
    return _sum(_product(_sum(_product(normal, weight), bias), factor), shift, shift_table)


def exact_residual_norm(x, _, *fields):
    total = exact_total(x, *fields[: len(Residual._fields)])
    return exact_norm(total, *fields[len(Residual._fields) :]), total


def operands(draw, shape, form, per_token=False, outliers=False, mean=0.0):
    """x is one stream's part of a joint sequence, and the modulations are chunks of one product."""
    has, width = FORMS[form], shape[-1]
    x = draw(shape[0], shape[1] + 1, *shape[2:], mean=mean)[:, 1:]
    branch = draw(*shape)
    if outliers:
        x[..., 3] = 4000
        branch[:, ::2, ..., 5] = -1500
    rows = shape[:-1] if per_token else (shape[0], *[1] * (len(shape) - 2))
    chunks = dict(zip(("gate", "scale", "shift"), draw(*rows, 3 * width, std=0.5).chunk(3, -1), strict=True))

    def vector(name):
        return draw(width) if name in has else None

    def modulation(name):
        table = vector("tables")
        wide = table.to(torch.promote_types(table.dtype, torch.float32)) if "fp32_tables" in has else table
        return (chunks[name], wide) if name in has else (None, None)

    sandwich = 1e-5 if "branch_weight" in has else None, vector("branch_weight")
    residual = Residual(branch, *modulation("gate"), "tanh" in has, *sandwich)
    parameters = vector("weight"), vector("bias")
    return (
        x,
        residual,
        Norm("centred" in has, 1e-6, *parameters, *modulation("scale"), 1.0, *modulation("shift")),
    )


def residual_norm_call(draw, shape, **options):
    x, residual, norm = operands(draw, shape, **options)
    return Call(residual_norm, (x, x.dtype, *residual, *norm), exact_residual_norm, KERNEL)


def modulated_norm_call(draw, shape, **options):
    x, _, norm = operands(draw, shape, **options)
    return Call(modulated_norm, (x, x.dtype, *norm), lambda x, _, *fields: exact_norm(x, *fields), KERNEL)


def gated_residual_call(draw, shape, **options):
    x, residual, _ = operands(draw, shape, **options)
    return Call(
        gated_residual, (x, x.dtype, *residual), lambda x, _, *fields: exact_total(x, *fields), KERNEL
    )


def patch_moments_call(draw, shape, groups=32, mean=0.0, is_stale=False):
    """The second of three uneven patches is normalised. If stale, the others are as they were `before`."""

    def patches(x):
        return x.tensor_split([1, 3], 1)

    def measure_and_norm(now, before, gain, intercept, bias):
        sent = [measure_groups(x, groups, 3, bias)[1] for x in patches(before if is_stale else now)]
        received = torch.stack([records[copy] for copy, records in enumerate(sent)])
        total, own = measure_groups(patches(now)[1], groups, 3, bias)
        moments = join_patches(received, own[0], 1, is_stale, shape[-1])
        return normalize(total, moments, None, None, gain, intercept, groups, 1e-5, False)

    def formula(now, before, gain, intercept, bias):
        def grouped(x):
            return (x + bias).reshape(len(x), -1, groups, shape[-1] // groups)

        def powers(x):
            return torch.stack([grouped(x).pow(n).mean((1, 3), keepdim=True) for n in (1, 2)])

        own = patches(now)[1]
        first, second = powers(before) + powers(own) - powers(patches(before)[1]) if is_stale else powers(now)
        variance, own_variance = second - first**2, powers(own)[1] - powers(own)[0] ** 2
        variance = torch.where(variance < 0, own_variance, variance)
        return ((grouped(own) - first) / (variance + 1e-5).sqrt()).reshape(own.shape) * gain + intercept

    now, before = draw(*shape, mean=mean), draw(*shape, mean=mean)
    now[:, :2] += 3
    before[0, 1:3] *= 4  # so the first image's corrected variances are negative
    return Call(measure_and_norm, (now, before, *(draw(shape[-1]) for _ in range(3))), formula, "norm_apply")


ODD_CASES = by_name(
    [
        *[(residual_norm_call, (2, 5, 136), {"form": form}) for form in FORMS],
        (residual_norm_call, (2, 2, 3072), {"form": "all", "outliers": True}),
        (residual_norm_call, (3, 7, 77), {"form": "all", "per_token": True}),
        (residual_norm_call, (2, 3, 1152), {"form": "z-image", "outliers": True}),
        (modulated_norm_call, (2, 3, 5, 24), {"form": "pixart"}),
        (modulated_norm_call, (1, 3, 1536), {"form": "flux", "mean": 300.0}),
        (modulated_norm_call, (2, 3, 520), {"form": "llama", "outliers": True}),
        (gated_residual_call, (2, 9, 320), {"form": "wan", "per_token": True}),
        (gated_residual_call, (2, 9, 12), {"form": "z-image"}),
        (patch_moments_call, (2, 5, 47, 72), {"groups": 3, "mean": 100.0}),
        (patch_moments_call, (2, 5, 7, 72), {"groups": 3, "is_stale": True}),
        (patch_moments_call, (1, 11, 75, 256), {"groups": 1}),
    ]
)


def model_cases(side):
    tokens, table = (side // 2) ** 2, []
    for form, images, width in [
        ("flux", 1, 3072),
        ("flux", 2, 1536),
        ("pixart", 2, 1152),
        ("wan", 1, 1536),
        ("z-image", 1, 3840),
        ("llama", 1, 4096),
    ]:
        options = {"form": form, "outliers": True}
        builders = (residual_norm_call, modulated_norm_call, gated_residual_call)
        table += [(build, (images, tokens, width), options) for build in builders]
    table += [
        (patch_moments_call, (2, side, side + 1, width), {"is_stale": width > 320}) for width in (320, 1920)
    ]
    return by_name([*table, (residual_norm_call, (1, tokens, 5120), {"form": "wan", "per_token": True})])
