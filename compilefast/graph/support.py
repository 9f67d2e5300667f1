"""Which ops a recording can stand for. Anything else is refused before it runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compilefast.errors import Unsupported
from compilefast.graph.nodes import named_arguments
from compilefast.torch_internals import OpOverload, schema_of

_READS_LAYOUT = {"as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias", "is_set_to"}
# Composite ops arrive whole, without the tags of the ops inside them.
_SHAPE_FROM_VALUES = {
    "where.default",
    "nonzero_numpy.default",
    "repeat_interleave.self_Tensor",
    "narrow.Tensor",
    "tensor_split.tensor_indices_or_sections",
    "_pack_padded_sequence.default",
    "_pad_packed_sequence.default",
}
_READS_VALUES = {"item", "is_nonzero"}
# These update their running statistics, though their schemas do not say so.
_TRAINING_FLAG = {
    "batch_norm": "training",
    "native_batch_norm": "training",
    "instance_norm": "use_input_stats",
}
_HOST_READS = {"tolist", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__", "__repr__"}


def check_op(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if check := _check_for(op):
        reason = check(named_arguments(op, args, kwargs))
        if reason:
            raise Unsupported(f"{reason} ({schema_of(op).name})")


@functools.cache
def reads_values(op: OpOverload) -> bool:
    return torch.Tag.data_dependent_output in op.tags or op.__name__.split(".")[0] in _READS_VALUES


@functools.cache
def _check_for(op: OpOverload) -> Callable[[dict[str, Any]], str | None] | None:
    name = op.__name__.split(".")[0]
    if op.namespace != "aten":
        return lambda _: "an op from outside ATen"
    if name in _READS_LAYOUT or torch.Tag.inplace_view in op.tags:
        return lambda _: "an op that depends on memory layout"
    if schema_of(op).written not in ((), (0,)):
        return lambda _: "an op that writes to other arguments than its first"
    if name == "index":
        return _check_index
    if torch.Tag.dynamic_output_shape in op.tags or op.__name__ in _SHAPE_FROM_VALUES:
        return lambda _: "a shape that depends on tensor values"
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _check_random
    if name in _TRAINING_FLAG:
        return functools.partial(_check_statistics, _TRAINING_FLAG[name])
    return None


def _check_index(named: dict[str, Any]) -> str | None:
    masks = (index is not None and index.dtype in (torch.bool, torch.uint8) for index in named["indices"])
    return "a shape that depends on tensor values" if any(masks) else None


def _check_random(named: dict[str, Any]) -> str | None:
    # Attention and dropout carry the tag even when they draw nothing.
    is_dropout = "train" in named
    idle = named.get("dropout_p") == 0 or (is_dropout and (named["train"] is False or named.get("p") == 0))
    return None if idle else "random numbers"


def _check_statistics(flag: str, named: dict[str, Any]) -> str | None:
    return "a norm layer in training mode" if named[flag] and named["running_mean"] is not None else None


class RefuseHostReads(TorchFunctionMode):
    """Some ways of reading a tensor dispatch no op, and show only at this level."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HOST_READS:
            raise Unsupported(f"a tensor is read on the host ({name})")
        if name in ("tensor", "as_tensor", "new_tensor") and _holds_tensor(args[name == "new_tensor" :][:1]):
            raise Unsupported(f"a tensor is read on the host ({name} of a list of tensors)")
        return func(*args, **(kwargs or {}))


def _holds_tensor(data: Sequence[Any], nested: bool = False) -> bool:
    return any(
        _holds_tensor(item, True) if isinstance(item, list | tuple) else nested and isinstance(item, Tensor)
        for item in data
    )
