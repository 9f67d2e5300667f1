"""The rewrites, in order. Each is a function from a graph to the number of places that it changed."""

import functools
import logging
import pkgutil
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch.fx import Graph

from compilefast.graph.blocks import Block
from compilefast.graph.bodies import Bodies
from compilefast.graph.nodes import aten, erase_dead_nodes
from compilefast.passes.seams import close_seams

_log = logging.getLogger(__name__)


class Pass(NamedTuple):
    name: str
    rewrite: Callable[[Graph], int]
    loop_only: bool  # It trades work on activations for work on weights, which pays only over many steps.
    fp8_only: bool


def _load(place: str, loop_only: bool = False, fp8_only: bool = False) -> Pass:
    """The pass at "folder.file:function" in this package. It takes its name from its file."""
    name = place.partition(":")[0].rpartition(".")[2]
    return Pass(name, pkgutil.resolve_name(f"{__name__}.{place}"), loop_only, fp8_only)


PASSES = (
    # First what hides patterns from the rest: no-ops, and adapters beside their layers.
    _load("simplify:simplify"),
    _load("linear.merge_lora:merge_lora", loop_only=True),
    # Before packing, which is wasted on projections that run once an image.
    _load("hoist_conditioning:hoist_conditioning", loop_only=True),
    _load("linear.low_rank:fuse_low_rank"),
    _load("conv.fold_scale:fold_scale"),
    # From here on channels are the last dimension, and a convolution's bias is an add of its own.
    _load("conv.causal_conv:fuse_causal_conv"),
    _load("norm.channel_norm:fuse_channel_norm"),
    _load("conv.channels_last:move_channels_last"),
    _load("conv.lay_out_videos:lay_out_videos"),
    _load("conv.conv1x1_as_gemm:lower_conv1x1"),
    # Of those that spend the budget for derived weights, the ones that gain the most per byte come first.
    _load("linear.pack_projections:pack_projections", loop_only=True),
    _load("conv.winograd_conv:lower_to_winograd", loop_only=True),
    _load("conv.upsample_conv:fuse_upsample_conv"),
    _load("linear.geglu:fuse_geglu"),
    _load("linear.geglu_gemm:fuse_geglu_gemm"),
    _load("linear.gelu_gemm:fuse_gelu_gemm"),
    _load("linear.swiglu:fuse_swiglu"),
    _load("linear.joined_linear:split_joined_linears"),
    _load("attention.norm_rope:fuse_norm_rope"),
    _load("attention.cross_attention:fuse_cross_attention"),
    _load("attention.self_attention:fuse_self_attention"),
    _load("attention.share_halves:share_halves", loop_only=True),
    _load("attention.library_attention:choose_attention"),
    _load("conv.conv_gemm:lower_conv3x3"),
    _load("norm.modulated_norm:fuse_modulated_norm"),
    _load("norm.gated_residual:fuse_gated_residual"),
    # Each add goes to the first that can take it for free: a GEMM, a norm, then a kernel of its own.
    _load("linear.gemm_residual:fuse_gemm_residual", loop_only=True),
    _load("norm.group_norm:fuse_group_norm"),
    _load("norm.layer_norm:fuse_layer_norm"),
    _load("linear.bias_residual:fuse_bias_residual"),
    # Last, what joins two fused ops: the producer does some of the consumer's work.
    _load("norm.group_norm_moments:emit_moments"),
    _load("fp8.fp8_conv:quantize_convs", loop_only=True, fp8_only=True),
    _load("fp8.fp8_linear:quantize_linears", loop_only=True, fp8_only=True),
    _load("fp8.fp8_blocks:quantize_blocks", loop_only=True, fp8_only=True),
    # It hides linear layers from any that would follow.
    _load("attention.joint_projections:project_in_place"),
)
# What `disable` takes. The last six change what happens around the graph, or below it.
PASS_NAMES = (
    *(each.name for each in PASSES),
    "batch_modulation",
    "overlap_controlnet",
    "host_timesteps",
    "image_conversion",
    "hook_search",
    "hopper_kernels",
)
LOOP_PASSES = tuple(each.name for each in PASSES if each.loop_only)
FP8_PASSES = tuple(each.name for each in PASSES if each.fp8_only)
# Up to the first, passes change the stages of values. From the second on, they look past a block's ends.
_STAGED, _JOINED = PASS_NAMES.index("hoist_conditioning") + 1, PASS_NAMES.index("share_halves")
_ON_MAPS = (aten.conv2d.default, aten.conv3d.default, aten.group_norm.default)


def run_passes(graph: Graph, skip: Collection[str]) -> dict[str, int]:
    """Returns the matches of each pass that had any. Blocks that are alike are matched once."""

    def run(passes: Sequence[Pass]) -> Callable[[Graph], Counter[str]]:
        return functools.partial(_run, [each for each in passes if each.name not in skip])

    _log.debug("as recorded:\n%s", graph)
    Bodies(graph, _shares_its_layout).write_out(are_rewritten=False)
    matches = run(PASSES[:_STAGED])(graph)
    joining = Bodies(graph, lambda block: not block.stays_whole)
    matches += joining.rewrite(run(PASSES[:_STAGED]))
    for each in PASSES[_STAGED:_JOINED]:  # one at a time, so that they ask the budget in their order
        matches += run([each])(graph) + joining.rewrite(run([each]))
    joining.write_out()
    matches += run(PASSES[_JOINED:])(graph)
    if whole := Bodies(graph):
        matches += whole.rewrite(run(PASSES))
        whole.write_out()
        close_seams(graph)
        erase_dead_nodes(graph)
    return dict(matches)


def _run(passes: Sequence[Pass], graph: Graph) -> Counter[str]:
    matches = Counter[str]()
    for name, rewrite, *_ in passes:
        if count := rewrite(graph):
            matches[name] = count
            erase_dead_nodes(graph)
            _log.debug("after %s (%d matches):\n%s", name, count, graph)
    return matches


def _shares_its_layout(block: Block) -> bool:
    """A UNet's maps have their channels last from one block to the next."""
    return not block.stays_whole and any(node.target in _ON_MAPS for node in block.graph.nodes)
