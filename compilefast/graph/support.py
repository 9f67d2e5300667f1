"""Which ops a recording can stand for, and how to get past the others without their effects."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compilefast.graph.nodes import named_arguments
from compilefast.torch_internals import OpOverload, schema_of, tree_map_only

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


def why_refused(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    check = _check_for(op)
    reason = check(named_arguments(op, args, kwargs)) if check else None
    return reason and f"{reason} ({schema_of(op).name})"


def run_without_effects(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A result of the right form, with no random number drawn and no tensor's values changed."""
    writes_values = schema_of(op).written and torch.Tag.inplace_view not in op.tags
    is_suspect = op.namespace != "aten" or op.__name__.split(".")[0] in _TRAINING_FLAG
    if not (writes_values or is_suspect or torch.Tag.nondeterministic_seeded in op.tags):
        return op(*args, **kwargs)
    given: dict[int, Tensor] = {}

    def on_meta(tensor: Tensor) -> Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        given[id(twin)] = tensor
        return twin

    meta_args, meta_kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    device = kwargs.get("device") or next((tensor.device for tensor in given.values()), None)
    meta_kwargs |= {"device": torch.device("meta")} if "device" in schema_of(op).defaults else {}
    meta_kwargs |= {"generator": None} if "generator" in kwargs else {}
    return tree_map_only(
        Tensor,
        lambda twin: given[id(twin)] if id(twin) in given else torch.zeros_like(twin, device=device),
        op(*meta_args, **meta_kwargs),
    )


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


class HostReads(TorchFunctionMode):
    """Some ways of reading a tensor dispatch no op, and show only at this level."""

    def __init__(self, report: Callable[[str, Tensor | None], None]) -> None:
        super().__init__()
        self._report = report  # is given the way, and the tensor if only its values are read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HOST_READS:
            self._report(name, args[0] if name == "tolist" else None)
        elif name in ("tensor", "as_tensor", "new_tensor"):
            data = [*args[name == "new_tensor" :][:1], (kwargs or {}).get("data")]
            for tensor in _listed_tensors(data):
                self._report(f"{name} of a list of tensors", tensor)
        return func(*args, **(kwargs or {}))


def _listed_tensors(data: Sequence[Any], nested: bool = False) -> Iterator[Tensor]:
    for item in data:
        if isinstance(item, list | tuple):
            yield from _listed_tensors(item, True)
        elif nested and isinstance(item, Tensor):
            yield item
