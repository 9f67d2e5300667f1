"""Where the caches are empty, start to compile for all of a pipeline's models during the first one's call."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilefast.engines.accelerator import accelerator_of
from compilefast.graph.nodes import Stage, aten
from compilefast.graph.record import record
from compilefast.graph.recorder import active_recorder
from compilefast.ops import dispatch, precompile
from compilefast.ops.compilers import ledger, pool
from compilefast.ops.compilers.helper import Cache
from compilefast.options import Options
from compilefast.passes import run_passes
from compilefast.pipelines.components import is_pipeline
from compilefast.pipelines.sketches import Attention, Layers, Sketch, Turn, empty, in_heads, sketch_of
from compilefast.runtime.kernels import kernel_calls
from compilefast.runtime.program import skipped_passes

_HALVES = (torch.float16, torch.bfloat16)


class Plan(NamedTuple):
    sketch: Sketch
    dtype: torch.dtype
    options: Options

    @property
    def name(self) -> str:
        sketch, options = self.sketch, self.options
        described = repr((sketch.numbers, sketch.inputs, self.dtype, options.precision, options.disable))
        return f"sketch-{hashlib.sha256(described.encode()).hexdigest()[:24]}"


def expect_first_call(target: Any) -> None:
    if isinstance(target, Hashable):
        precompile.forecasts[target] = functools.partial(_errands, weakref.ref(target))


def plans_for(target: Any) -> list[Plan]:
    """In the order in which they are needed: text encoders, denoiser, decoder."""
    held = vars(target).values() if is_pipeline(target) else [target]
    upcasts = hasattr(type(target), "upcast_vae")
    plans = (_plan_for(module, upcasts) for module in held if isinstance(module, nn.Module))
    return sorted(filter(None, plans), key=lambda plan: plan.sketch.turn)


def _plan_for(module: Any, upcasts: bool) -> Plan | None:
    if (sketch := sketch_of(module)) is None:
        return None
    is_vae = sketch.turn is Turn.DECODER
    accelerator = accelerator_of(module.decoder if is_vae else module)
    dtype = next((weight.dtype for weight in module.parameters()), None)
    if accelerator is None or accelerator.options.engine != "fused" or dtype not in _HALVES:
        return None
    is_upcast = is_vae and upcasts and dtype == torch.float16 and module.config.force_upcast
    return Plan(sketch, torch.float32 if is_upcast else dtype, accelerator.options)


def _errands(target: weakref.ref[Any], device: torch.device, cache: Cache) -> Iterator[Callable[[], Any]]:
    plans = [plan for plan in plans_for(target()) if not ledger.has(cache, plan.name)]
    if plans:
        pool.current().start(pool.MOST_HELPERS)
        yield functools.partial(_compile_ahead, plans, device, cache)
    # On Hopper, cuDNN compiles each kind of attention at its first use, and keeps it in the driver's cache.
    if cache.architecture >= 90 and _is_attention_frugal():
        # One kernel serves all sizes of a kind.
        kinds = {
            (plan.dtype, each.head_size, each.keys % 128 == 0): each
            for plan in plans
            for each in reversed(plan.sketch.attentions)
        }
        yield from (functools.partial(_attend, each, dtype, device) for (dtype, *_), each in kinds.items())


def _compile_ahead(plans: list[Plan], device: torch.device, cache: Cache) -> None:
    for position, plan in enumerate(plans):
        allowed = "hopper_kernels" not in plan.options.disable
        with dispatch.meta_standing_for(device), dispatch.hopper_kernels(allowed):
            precompile.compile_ahead(calls_of(plan), urgency=len(plans) - position)
        ledger.add(cache, plan.name)


def calls_of(plan: Plan) -> Iterator[Callable[[], Any]]:
    """Those of the fused ops that the passes make of its sketch."""
    sketch, dtype, options = plan

    def weight(*shape: int) -> Tensor:
        recorder = active_recorder.get()
        with recorder.paused():
            tensor = empty(shape, dtype)
            recorder.add_placeholder(tensor, Stage.WEIGHTS)
        return tensor

    draw = functools.partial(sketch.draw, Layers(weight), sketch.numbers)
    graph = record(draw, [], [empty(shape, dtype) for shape in sketch.inputs]).graph
    for node in graph.find_nodes(op="placeholder")[1 : len(sketch.inputs)]:
        node.meta["is_conditioning"] = True
    run_passes(graph, skipped_passes(options, in_loop=sketch.turn is Turn.DENOISER))
    return kernel_calls(graph.nodes)


def _is_attention_frugal() -> bool:
    """Whether cuDNN is asked, and what it declines would not take memory for all the scores."""
    return torch.backends.cuda.cudnn_sdp_enabled() and torch.backends.cuda.flash_sdp_enabled()


def _attend(attention: Attention, dtype: torch.dtype, device: torch.device) -> None:
    heads, head_size, queries, keys = attention
    q, k, v = (
        in_heads(aten.zeros.default([2, tokens, heads * head_size], dtype=dtype, device=device), heads)
        for tokens in (queries, keys, keys)
    )
    aten.scaled_dot_product_attention.default(q, k, v)
    torch.cuda.current_stream(device).synchronize()  # cuDNN's plan, and its kernel, go with this thread
