"""The known recipe: NHWC weights, Inductor with scoped patches, and its reduce-overhead CUDA graphs."""

import itertools
import threading
import types
from typing import Any

import torch
from torch import Tensor, nn

from compilefast import torch_internals as internals
from compilefast.components import Role, installs_hooks, xformers_read_as_attention
from compilefast.counters import Counters
from compilefast.engines.watch import Watch
from compilefast.graph.nodes import Spec
from compilefast.options import Options
from compilefast.runtime.buffers import allocate, copy_all
from compilefast.runtime.call import Call, require_plain_inference
from compilefast.runtime.guard import Snapshot
from compilefast.runtime.reuse import continues

# Past Dynamo's own limit of 8, a few sizes and LoRAs would send a module back to eager in silence.
_RECOMPILE_LIMIT = 64
# All modules' graphs share one pool, so outputs have to be copied out before any other runs.
_shared_pool = threading.RLock()
_serial_numbers = itertools.count()


def config_patches(options: Options, use_graphs: bool = True) -> dict[str, Any]:
    ours = {"layout_optimization": True, "triton.cudagraphs": use_graphs and options.cuda_graphs}
    return {**ours, **options.inductor_config}


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], forms: bytes) -> Any:
    # In torch 2.11, Dynamo misses a weight's new dtype or strides. A branch on `forms` makes it guard them.
    return internals.call_original(module, *args, **kwargs) if forms else None


class InductorEngine:
    def __init__(self, role: Role, options: Options, counters: Counters) -> None:
        self._watch = Watch(channels_last=True)
        self._role = role
        self._options = options
        self._counters = counters
        # Dynamo keeps its cache, and its notes on which shapes vary, by code object and its name.
        code = _forward.__code__.replace(co_name=f"forward_{next(_serial_numbers)}")
        self._forward = types.FunctionType(code, globals())
        self._compiled = torch.compile(self._forward, backend=self._compile_graph)
        self._has_hooks = False
        self._timestep: Any = None

    def run(self, module: nn.Module, call: Call, timestep: Any) -> Any:
        snapshot = self._snapshot(module, timestep)
        require_plain_inference(itertools.chain(snapshot.weights.tensors, call.tensors))
        args, kwargs = call.arguments
        inputs = module, args, kwargs, snapshot.weights.forms
        if not self._has_hooks and installs_hooks(kwargs):
            _forward(*inputs)  # in eager, as it takes a lock that would break the graph
            self._has_hooks = True
        device = next((tensor.device for tensor in call.tensors if tensor.is_cuda), None)
        with (
            _shared_pool,
            internals.dynamo_recompile_limit(_RECOMPILE_LIMIT),
            xformers_read_as_attention(module, snapshot.classes),
        ):
            if device is None:
                return self._copied_out(self._compiled(*inputs))
            internals.share_inductor_graphs_with_this_thread()
            graphs_before = internals.inductor_graph_count(device)
            torch.compiler.cudagraph_mark_step_begin()
            result = self._copied_out(self._compiled(*inputs))
            self._counters.count("captures", max(0, internals.inductor_graph_count(device) - graphs_before))
            return result

    def release(self) -> None:
        internals.dynamo_forget(self._forward)

    def _snapshot(self, module: nn.Module, timestep: Any) -> Snapshot:
        """Within a loop, Dynamo's guards do for all but hooks. Both in full would outlast a short step."""
        latest, in_loop = self._watch.latest, continues(self._timestep, timestep)
        self._timestep = timestep
        if latest and in_loop and latest.no_hook_was_added():
            return latest
        return self._watch.current(module)

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        # SDXL casts its VAE to fp32 and back at each image. The weights move, and no graph would last.
        in_fp32 = any(isinstance(value, Tensor) and value.dtype is torch.float32 for value in inputs)
        config = config_patches(self._options, use_graphs=not (self._role.is_vae_half and in_fp32))
        compiled = internals.inductor_compile(graph, inputs, config)
        self._counters.count_compile(rewrites={}, step_ops={})
        return compiled

    def _copied_out(self, result: Any) -> Any:
        leaves, tree = internals.tree_flatten(result)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        copies = [allocate(Spec.of(tensor), self._role.output_layout) for tensor in tensors]
        copy_all(copies, tensors)
        remaining = iter(copies)
        return internals.tree_unflatten(
            [next(remaining) if isinstance(x, Tensor) else x for x in leaves], tree
        )
