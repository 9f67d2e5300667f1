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

from compilefast.engines.accelerator import accelerator_of
from compilefast.guard.references import References
from compilefast.pipelines.components import modules_of
from compilefast.pipelines.stand_in import StandIn
from compilefast.runtime.collector import garbage_collection_paused
from compilefast.torch_internals import CHILDREN, is_torch_compiled

_LOCAL = "<compilefast's hook search>"  # no variable can have this name
# The functions that pass over every layer without this attribute.
_SEARCHES = {
    "_get_top_level_group_offload_hook": "_diffusers_hook",
    "get_module_execution_device": "_hf_hook",
}


class _Findings:
    """Which of the sought attributes a module's layers have, and whether one was written to since."""

    def __init__(self, module: nn.Module, are_kept: bool) -> None:
        tables = _tables_of_layers(module)
        self.attributes = {
            name for name in _SEARCHES.values() if any(map(operator.contains, tables, repeat(name)))
        }
        self._children = vars(module)[CHILDREN]
        holders = chain(tables, [self._children], map(operator.itemgetter(CHILDREN), tables))
        self.references = References(list(holders)) if are_kept and not self.attributes else None

    def still_hold(self, module: nn.Module) -> bool:
        references = self.references
        return bool(references and vars(module)[CHILDREN] is self._children and references.are_unchanged())


class _Modules:
    """Any other caller gets all the layers, and so does a search that would find something."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        attribute = None if torch.compiler.is_dynamo_compiling() else _sought_by(sys._getframe(1))
        if attribute and attribute not in _findings_on(self._module).attributes:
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


def _findings_on(module: nn.Module) -> _Findings:
    """They are kept with the guard's snapshot, which holds the same layers and counts the same writes."""
    accelerator = accelerator_of(module)
    if accelerator is None or (snapshot := accelerator.snapshot) is None:
        return _Findings(module, are_kept=False)
    findings = snapshot.notes.get(_Findings)
    if findings is None or not findings.still_hold(module):
        # To keep them takes far longer than to find them, and after a write a new snapshot is likely.
        was_written = findings is not None and findings.references is not None
        with garbage_collection_paused():
            findings = snapshot.notes[_Findings] = _Findings(module, are_kept=not was_written)
    return findings


def _tables_of_layers(module: nn.Module) -> list[Any]:
    """Of all below the module. A level at a time, with no Python for each layer."""
    seen, level, tables = {None, module}, [vars(module)], []
    while level:
        layers = set(chain.from_iterable(map(dict.values, map(operator.itemgetter(CHILDREN), level)))) - seen
        seen |= layers
        tables += (level := list(map(vars, layers)))
    return tables
