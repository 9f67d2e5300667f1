"""A layer with someone's own code, as one node: a replay stops there, and that code runs as it is written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from compilefast.graph.nodes import Spec, Stage, stage

Answer = Callable[["Pause", Sequence[Tensor]], Tensor]
_answer: ContextVar[Answer] = ContextVar("answer")


@dataclass(frozen=True, eq=False)
class Pause:
    """It names its layer by number, since modules that are alike share a program."""

    number: int
    arguments: Callable[[list[Tensor]], Any]  # builds the layer's, around its tensors
    strides: list[tuple[int, ...]]  # that eager gives those
    result: Spec
    inputs: tuple[int | None, ...] = ()  # for each, its place among the module's own, if it is handed on
    has_effects = True
    __name__ = "pause"

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return [_answer.get()(self, tensors)]


def is_pause(node: Node) -> bool:
    return type(node.target) is Pause


def hand_on_inputs(graph: Graph) -> None:
    """An input that only pauses read, as they do a prompt, reaches them as the caller's very tensor."""
    inputs = [node for node in graph.nodes if node.op == "placeholder" and stage(node) is Stage.STEP]
    places: dict[Any, int] = {node: n for n, node in enumerate(inputs) if all(map(is_pause, node.users))}
    for node in graph.nodes:
        if type(node.target) is Pause:
            pause = replace(node.target, inputs=tuple(map(places.get, node.args)))
            node.target, node.args = pause, tuple(arg for arg in node.args if arg not in places)


@contextmanager
def answered_by(answer: Answer) -> Iterator[None]:
    token = _answer.set(answer)
    try:
        yield
    finally:
        _answer.reset(token)
