"""Some of a graph's nodes as a list of calls. Generating Python for them would take longer than recording."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from compilefast.graph.nodes import arguments, aten, shape


@dataclass(frozen=True, slots=True)
class _Register:
    index: int


class _Call(NamedTuple):
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_nested: bool  # whether a register may lie inside a list or a keyword
    result: int
    released: list[int]  # the registers that nothing reads after this call


class Routine:
    """Computes `work`, and whatever else that needs, from a list that has the nodes of `positions`.

    The results of `stored` nodes go into their places in that list.
    """

    def __init__(
        self,
        work: list[Node],
        positions: Mapping[Node, int],
        stored: Collection[Node],
        returned: Sequence[Node],
    ) -> None:
        self._calls: list[_Call] = []
        registers: dict[Node, _Register] = {}  # counted from the end, behind the given tensors
        last_reader: dict[int, _Call] = {}

        def register_of(node: Node) -> _Register:
            if node not in registers:
                registers[node] = _Register(positions[node]) if node in positions else add(node)
            return registers[node]

        def add(node: Node, target: Any = None, **more: _Register) -> _Register:
            sources = [register_of(source) for source in node.all_input_nodes]
            args, kwargs = map_arg((node.args, node.kwargs), registers.__getitem__)  # type: ignore[arg-type]
            return append(target or node.target, args, {**kwargs, **more}, sources)

        def append(target: Any, args: Any, kwargs: Any, sources: list[_Register]) -> _Register:
            is_nested = bool(kwargs) or any(map(_holds_register, args))
            call = _Call(target, args, kwargs, is_nested, -1 - len(self._calls), [])
            self._calls.append(call)
            last_reader[call.result] = call
            for source in sources:
                last_reader[source.index] = call
            return _Register(call.result)

        for node in work:
            if node not in stored:
                registers[node] = add(node)
                continue
            place = _Register(positions[node])
            if writer := _writer_of(node):
                add(node, writer, out=place)
            else:
                value = add(node)
                append(Tensor.copy_, (place, value), {}, [value])
            registers[node] = place
        self._returned = [register_of(node).index for node in returned]
        for index in last_reader.keys() - set(self._returned):
            last_reader[index].released.append(index)
        self.reads = {index for index in (*last_reader, *self._returned) if index >= 0}  # places in the list

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        values: list[Any] = [*tensors, *[None] * len(self._calls)]

        def read(arg: Any) -> Any:
            return values[arg.index] if type(arg) is _Register else arg

        for target, args, kwargs, is_nested, result, released in self._calls:
            if is_nested:
                values[result] = target(*map_aggregate(args, read), **map_aggregate(kwargs, read))
            else:
                values[result] = target(*map(read, args), **kwargs)
            for index in released:
                values[index] = None
        return [values[index] for index in self._returned]


def _writer_of(node: Node) -> Any:
    """Most stored values are weights in another form, or a prompt's projections, and need no copy."""
    if "out" in (getattr(node.target, "__kwdefaults__", None) or ()):
        return node.target
    if node.target is aten.linear.default:  # This form would round before it adds a bias.
        return aten.linear.out if arguments(node)[2] is None and len(shape(node)) > 1 else None
    writers: dict[Any, Any] = {aten.cat.default: aten.cat.out, aten.add.Tensor: aten.add.out}
    return writers.get(node.target)


def _holds_register(arg: Any) -> bool:
    return isinstance(arg, list | tuple) and any(type(x) is _Register or _holds_register(x) for x in arg)
