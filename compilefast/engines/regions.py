"""When a module cannot be replayed whole, its largest submodules that can are.

A region is one module's own `forward`. Whatever is around it, and between regions, runs as it is written.
A region that is refused is split in turn, so one call finds the parts that work.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from compilefast.counters import Counters
from compilefast.engines.examiner import Examiner
from compilefast.engines.fallback import Original, Refusal, refusal_of, runs_in_eager
from compilefast.engines.interception import Handler, Slot, innermost_slot, intercepted, outermost_slot
from compilefast.engines.pausing import PausingEngine
from compilefast.engines.role import Moves, Role
from compilefast.engines.tally import Tally
from compilefast.guard.arguments import describe_call
from compilefast.guard.modes import require_plain_inference
from compilefast.guard.rules import Rules, has_custom_wrapper
from compilefast.guard.surroundings import Surroundings
from compilefast.guard.walk import OWN_ATTRIBUTE
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.runtime.loop import Branch
from compilefast.runtime.memory import budget_by_rule, make_room
from compilefast.runtime.occasion import FRUGAL, Occasion, Terms
from compilefast.runtime.runner import Runner
from compilefast.torch_internals import CHILDREN, is_bare, is_torch_compiled

# With less than this share of the weights in regions, they did not do the call's work.
_LEAST_SHARE = 0.2


class _Visit(NamedTuple):
    occasion: Occasion
    tally: Tally
    doubts_weights: bool
    lets_go: bool = False  # of the weights, after each region's call


@dataclass(eq=False)
class _Place:
    """What is known of a module, which it does not hold. Most of it would take longer to find than to run."""

    path: str
    size: int
    engine: PausingEngine | None = None
    children: list[tuple[str, nn.Module | None]] | None = None  # as they were when `parts` were chosen
    parts: list[tuple[nn.Module, "_Place"]] = field(default_factory=list)
    # The loop in which it could not be recorded, and why. It is not asked again until the next.
    obstacle: tuple[weakref.ref[Branch], str] | None = None


class Regions:
    """All of one component's. The caller holds its lock."""

    def __init__(self, role: Role, options: Options, counters: Counters, lock: ProcessLock) -> None:
        self._role = role.for_regions()
        self._counters = counters
        self._is_fp8 = options.precision == "fp8"
        self._share: float | None = None
        self._thread: int | None = None
        self._rules = Rules(
            role, options.trust, allows_holes=True, allows_hooks=False, allows_views=True, allows_pauses=True
        )
        self._runner = Runner(options, counters, lock)
        self._surroundings = Surroundings()  # as the programs are shared, so is what they depend on
        self._places: weakref.WeakKeyDictionary[nn.Module, _Place] = weakref.WeakKeyDictionary()

    def run(
        self, module: nn.Module, original: Original, occasion: Occasion, refusal: Refusal
    ) -> tuple[Any, Refusal | None]:
        """Make the `original` call by regions. `refusal` stands, unless they have done its work."""
        tally, terms = Tally(), occasion.terms
        if terms is not FRUGAL:
            share = min(terms.derived_share, self._share_by_rule(module))
            terms = Terms(terms.in_loop, share, "if short" if terms.graphs == "always" else terms.graphs)
        lets_go = self._role.moves_weights(module) is Moves.REPLACED_EACH_CALL
        visit = _Visit(replace(occasion, terms=terms), tally, has_custom_wrapper(module), lets_go)
        try:
            self._thread = threading.get_ident()
            result = self._split(module, self._place(module, ""), original, visit)
        except torch.OutOfMemoryError:  # It cannot be made again, but the next call need not fail too.
            for device in {weight.device for weight in module.parameters() if weight.is_cuda}:
                make_room(device)
            raise
        finally:
            self._thread = None
        if tally.regions:
            self._counters.note("regions", tally.describe(refusal.reason))
        return result, tally.failure or (refusal if tally.share < _LEAST_SHARE else None)

    @property
    def are_running_here(self) -> bool:
        return self._thread == threading.get_ident()

    def has_parts(self, module: nn.Module) -> bool:
        visit = _Visit(Occasion(), Tally(), False)
        return next(self._stand_ins(module, self._place(module, ""), visit), None) is not None

    def release(self) -> None:
        self._share = None
        self._runner.release()
        for module, place in self._places.items():
            place.size, place.children, place.parts = _size(module), None, []
            if place.engine:
                place.engine.examiner.let_go()

    def _share_by_rule(self, module: nn.Module) -> float:
        """The regions divide the whole model's budget by their sizes."""
        if self._share is None:
            weights = [weight for weight in module.parameters() if not is_lazy(weight)]
            gpu = next((weight.device for weight in weights if weight.is_cuda), None)
            budget = budget_by_rule(weights, gpu, self._is_fp8)
            self._share = budget / max(1, sum(weight.nbytes for weight in weights))
        return self._share

    def _split(self, module: nn.Module, place: _Place, original: Callable[[], Any], visit: _Visit) -> Any:
        handlers, covered = [], 0
        for slot, handler, size in self._stand_ins(module, place, visit):
            handlers.append((slot, handler))
            covered += size
        visit.tally.in_python += max(0, place.size - covered)
        if not handlers:
            return original()
        with intercepted(handlers):
            return original()

    def _stand_ins(
        self, module: nn.Module, place: _Place, visit: _Visit
    ) -> Iterator[tuple[Slot, Handler, int]]:
        """For the largest submodules that are worth a look, each with its size."""
        for child, own in self._parts(module, place):
            if is_torch_compiled(child) or OWN_ATTRIBUTE in vars(child):  # it looks after itself
                continue
            is_wrapped = not is_bare(child)
            inner = self._entering(child, visit) if is_wrapped else visit
            if type(child).forward is nn.Module.forward:  # a container, which is never called
                yield from self._stand_ins(child, own, inner)
                continue
            slot = innermost_slot(child, self._role.places_of_forward(child) if is_wrapped else ())
            run = self._run_region if slot else self._run_patched
            yield slot or outermost_slot(child), functools.partial(run, child, own, inner), own.size

    def _parts(self, module: nn.Module, place: _Place) -> list[tuple[nn.Module, _Place]]:
        """Its children, but for lone layers, which have nothing to fuse."""
        if (children := list(vars(module)[CHILDREN].items())) != place.children:
            place.children = children
            place.parts = [
                (child, self._place(child, f"{place.path}.{name}" if place.path else name))
                for name, child in module.named_children()
                if any(map(_size, child.children()))
            ]
        return place.parts

    def _place(self, module: nn.Module, path: str) -> _Place:
        if module not in self._places:
            self._places[module] = _Place(path, _size(module))
        return self._places[module]

    def _entering(self, layer: nn.Module, visit: _Visit) -> _Visit:
        occasion, moves = visit.occasion, self._role.moves_weights(layer)
        if moves.is_at_each_call:
            occasion = replace(occasion, terms=FRUGAL)
        doubts_weights = visit.doubts_weights or has_custom_wrapper(layer)
        lets_go = visit.lets_go or moves is Moves.REPLACED_EACH_CALL
        return _Visit(occasion, visit.tally, doubts_weights, lets_go)

    def _run_patched(
        self,
        module: nn.Module,
        place: _Place,
        visit: _Visit,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Its own `forward` is out of reach, if it runs at all."""
        visit.tally.refused[place.path] = "its forward is replaced"
        return self._split(module, place, functools.partial(forward, *args, **kwargs), visit)

    def _run_region(
        self,
        module: nn.Module,
        place: _Place,
        visit: _Visit,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        if runs_in_eager():
            return forward(*args, **kwargs)
        as_written = functools.partial(forward, *args, **kwargs)
        tally, branch = visit.tally, visit.occasion.branch
        if place.obstacle and place.obstacle[0]() is branch:
            tally.refused[place.path] = place.obstacle[1]
            return self._split(module, place, as_written, visit)
        original = Original(as_written)
        engine = place.engine = place.engine or self._new_engine(place.path)
        try:
            try:
                require_plain_inference(())
                if visit.doubts_weights:
                    branch.doubt(engine.owner)
                occasion = replace(visit.occasion, owner=engine.owner)
                result = engine.run(module, describe_call(args, kwargs), original, occasion)
            except Exception as error:
                refusal = refusal_of(error, original)
            else:
                tally.fused += place.size
                tally.regions.append(place.path)
                for name, size, reason in engine.paused:
                    tally.ran_in_python(f"{place.path}.{name}", size, reason)
                return result
            tally.refused[place.path] = refusal.reason
            tally.failure = tally.failure or (refusal if refusal.is_failure else None)
            if refusal.is_lasting:
                engine.release()
                place.obstacle = weakref.ref(branch), refusal.reason
            if refusal.may_split and not original.has_run:
                return self._split(module, place, original, visit)
            tally.in_python += place.size
            return original()
        finally:
            engine.examiner.after_call(module, visit.lets_go)

    def _new_engine(self, path: str) -> PausingEngine:
        examiner = Examiner(self._role, self._rules, self._surroundings, is_region=True)
        return PausingEngine(self._role, examiner, self._runner, self._counters, path, self._rules)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not is_lazy(weight))
