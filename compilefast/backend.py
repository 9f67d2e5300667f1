"""`torch.compile(module, backend="compilefast")`: Dynamo's graph, recorded like any other function."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.counters import Counters
from compilefast.engines.fallback import run_or_fall_back
from compilefast.engines.inductor import config_patches
from compilefast.errors import Unsupported
from compilefast.graph.nodes import Spec
from compilefast.graph.record import Recording, record
from compilefast.options import Options, parse_options
from compilefast.runtime.call import Call, describe_call, require_plain_inference
from compilefast.runtime.runner import Runner
from compilefast.runtime.weights import Weights, is_plain_tensor
from compilefast.torch_internals import inductor_compile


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
        raise ValueError("precision='fp8' is for UNets and ControlNets, through compilefast.compile")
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
        self._runner = Runner(options, self.counters)
        self._lock = threading.RLock()
        # A float that Dynamo saw change arrives as a tensor, only to be turned back into a float.
        self._boxed_floats = {
            index
            for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if node.users and all(user.target == "item" for user in node.users)
        }

    def __call__(self, *values: Any) -> Any:
        fast, original = functools.partial(self._run, values), functools.partial(self._graph.forward, *values)
        return run_or_fall_back(fast, original, self.counters)

    def _run(self, values: tuple[Any, ...]) -> Any:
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
        # Tied weights are one placeholder in a recording, and strides decide what is a view.
        first_use = {id(weight): index for index, weight in enumerate(weights.tensors)}
        structure = (
            *((Spec.of(weight), first_use[id(weight)]) for weight in weights.tensors),
            *(tensor.stride() for tensor in call.tensors),
        )

        def recorder() -> tuple[Recording, Any, Weights]:
            forward = functools.partial(self._forward, call, parameters, boxed)
            return record(forward, weights.tensors, call.tensors), structure, weights

        with self._lock:
            return self._runner.run(recorder, structure, weights, call)

    def _forward(
        self, call: Call, parameters: Mapping[int, Tensor], boxed: dict[int, torch.dtype], *tensors: Tensor
    ) -> Any:
        values, _ = call.with_tensors(tensors)
        return self._graph.forward(
            *(
                torch.tensor(value, dtype=boxed[index]) if index in boxed else parameters.get(index, value)
                for index, value in enumerate(values)
            )
        )
