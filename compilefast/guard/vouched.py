"""The code that `trust=` covers: what it lists, and the plain functions that those call by name."""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from compilefast.guard.trust import is_trusted, is_trusted_module

Binding = tuple[dict[str, Any], str]


def vouched_code(trusted: Iterable[Any]) -> frozenset[CodeType]:
    pending = [
        member
        for each in trusted
        for member in (
            [m for base in each.__mro__ for m in vars(base).values()] if isinstance(each, type) else [each]
        )
    ]
    seen: set[FunctionType] = set()
    while pending:
        for function in own_functions(pending.pop()):
            if function not in seen:
                seen.add(function)
                pending += (table[name] for table, name in globals_named_by(function))
                pending += inspect.getclosurevars(function).nonlocals.values()
    return frozenset(code for function in seen for code in _with_inner_code(function.__code__))


def globals_named_by(function: FunctionType) -> list[Binding]:
    """With the attributes of the user's own modules among them."""
    names = sorted({name for code in _with_inner_code(function.__code__) for name in code.co_names})
    tables, bindings = [function.__globals__], []
    for table in tables:
        for name in filter(table.__contains__, names):
            bindings.append((table, name))
            value = table[name]
            is_own_module = isinstance(value, ModuleType) and not is_trusted_module(value)
            if is_own_module and not any(vars(value) is known for known in tables):
                tables.append(vars(value))
    return bindings


def own_functions(member: Any) -> Iterator[FunctionType]:
    """A method or function, and what its decorators wrap."""
    member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    while isinstance(member, FunctionType):
        if not is_trusted(member.__code__, member.__globals__):
            yield member
        member = getattr(member, "__wrapped__", None)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
