"""Shorten diffusers' searches for offloading hooks, by which a pipeline finds its device.

Each asks every layer of a component for an attribute that it lacks. An image begins with about ten of them
while the GPU waits, and they take longer than SDXL's step at 512 px. So from a pipeline's check of its
inputs until its loop, each component has a `modules` of its own.
"""

import inspect
import operator
import sys
import weakref
from collections.abc import Iterator
from itertools import chain, repeat
from types import FrameType
from typing import Any

import torch
from torch import nn

from compilefast.pipelines.components import modules_of
from compilefast.pipelines.stand_in import StandIn
from compilefast.torch_internals import CHILDREN, is_torch_compiled

_LOCAL = "<compilefast's hook search>"  # no variable can have this name
# The functions that pass over every layer without this attribute.
_SEARCHES = {
    "_get_top_level_group_offload_hook": "_diffusers_hook",
    "get_module_execution_device": "_hf_hook",
}


class _Modules:
    """Any other caller gets all the layers, and so does a search that would find something."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        attribute = None if torch.compiler.is_dynamo_compiling() else _sought_by(sys._getframe(1))
        if attribute and not _has_layer_with(attribute, self._module):
            return iter([self._module])
        return type(self._module).modules(self._module, *args, **kwargs)


class _Opening:
    """It lies among the local variables of a pipeline's call, so it also ends if the loop never comes."""

    def __init__(self, pipe: Any) -> None:
        modules = [module for _, module in modules_of(pipe) if not is_torch_compiled(module)]
        weakref.finalize(self, _take_off, modules)
        for module in modules:
            vars(module).setdefault("modules", _Modules(module))


class _CheckInputs(StandIn):
    method = "check_inputs"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipe, caller = self.owner(), sys._getframe(1)
        result = type(pipe).check_inputs(pipe, *args, **kwargs)
        if caller.f_code.co_name == "__call__" and caller.f_locals.get("self") is pipe:
            caller.f_locals[_LOCAL] = _Opening(pipe)
        return result


def install_on(pipe: Any) -> None:
    is_method = inspect.isfunction(inspect.getattr_static(pipe, _CheckInputs.method, None))
    if is_method and _CheckInputs.fits(pipe):
        _CheckInputs(weakref.ref(pipe)).install()  # so that deleting the pipeline frees it at once


def remove_from(pipe: Any) -> None:
    _CheckInputs.remove_from(pipe)
    end_on(pipe)


def end_on(pipe: Any) -> None:
    """Its loop begins. A callback there might copy a component, whose copy must list its own layers."""
    _take_off([module for _, module in modules_of(pipe)])


def _take_off(modules: list[nn.Module]) -> None:
    for attributes in map(vars, modules):
        if type(attributes.get("modules")) is _Modules:
            attributes.pop("modules", None)


def _sought_by(frame: FrameType) -> str | None:
    code = frame.f_code
    attribute = _SEARCHES.get(code.co_name)
    is_as_known = attribute and attribute in code.co_consts
    return attribute if is_as_known and frame.f_globals["__name__"].startswith("diffusers.") else None


def _has_layer_with(attribute: str, module: nn.Module) -> bool:
    """A level at a time, with no Python for each layer."""
    seen, level = {None, module}, [vars(module)]
    while level:
        layers = set(chain.from_iterable(map(dict.values, map(operator.itemgetter(CHILDREN), level)))) - seen
        seen |= layers
        level = list(map(vars, layers))
        if any(map(operator.contains, level, repeat(attribute))):
            return True
    return False
