"""Parsed JSON into dataclasses, checked against their annotations."""

import dataclasses
import math
import types
from typing import Any, get_args, get_origin, get_type_hints

from compilefast.bench.errors import BadInput


def decode(kind: Any, value: Any, where: str) -> Any:
    """Keys that `kind` does not know are passed over, so that later versions can add some."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:  # always `X | None`
        return None if value is None else decode(arguments[0], value, where)
    if origin is list:
        items = _expect(list, value, where)
        return [decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(items)]
    if origin is dict:
        entries = _expect(dict, value, where).items()
        return {key: decode(arguments[1], item, f"{where}.{key}") for key, item in entries}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _decode_fields(kind, _expect(dict, value, where), where)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is float:
        raise BadInput(f"{where} must be a finite number, not {value!r:.40}")
    return _expect(kind, value, where)


def _decode_fields(kind: Any, entries: dict[str, Any], where: str) -> Any:
    hints = get_type_hints(kind)
    values = {}
    for field in dataclasses.fields(kind):
        if field.name in entries:
            values[field.name] = decode(hints[field.name], entries[field.name], f"{where}.{field.name}")
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise BadInput(f"{where} has no {field.name!r}")
    return kind(**values)


def _expect(kind: type, value: Any, where: str) -> Any:
    if type(value) is not kind:
        raise BadInput(f"{where} must be of type {kind.__name__}, not {value!r:.40}")
    return value
