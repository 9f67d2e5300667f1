"""Not built yet."""

from torch.fx import Graph

from compilefast.errors import Unsupported
from compilefast.graph.nodes import Spec
from compilefast.ops import fp8


def quantize_linears(graph: Graph) -> int:
    return 0


def require_fp8(activation: Spec) -> None:
    """A model that cannot run in FP8 falls back with a reason, and not quietly to its own precision."""
    if reason := fp8.why_unfit(activation.device):
        raise Unsupported(f"{fp8.REQUIREMENT}, but {reason}")
    if activation.device.type == "cuda" and activation.dtype.itemsize != 2:
        raise Unsupported(f"precision='fp8' needs a model in fp16 or bf16, not {activation.dtype}")
