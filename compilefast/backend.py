"""`torch.compile(module, backend="compilefast")`: Dynamo's graph, recorded like any other function."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.counters import Counters
from compilefast.engines.fallback import Original, run_or_fall_back
from compilefast.engines.first_call import call_plainly, keep_arguments, record_call
from compilefast.engines.inductor import config_patches
from compilefast.engines.replay import run_again, run_first
from compilefast.errors import Unsupported
from compilefast.guard.arguments import describe_call
from compilefast.guard.modes import require_plain_inference
from compilefast.locks import ProcessLock
from compilefast.options import Options, parse_options
from compilefast.runtime.call import Call
from compilefast.runtime.memory import with_room
from compilefast.runtime.occasion import Occasion, Terms
from compilefast.runtime.runner import Runner
from compilefast.runtime.weights import Weights, is_plain_tensor
from compilefast.torch_internals import inductor_compile

_MOST_BLOCKS = 64  # times `max_graphs` is how many CUDA graphs the modules that share a graph may have
_TERMS = Terms(graphs="if short")  # or each of FLUX's blocks would keep its outputs for good


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: list[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise ValueError(f"the compilefast backend has no mode {mode!r}; it takes options= instead")
    parsed = parse_options(options or {})
    if parsed.precision == "fp8":
        raise ValueError("precision='fp8' needs a denoising loop: use compilefast.compile")
    if parsed.step_cache > 1:
        raise ValueError("step_cache needs a denoising loop: use compilefast.compile")
    if parsed.parallel:
        raise ValueError("parallel needs a whole model: use compilefast.compile")
    if parsed.engine == "inductor":
        return _with_own_outputs(inductor_compile(graph, example_inputs, config_patches(parsed)))
    return CompiledGraph(graph, parsed)


def _with_own_outputs(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's CUDA graphs overwrite their outputs at the next call."""
    return lambda *values: [
        x.clone() if isinstance(x, Tensor) and x.is_cuda else x for x in compiled(*values)
    ]


class CompiledGraph:
    """Dynamo guards the Python; this guards shapes and addresses. Modules that are alike share one."""

    def __init__(self, graph: torch.fx.GraphModule, options: Options) -> None:
        self.counters = Counters("a torch.compile graph", options.strict)
        self._graph = graph
        self._runner = Runner(options, self.counters, ProcessLock(), sets_of_weights=_MOST_BLOCKS)
        # A float that Dynamo saw change arrives as a tensor, only to be turned back into a float.
        self._boxed_floats = {
            index
            for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if node.users and all(user.target == "item" for user in node.users)
        }

    def __call__(self, *values: Any) -> Any:
        original = Original(functools.partial(self._graph.forward, *values))
        return run_or_fall_back(functools.partial(self._run, values, original), original, self.counters)

    def _run(self, values: tuple[Any, ...], original: Original) -> Any:
        require_plain_inference(value for value in values if isinstance(value, Tensor))
        # Parameters are read where they lie. All else is copied in, so its address may change freely.
        parameters = {i: value for i, value in enumerate(values) if isinstance(value, nn.Parameter)}
        if not all(map(is_plain_tensor, parameters.values())):
            raise Unsupported("a weight is no plain tensor")
        boxed = {i: values[i].dtype for i in self._boxed_floats if i not in parameters and values[i].is_cpu}
        call = describe_call(
            tuple(None if i in parameters else x.item() if i in boxed else x for i, x in enumerate(values)),
            {},
        )
        weights = Weights(list(parameters.values()))
        forward = functools.partial(self._forward, parameters, boxed)
        with self._runner.lock():
            attempt = functools.partial(self._attempt, forward, weights, call, original)
            return with_room(attempt, call.tensors, lambda: not original.has_failed)

    def _attempt(self, forward: Callable[..., Any], weights: Weights, call: Call, original: Original) -> Any:
        # Tied weights are one placeholder in a recording.
        first_use = {id(weight): index for index, weight in enumerate(weights.tensors)}
        key = (weights.forms, tuple(first_use[id(weight)] for weight in weights.tensors), call.signature)
        if not original.has_run and (program := self._runner.find(key, weights, call)):
            return run_again(self._runner, program, weights, call, Occasion(_TERMS))
        started = time.perf_counter()
        if original.before is None:
            before = keep_arguments(call)
            if reason := call_plainly(original, call):
                self._runner.programs.refuse(key, reason)
                raise Unsupported(reason)
            original.before = before
        record = functools.partial(record_call, forward, weights.tensors)
        result = run_first(self._runner, key, record, weights, call, original, Occasion(_TERMS))
        self.counters.log_recording("new shapes or settings", time.perf_counter() - started)
        return result

    def _forward(self, parameters: Mapping[int, Tensor], boxed: dict[int, torch.dtype], *values: Any) -> Any:
        return self._graph.forward(
            *(
                torch.tensor(value, dtype=boxed[index]) if index in boxed else parameters.get(index, value)
                for index, value in enumerate(values)
            )
        )
