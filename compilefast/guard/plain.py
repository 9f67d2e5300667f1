"""What `interpreter.py` does, in plain Python, for an interpreter that it does not know."""

from typing import Any


class Addresses:
    def __init__(self, items: tuple[Any, ...]) -> None:
        self.value = tuple(map(id, items))


class DictWrites:
    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        """Nothing reports a write, so the dicts are read at every check."""

    def stamp(self) -> object:
        return object()
