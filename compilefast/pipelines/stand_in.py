"""Replace methods of one object, and of none of its copies."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self


class StandIn:
    """A subclass names the `method`, and is called in its place."""

    method: ClassVar[str]

    def __init__(self, owner: Callable[[], Any]) -> None:
        self.owner = owner
        # Callers inspect it, as pipelines do to find a scheduler's `eta`.
        self.__signature__ = inspect.signature(getattr(owner(), self.method))

    def install(self) -> None:
        attributes = vars(self.owner())
        attributes.setdefault("__getstate__", _StateForCopies(self.owner)).stand_ins[type(self)] = self
        attributes[self.method] = self

    @classmethod
    def fits(cls, owner: Any) -> bool:
        """A method that someone else has replaced is left alone."""
        is_ours = "__getstate__" not in vars(owner) or bool(_stand_ins_of(vars(owner)))
        return is_ours and hasattr(type(owner), cls.method) and cls.method not in vars(owner)

    @classmethod
    def found_on(cls, owner: Any) -> Self | None:
        """Found this way, since the method itself may have been wrapped again."""
        return _stand_ins_of(getattr(owner, "__dict__", {})).get(cls)

    @classmethod
    def remove_from(cls, owner: Any) -> None:
        if found := cls.found_on(owner):
            attributes = vars(owner)
            del _stand_ins_of(attributes)[cls]
            if attributes.get(cls.method) is found:
                del attributes[cls.method]
            if not _stand_ins_of(attributes):
                del attributes["__getstate__"]


class _StateForCopies:
    """Even a shallow copy has to act on itself, and not on the original."""

    def __init__(self, owner: Callable[[], Any]) -> None:
        self._owner = owner
        self.stand_ins: dict[type, Any] = {}

    def __call__(self) -> dict[str, Any]:
        attributes = vars(self._owner()).items()
        return {name: value for name, value in attributes if not isinstance(value, StandIn | _StateForCopies)}


def _stand_ins_of(attributes: dict[str, Any]) -> dict[type, Any]:
    state = attributes.get("__getstate__")
    return state.stand_ins if isinstance(state, _StateForCopies) else {}
