"""Every use of a private torch API, so that a torch upgrade has one file to check."""

import ctypes
import functools
import itertools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

__all__ = ["OpOverload", "TreeSpec", "tree_flatten", "tree_unflatten"]

# `Module.__call__` defers to this attribute when it is set; `Module.compile` works the same way.
CALL_SLOT = "_compiled_call_impl"
# The dictionaries of a module that decide what a forward pass computes.
MODULE_CONTENTS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks")

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
dict_version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version


def call_original(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Hooks and `forward`, as a call of the plain module runs them."""
    return module._call_impl(*args, **kwargs)


def registry_entries(module: nn.Module) -> str | None:
    """For a `ModuleDict` or an empty `ParameterDict`, the attribute that every new entry shows in."""
    if type(module) is nn.ModuleDict and "forward" not in vars(module):
        return "_modules"
    return "_keys" if type(module) is nn.ParameterDict and not module else None


def is_torch_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or vars(module).get(CALL_SLOT) is not None


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_being_traced() -> bool:
    """Whether a dispatch mode, a functorch transform or the JIT tracer expects to see each op."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def remove_state_dict_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Remove by value, since a handle would not follow its module through `deepcopy`."""
    for key in [key for key, found in module._state_dict_pre_hooks.items() if found is hook]:
        del module._state_dict_pre_hooks[key]


def shares_storage(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def owns_storage_alone(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor, and `storage`


def copy_many(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """One kernel for all, when dtypes and strides agree."""
    torch._foreach_copy_(destinations, sources)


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
