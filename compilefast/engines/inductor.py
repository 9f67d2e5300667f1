"""The known recipe: NHWC weights, Inductor with scoped patches, and its reduce-overhead CUDA graphs."""

import itertools
import time
import types
from typing import Any

import torch
from torch import Tensor, nn

from compilefast import torch_internals as internals
from compilefast.counters import Counters
from compilefast.engines.causes import History
from compilefast.engines.examiner import Examiner, Key
from compilefast.engines.fallback import Original, inner_modules_in_eager
from compilefast.engines.layout import restore_layout, to_channels_last
from compilefast.engines.role import Moves, Role
from compilefast.errors import Deferred, Unsettled, Unsupported
from compilefast.graph.nodes import Spec
from compilefast.guard.modes import require_plain_inference
from compilefast.guard.rules import Rules
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.surroundings import Surroundings
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.runtime.buffers import allocate, copy_all
from compilefast.runtime.call import Call
from compilefast.runtime.capture import caller_is_capturing, why_no_graphs
from compilefast.runtime.loop import Branch
from compilefast.runtime.occasion import Occasion, Terms

# Past Dynamo's own limit of 8, a few sizes and LoRAs would send a module back to eager in silence.
_RECOMPILE_LIMIT = 64
_MOST_VERDICTS = 4 * _RECOMPILE_LIMIT
# All modules' graphs share one pool, so outputs have to be copied out before any other runs.
_shared_pool = ProcessLock()
_serial_numbers = itertools.count()


def config_patches(options: Options, use_graphs: bool = True) -> dict[str, Any]:
    use_graphs = use_graphs and options.cuda_graphs and not (torch.cuda.is_available() and why_no_graphs())
    ours = {"layout_optimization": True, "triton.cudagraphs": use_graphs}
    return {**ours, **options.inductor_config}


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], forms: bytes) -> Any:
    # In torch 2.11, Dynamo misses a weight's new dtype or strides. A branch on `forms` makes it guard them.
    return type(module).forward(module, *args, **kwargs) if forms else None


class InductorEngine:
    def __init__(self, role: Role, options: Options, counters: Counters) -> None:
        self.examiner = Examiner(role, Rules(role, options.trust), Surroundings())
        self.owner = None
        self._role = role
        self._options = options
        self._counters = counters
        self._history = History(once_an_image=role.is_vae_half)
        self._verdicts: dict[Key, str | None] = {}  # why not, or None for calls that Dynamo may have
        self._converted: Snapshot | None = None
        # Dynamo keeps its cache, and its notes on which shapes vary, by code object and its name.
        code = _forward.__code__.replace(co_name=f"forward_{next(_serial_numbers)}")
        self._forward = types.FunctionType(code, globals())
        self._compiled = torch.compile(self._forward, backend=self._compile_graph)

    def run(self, module: nn.Module, call: Call, original: Original, occasion: Occasion) -> Any:
        if caller_is_capturing():
            raise Deferred("the caller is capturing a CUDA graph")
        self.examiner.refuse_if_restless(module, call)
        snapshot = self._snapshot(module, occasion.branch)
        is_offloaded = self._role.moves_weights(module) is not Moves.NEVER
        if reason := self._role.why_wrapped(module) if is_offloaded else snapshot.refusal:
            restore_layout(module)
            raise Unsupported(reason)
        require_plain_inference(itertools.chain(snapshot.weights.tensors, call.tensors))
        key = self.examiner.key(snapshot, call, Terms())
        started, compiles = time.perf_counter(), self._counters.events["compiles"]
        if key not in self._verdicts:
            self._history.require_prospect(key, self._history.cause(key, snapshot), call)
            call = self._admit(module, snapshot, call, original)
        elif reason := self._verdicts[key]:
            raise Unsupported(reason)
        if snapshot is not self._converted or original.has_run:
            to_channels_last(module)
            self._converted = snapshot = self.examiner.snapshot(module)
            key = self.examiner.key(snapshot, call, Terms())
            self._remember(key, None)
        result = self._run_compiled(module, snapshot, call, occasion.layout)
        if self._counters.events["compiles"] > compiles:
            self._counters.log_recording(self._history.cause(key, snapshot), time.perf_counter() - started)
        self._history.ran(key, snapshot, is_replay=not original.has_run)
        self.examiner.settled(call)
        return result

    def _admit(self, module: nn.Module, snapshot: Snapshot, call: Call, original: Original) -> Call:
        """Watch the original call. Returns the one to make in its place, which leaves the arguments alone."""
        if snapshot is not self._converted:
            restore_layout(module)  # custom code may count on eager's strides
        self._role.prepare(module, call)
        snapshot = self.examiner.snapshot(module)
        try:
            self.examiner.watch(module, snapshot, call, original)
        except Unsupported as refusal:
            if type(refusal) is Unsupported:
                self._remember(self.examiner.key(snapshot, call, Terms()), str(refusal))
            raise
        assert original.before is not None
        self._remember(self.examiner.key(snapshot, call, Terms()), None)
        try:
            self.examiner.record(module, self.examiner.snapshot(module), False, original.before)
        except Unsupported as refusal:  # Dynamo can do more, but a second run might draw random numbers twice
            raise Unsettled(f"{Unsettled.PREFIX} is only watched: {refusal}") from None
        return original.before

    def _remember(self, key: Key, verdict: str | None) -> None:
        self._verdicts[key] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]

    def _run_compiled(self, module: nn.Module, snapshot: Snapshot, call: Call, layout: Any) -> Any:
        inputs = module, *call.arguments, snapshot.weights.digest_of_forms
        device = next((tensor.device for tensor in call.tensors if tensor.is_cuda), None)
        with (
            _shared_pool(),
            internals.dynamo_recompile_limit(_RECOMPILE_LIMIT),
            self._role.while_recorded(module, snapshot.classes),
            inner_modules_in_eager(),
        ):
            if device is None:
                return _copied_out(self._compiled(*inputs), layout)
            internals.share_inductor_graphs_with_this_thread()
            graphs_before = internals.inductor_graph_count(device)
            torch.compiler.cudagraph_mark_step_begin()
            result = _copied_out(self._compiled(*inputs), layout)
            self._counters.count("captures", max(0, internals.inductor_graph_count(device) - graphs_before))
            return result

    def release(self) -> None:
        internals.dynamo_forget(self._forward)

    def _snapshot(self, module: nn.Module, branch: Branch) -> Snapshot:
        """Within a loop, Dynamo's guards do for all but hooks. Both in full would outlast a short step."""
        latest = self.examiner.latest
        if latest and branch.step > 0 and latest.no_hook_was_added():
            return latest
        return self.examiner.snapshot(module)

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        # SDXL casts its VAE to fp32 and back at each image. The weights move, and no graph would last.
        in_fp32 = any(isinstance(value, Tensor) and value.dtype is torch.float32 for value in inputs)
        config = config_patches(self._options, use_graphs=not (self._role.is_vae_half and in_fp32))
        compiled = internals.inductor_compile(graph, inputs, config)
        self._counters.count_compile(rewrites={}, step_ops={})
        return compiled


def _copied_out(result: Any, layout: torch.memory_format | None) -> Any:
    leaves, tree = internals.tree_flatten(result)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    copies = [allocate(Spec.of(tensor), layout or torch.contiguous_format) for tensor in tensors]
    copy_all(copies, tensors)
    remaining = iter(copies)
    return internals.tree_unflatten([next(remaining) if isinstance(x, Tensor) else x for x in leaves], tree)
