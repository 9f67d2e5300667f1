"""A module's programs and refusals by their keys, least recently used out first."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain

from compilefast.errors import Unsupported
from compilefast.runtime.call import Call
from compilefast.runtime.program import Program
from compilefast.runtime.weights import Weights


class Programs:
    """One key may have several programs, for other adapters, or other answers to reads on the host."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._programs: OrderedDict[Program, Hashable] = OrderedDict()
        self._by_key: dict[Hashable, list[Program]] = {}
        self._refusals: OrderedDict[Hashable, tuple[type[Unsupported], str]] = OrderedDict()

    def __iter__(self) -> Iterator[Program]:
        return iter(list(self._programs))

    def __contains__(self, program: Program) -> bool:
        return program in self._programs

    def find(self, key: Hashable, weights: Weights, call: Call) -> Program | None:
        """The program for this call. It raises if there will be none."""
        for program in self._fitting(key, weights, call):
            given = program.binding.after(weights), call.tensors, program.constants
            if all(holds(list(chain(*given))) for holds in program.conditions):
                self._programs.move_to_end(program)
                return program
        if key in self._refusals:
            kind, reason = self._refusals[key]
            raise kind(reason)
        return None

    def find_unconditional(self, key: Hashable, weights: Weights, call: Call) -> Program | None:
        program = next(self._fitting(key, weights, call), None)
        if program is None or program.conditions:
            return None
        self._programs.move_to_end(program)
        return program

    def _fitting(self, key: Hashable, weights: Weights, call: Call) -> Iterator[Program]:
        return (each for each in reversed(self._by_key.get(key, ())) if each.binding.fits(weights, call))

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
