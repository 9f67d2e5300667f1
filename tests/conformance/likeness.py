"""Whether two objects are alike all the way down: types, containers, attributes and tensor values."""

import re
from types import BuiltinFunctionType, FunctionType, MethodType

import numpy as np
import torch

# Of a tensor's largest value. fp32 rounding stays near 1e-6 in models this shallow.
TOLERANCE = 1e-4
OURS = "_compilefast", "_call_impl"
_PLAIN = (type(None), int, float, complex, str, bytes, set, frozenset, type, torch.dtype, torch.device)
# PyTorch numbers hooks from one counter for the whole process, so twins never share these keys.
_HOOK_TABLE = re.compile(r"\._\w*hooks\w*$")


def leaves(root):
    """Everything under `root`, by its path. A container is a leaf too, as its type."""
    found, first_seen_at, waiting = {}, {}, [("", root)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, dict | list) and not value:  # most of what a module holds
            found[path] = type(value)
        elif isinstance(value, _PLAIN) or torch.is_tensor(value):
            found[path] = value
        elif isinstance(value, np.ndarray | np.generic):
            found[path] = torch.tensor(np.array(value))
        elif isinstance(value, FunctionType | MethodType | BuiltinFunctionType):
            found[path] = value.__qualname__
        # Equal tuples are shared or not as Python sees fit.
        elif not isinstance(value, tuple) and first_seen_at.setdefault(id(value), path) != path:
            found[path] = f"the same object as {first_seen_at[id(value)]}"
        else:
            found[path] = type(value)
            waiting += _parts(value, path)
    return found


def _parts(value, path):
    attributes = getattr(value, "__dict__", {}).items()
    parts = [(f"{path}.{name}", item) for name, item in sorted(attributes) if not name.startswith(OURS)]
    if isinstance(value, dict) and _HOOK_TABLE.search(path):
        value = list(value.values())
    if isinstance(value, dict):
        parts += [(f"{path}[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts += [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    return parts


def tensors(value):
    return [leaf for leaf in leaves(value).values() if torch.is_tensor(leaf)]


def relative_distance(actual, expected):
    """Infinite where one is finite and the other not."""
    if torch.equal(actual, expected):
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return float("inf")
    gap = torch.where(actual == expected, 0, (actual - expected).abs()).max()
    return (gap / expected[expected.isfinite()].abs().max()).nan_to_num(nan=float("inf")).item()


def differences(actual, expected, tolerance=TOLERANCE):
    """One line for each place where `actual` is not like `expected`."""
    actual, expected = leaves(actual), leaves(expected)
    found = [f"{path} is missing" for path in expected if path not in actual]
    found += [f"{path} is extra" for path in actual if path not in expected]
    for path, leaf in expected.items():
        other = actual.get(path, leaf)
        if other is not leaf and (difference := _difference(other, leaf, tolerance)):
            found.append(f"{path} {difference}")
    return found


def _difference(actual, expected, tolerance):
    if _description(actual) != _description(expected):
        return f"is {_description(actual)}, not {_description(expected)}"
    if isinstance(expected, torch.Tensor) and (distance := relative_distance(actual, expected)) > tolerance:
        return f"is off by {distance:.1e}"
    return None


def _description(leaf):
    if isinstance(leaf, torch.Tensor):
        strides = [stride for size, stride in zip(leaf.shape, leaf.stride(), strict=True) if size > 1]
        return type(leaf), leaf.dtype, leaf.device, tuple(leaf.shape), strides, leaf.requires_grad
    return type(leaf), leaf
