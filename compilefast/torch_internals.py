"""Every use of a private torch API, so that a torch upgrade has one file to check."""

import contextlib
import ctypes
import functools
import itertools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["OpOverload", "tree_flatten", "tree_map_only", "tree_unflatten"]

# `Module.__call__` looks this method up on the instance. The slot of `Module.compile` would do too, but
# libraries take a module that has it for one of `torch.compile`'s.
CALL_SLOT = "_call_impl"
# The dictionaries of a module that decide what a forward pass computes.
PARAMETERS, CHILDREN = "_parameters", "_modules"
MODULE_CONTENTS = (PARAMETERS, "_buffers", CHILDREN)
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks")

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def call_original(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Hooks and `forward`, as a call of the plain module runs them."""
    return type(module)._call_impl(module, *args, **kwargs)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_bare(module: nn.Module) -> bool:
    """Whether nothing is around its own `forward`."""
    return not ("forward" in vars(module) or module._forward_pre_hooks or module._forward_hooks)


def module_called_in(frame: FrameType | None) -> nn.Module | None:
    """The module whose `__call__` runs in `frame`, if one does."""
    is_call = frame is not None and frame.f_code.co_name == "_wrapped_call_impl"
    return frame.f_locals.get("self") if frame and is_call else None


def registry_entries(module: nn.Module) -> str | None:
    """For a `ModuleDict` or an empty `ParameterDict`, the attribute that every new entry shows in."""
    if type(module) is nn.ModuleDict and "forward" not in vars(module):
        return "_modules"
    return "_keys" if type(module) is nn.ParameterDict and not module else None


def inner_convolution(layer: Any) -> Callable[..., Tensor]:
    """What a convolution's `forward` leaves its padding and arithmetic to."""
    return layer._conv_forward


def is_torch_compiled(module: nn.Module) -> bool:
    attributes = vars(module)
    return "_orig_mod" in attributes["_modules"] or attributes.get("_compiled_call_impl") is not None


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_being_traced() -> bool:
    """Whether a dispatch mode, a functorch transform or the JIT tracer expects to see each op."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def function_modes() -> list[Any]:
    """The active ones. That of `with torch.device(...)` and `set_default_device` is given as its device."""
    if not torch._C._len_torch_function_stack():
        return []
    modes = torch.overrides._get_current_function_mode_stack()
    return [mode.device if type(mode) is DeviceContext else mode for mode in modes]


@functools.cache
def kernel_switches() -> dict[str, Callable[[], Any]]:
    """Their getters. Some have no public one, and those of the rest take ten times as long."""
    c, precision = torch._C, torch._C._get_fp32_precision_getter
    return {
        "deterministic algorithms": c._get_deterministic_algorithms,
        "TF32": lambda: (precision("cuda", "matmul"), precision("cuda", "conv")),
        "allow_fp16_accumulation": c._get_cublas_allow_fp16_accumulation,
        "the choice of attention kernels": lambda: (
            c._get_cudnn_sdp_enabled(),
            c._get_flash_sdp_enabled(),
            c._get_mem_efficient_sdp_enabled(),
            c._get_math_sdp_enabled(),
            c._get_math_sdp_allow_fp16_bf16_reduction(),
        ),
        "cuDNN's settings": lambda: (
            c._get_cudnn_enabled(),
            c._get_cudnn_benchmark(),
            c._get_cudnn_deterministic(),
        ),
        "reductions in fp16": c._get_cublas_allow_fp16_reduced_precision_reduction,
        "reductions in bf16": c._get_cublas_allow_bf16_reduced_precision_reduction,
        "the BLAS library": c._get_blas_preferred_backend,
        "the order of attention kernels": lambda: tuple(c._get_sdp_priority_order()),
    }


def current_stream_handle(device: torch.device) -> int:
    """`torch.cuda.current_stream` takes as long as a launch does."""
    return torch._C._cuda_getCurrentRawStream(device.index)


@functools.cache
def settle_attention_order(device: torch.device) -> None:
    """PyTorch reorders its attention kernels for the card when it first chooses one. This launches none."""
    heads = torch.empty((1, 1, 8, 8), dtype=torch.float16, device=device)
    with contextlib.suppress(RuntimeError):  # the caller may have switched off all that take these
        torch._fused_sdp_choice(heads, heads, heads)


def default_store_and_timeout() -> tuple[Any, timedelta]:
    """Those of the default process group."""
    c10d = torch.distributed.distributed_c10d
    group: Any = c10d._get_default_group()
    options = (getattr(group._get_backend(kind), "options", None) for kind in group._device_types)
    timeouts = [each._timeout for each in options if each is not None]
    return c10d._get_default_store(), min(timeouts, default=torch.distributed.default_pg_timeout)


def new_connection(uses_nccl: bool, store: Any, rank: int, ranks: int, timeout: timedelta) -> Any:
    """A backend of torch.distributed that belongs to no registered process group."""
    dist: Any = torch.distributed
    if not uses_nccl:
        return dist.ProcessGroupGloo(store, rank, ranks, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, ranks, options)


def remove_state_dict_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Remove by value, since a handle would not follow its module through `deepcopy`."""
    for key in [key for key, found in module._state_dict_pre_hooks.items() if found is hook]:
        del module._state_dict_pre_hooks[key]


def shares_storage(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def storage_of(tensor: Tensor) -> int:
    """Equal for live tensors if, and only if, they share their storage."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def owns_storage_alone(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor, and `storage`


def copy_many(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """One kernel for all, when dtypes and strides agree."""
    torch._foreach_copy_(destinations, sources)


def route_stream_to_pool(device: torch.device, pool: Any) -> None:
    """What the current stream allocates comes from `pool`, which gains a user."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)


def stop_routing_to_pool(device: torch.device, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: Any) -> None:
    """`pool` loses a user. With the last, `empty_cache` may free it."""
    torch._C._cuda_releasePool(device.index, pool)


class DispatchMode(TorchDispatchMode):
    """To be entered under `torch.compiler.disable`, which the base class would enter for each op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class QuickGraph(Graph):
    """Numbers its nodes. FX's own naming and checks of arguments are a third of a recording's time."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()

    def create_node(  # type: ignore[override]
        self, op: str, target: Any, args: Any = None, kwargs: Any = None, *_: Any, **__: Any
    ) -> Node:
        node = Node(self, f"v{next(self._numbers)}", op, target, args or (), kwargs or {})
        self._insert(node)
        self._find_nodes_lookup_table.insert(node)
        self._len += 1
        return node


class Schema(NamedTuple):
    name: str
    defaults: dict[str, Any]  # every argument, in order; None where it has no default
    written: tuple[int, ...]  # positions of the arguments that the op mutates


@functools.cache
def schema_of(op: OpOverload) -> Schema:
    arguments = op._schema.arguments
    return Schema(
        op._schema.name,
        {argument.name: argument.default_value for argument in arguments},
        tuple(i for i, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write),
    )


def inductor_option_names() -> list[str]:
    from torch._inductor import list_options

    return list_options()


def inductor_compile(graph: torch.fx.GraphModule, inputs: list[Any], config: dict[str, Any]) -> Any:
    from torch._inductor import compile

    return compile(graph, inputs, config)


def dynamo_recompile_limit(limit: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)


def dynamo_forget(function: Callable[..., Any]) -> None:
    torch._dynamo.reset_code(function.__code__)


_cuda_graph_trees: dict[str, Any] = {}


def share_inductor_graphs_with_this_thread() -> None:
    """Inductor keeps its CUDA graphs in thread-local state, which other threads lack."""
    from torch._inductor.cudagraph_trees import local

    empty: dict[str, Any] = {"tree_manager_containers": {}, "tree_manager_locks": defaultdict(threading.Lock)}
    for name, default in empty.items():
        if name not in _cuda_graph_trees:
            _cuda_graph_trees[name] = getattr(local, name, default)
            # When the thread that made it ends, torch 2.11 drops a reference that it never took.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_cuda_graph_trees[name]))
        vars(local).setdefault(name, _cuda_graph_trees[name])


def inductor_graph_count(device: torch.device) -> int:
    from torch._inductor.cudagraph_trees import get_manager

    manager = get_manager(device.index, create_if_none_exists=False)
    return sum(map(len, manager.roots.values())) if manager else 0
