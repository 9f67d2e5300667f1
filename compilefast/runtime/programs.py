"""A module's programs and refusals by their keys, least recently used out first."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from torch import Tensor

from compilefast.errors import Unsupported
from compilefast.runtime.program import Program


class Programs:
    """One key may have several programs, each for other answers to what its call reads on the host."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._programs: OrderedDict[Program, Hashable] = OrderedDict()
        self._by_key: dict[Hashable, list[Program]] = {}
        self._refusals: OrderedDict[Hashable, tuple[type[Unsupported], str]] = OrderedDict()

    def __iter__(self) -> Iterator[Program]:
        return iter(list(self._programs))

    def __contains__(self, program: Program) -> bool:
        return program in self._programs

    def find(self, key: Hashable, weights: list[Tensor], inputs: list[Tensor]) -> Program | None:
        """The program for this call. It raises if there will be none."""
        for program in reversed(self._by_key.get(key, ())):
            if all(holds([*weights, *inputs, *program.constants]) for holds in program.conditions):
                self._programs.move_to_end(program)
                return program
        if key in self._refusals:
            kind, reason = self._refusals[key]
            raise kind(reason)
        return None

    def find_unconditional(self, key: Hashable) -> Program | None:
        programs = self._by_key.get(key)
        if not programs or programs[0].conditions:
            return None
        self._programs.move_to_end(programs[0])
        return programs[0]

    def add(self, key: Hashable, program: Program) -> None:
        self._programs[program] = key
        self._by_key.setdefault(key, []).append(program)
        while len(self._programs) > self.most:
            self.remove(next(iter(self._programs)))

    def remove(self, program: Program) -> Hashable:
        key = self._programs.pop(program)
        self._by_key[key].remove(program)
        if not self._by_key[key]:
            del self._by_key[key]
        return key

    def refuse(self, key: Hashable, reason: str, kind: type[Unsupported] = Unsupported) -> None:
        self._refusals[key] = kind, reason
        if len(self._refusals) > self.most:
            self._refusals.popitem(last=False)
