"""Replace one method of one object, and of none of its copies."""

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
        vars(self.owner()).update({"__getstate__": self._state_for_copies, self.method: self})

    @classmethod
    def fits(cls, owner: Any) -> bool:
        """A method that someone else has replaced is left alone."""
        return cls.method not in vars(owner) and "__getstate__" not in vars(owner)

    @classmethod
    def found_on(cls, owner: Any) -> Self | None:
        """Found this way, since the method itself may have been wrapped again."""
        found = getattr(getattr(owner, "__dict__", {}).get("__getstate__"), "__self__", None)
        return found if isinstance(found, cls) else None

    @classmethod
    def remove_from(cls, owner: Any) -> None:
        if found := cls.found_on(owner):
            found._remove_from(vars(owner))

    def _state_for_copies(self) -> dict[str, Any]:
        """Even a shallow copy has to act on itself, and not on the original."""
        state = dict(vars(self.owner()))
        self._remove_from(state)
        return state

    def _remove_from(self, state: dict[str, Any]) -> None:
        del state["__getstate__"]
        if state.get(self.method) is self:
            del state[self.method]
