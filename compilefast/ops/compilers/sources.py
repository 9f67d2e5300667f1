"""What a kernel's source depends on."""

import re
from types import CodeType
from typing import Any

_NAMES = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


def is_jitted(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "starting_line_number")


def globals_of(kernel: Any) -> dict[str, Any]:
    """Those that it names. Triton also reads the annotations, whose names the code lacks."""
    named = _names_in(kernel.fn.__code__).intersection(_NAMES.findall(kernel.src)) | {"__name__", "tl", "gl"}
    return {name: value for name, value in kernel.fn.__globals__.items() if name in named}


def settle_key(kernel: Any) -> None:
    """Give a kernel the same key in Triton's cache in every process, whatever was launched before it.

    Triton counts the constants of a function that the kernel calls only if that has its own key by then.
    """
    if getattr(kernel, "hash", "") is None:
        _key_from_the_leaves(kernel)


def _key_from_the_leaves(kernel: Any) -> Any:
    for callee in filter(is_jitted, globals_of(kernel).values()) if kernel.hash is None else ():
        if callee is not kernel:
            _key_from_the_leaves(callee)
    return kernel.cache_key


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
