"""The rewrites, in order. Each is a function from a graph to the number of places that it changed."""

import logging
from collections.abc import Callable, Collection

from torch.fx import Graph

from compilefast.graph.nodes import erase_dead_nodes
from compilefast.passes.bias_residual import fuse_bias_residual
from compilefast.passes.channels_last import move_channels_last
from compilefast.passes.conv1x1_as_gemm import lower_conv1x1
from compilefast.passes.conv_gemm import lower_conv3x3
from compilefast.passes.cross_attention import fuse_cross_attention
from compilefast.passes.fold_scale import fold_scale
from compilefast.passes.fp8_conv import quantize_convs
from compilefast.passes.fp8_linear import quantize_linears
from compilefast.passes.geglu import fuse_geglu
from compilefast.passes.geglu_gemm import fuse_geglu_gemm
from compilefast.passes.gemm_residual import fuse_gemm_residual
from compilefast.passes.group_norm import fuse_group_norm
from compilefast.passes.group_norm_moments import emit_moments
from compilefast.passes.hoist_conditioning import hoist_conditioning
from compilefast.passes.layer_norm import fuse_layer_norm
from compilefast.passes.merge_lora import merge_lora
from compilefast.passes.pack_projections import pack_projections
from compilefast.passes.self_attention import fuse_self_attention
from compilefast.passes.share_halves import share_halves
from compilefast.passes.simplify import simplify
from compilefast.passes.upsample_conv import fuse_upsample_conv
from compilefast.passes.winograd_conv import lower_to_winograd

PASSES: tuple[tuple[str, Callable[[Graph], int]], ...] = (
    # First what hides patterns from the rest: no-ops, and adapters beside their layers.
    ("simplify", simplify),
    ("merge_lora", merge_lora),
    # Before packing, which is wasted on projections that run once an image.
    ("hoist_conditioning", hoist_conditioning),
    ("fold_scale", fold_scale),
    # From here on channels are the last dimension, and a convolution's bias is an add of its own.
    ("channels_last", move_channels_last),
    ("conv1x1_as_gemm", lower_conv1x1),
    ("winograd_conv", lower_to_winograd),
    ("upsample_conv", fuse_upsample_conv),
    ("pack_projections", pack_projections),
    ("geglu", fuse_geglu),
    ("geglu_gemm", fuse_geglu_gemm),
    ("cross_attention", fuse_cross_attention),
    ("self_attention", fuse_self_attention),
    ("share_halves", share_halves),
    ("conv_gemm", lower_conv3x3),
    # Each add goes to the first that can take it for free: a GEMM, a norm, then a kernel of its own.
    ("gemm_residual", fuse_gemm_residual),
    ("group_norm", fuse_group_norm),
    ("layer_norm", fuse_layer_norm),
    ("bias_residual", fuse_bias_residual),
    # Last, what joins two fused ops: the producer does some of the consumer's work.
    ("group_norm_moments", emit_moments),
    ("fp8_conv", quantize_convs),
    ("fp8_linear", quantize_linears),
)
# What `disable` takes. The last three rewrite no graph: they change what happens around it.
PASS_NAMES = (*(name for name, _ in PASSES), "overlap_controlnet", "host_timesteps", "image_conversion")

FP8_PASSES = ("fp8_conv", "fp8_linear")  # only with precision="fp8"
# These trade work on weights for work on activations, which pays only over the steps of a loop.
LOOP_PASSES = (
    "merge_lora",
    "hoist_conditioning",
    "pack_projections",
    "share_halves",
    "winograd_conv",
    "gemm_residual",
    *FP8_PASSES,
)


def run_passes(graph: Graph, skip: Collection[str]) -> dict[str, int]:
    """Returns the matches of each pass that had any."""
    log = logging.getLogger(__name__)
    log.debug("as recorded:\n%s", graph)
    matches = {}
    for name, rewrite in PASSES:
        if name not in skip and (count := rewrite(graph)):
            matches[name] = count
            erase_dead_nodes(graph)
            log.debug("after %s (%d matches):\n%s", name, count, graph)
    return matches
