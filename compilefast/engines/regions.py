"""When a module cannot be replayed whole, its largest submodules that can are.

A region is one module's own `forward`. Whatever is around it, and between regions, runs as it is written.
A region that is refused is split in turn, so one call finds the parts that work.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from compilefast.counters import Counters
from compilefast.engines.examiner import Examiner
from compilefast.engines.fallback import Original, Refusal, refusal_of, runs_in_eager
from compilefast.engines.fused import FusedEngine
from compilefast.engines.interception import Handler, Slot, innermost_slot, intercepted, outermost_slot
from compilefast.engines.role import Moves, Role
from compilefast.engines.tally import Tally
from compilefast.guard.arguments import describe_call
from compilefast.guard.modes import require_plain_inference
from compilefast.guard.rules import Rules, has_custom_wrapper
from compilefast.guard.surroundings import Surroundings
from compilefast.guard.walk import OWN_ATTRIBUTE
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.runtime.memory import budget_by_rule, make_room
from compilefast.runtime.occasion import FRUGAL, Occasion, Terms
from compilefast.runtime.runner import Runner
from compilefast.torch_internals import is_torch_compiled

# With less than this share of the weights in regions, they did not do the call's work.
_LEAST_SHARE = 0.2


@dataclass(frozen=True)
class _Visit:
    occasion: Occasion
    tally: Tally
    doubts_weights: bool
    lets_go: bool = False  # of the weights, after each region's call
    path: str = ""


class Regions:
    """All of one component's. The caller holds its lock."""

    def __init__(self, role: Role, options: Options, counters: Counters, lock: ProcessLock) -> None:
        self._role = role.for_regions()
        self._counters = counters
        self._is_fp8 = options.precision == "fp8"
        self._share: float | None = None
        self._rules = Rules(role, options.trust, allows_holes=True, allows_hooks=False, allows_views=True)
        self._runner = Runner(options, counters, lock)
        self._surroundings = Surroundings()  # as the programs are shared, so is what they depend on
        self._engines: weakref.WeakKeyDictionary[nn.Module, FusedEngine] = weakref.WeakKeyDictionary()
        self._sizes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()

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
            result = self._split(module, original, visit)
        except torch.OutOfMemoryError:  # It cannot be made again, but the next call need not fail too.
            for device in {weight.device for weight in module.parameters() if weight.is_cuda}:
                make_room(device)
            raise
        if tally.regions:
            self._counters.note("regions", tally.describe(refusal.reason))
        return result, tally.failure or (refusal if tally.share < _LEAST_SHARE else None)

    def has_parts(self, module: nn.Module) -> bool:
        return next(self._parts(module, _Visit(Occasion(), Tally(), False)), None) is not None

    def release(self) -> None:
        self._share = None
        self._runner.release()
        self._sizes.clear()
        for engine in self._engines.values():
            engine.examiner.let_go()

    def _share_by_rule(self, module: nn.Module) -> float:
        """The regions divide the whole model's budget by their sizes."""
        if self._share is None:
            weights = [weight for weight in module.parameters() if not is_lazy(weight)]
            gpu = next((weight.device for weight in weights if weight.is_cuda), None)
            budget = budget_by_rule(weights, gpu, self._is_fp8)
            self._share = budget / max(1, sum(weight.nbytes for weight in weights))
        return self._share

    def _split(self, module: nn.Module, original: Callable[[], Any], visit: _Visit) -> Any:
        handlers, covered = [], 0
        for slot, handler, size in self._parts(module, visit):
            handlers.append((slot, handler))
            covered += size
        visit.tally.in_python += max(0, self._size(module) - covered)
        with intercepted(handlers):
            return original()

    def _parts(self, module: nn.Module, visit: _Visit) -> Iterator[tuple[Slot, Handler, int]]:
        """The largest submodules that are worth a look, each with its size."""
        for name, child in module.named_children():
            # A lone layer has nothing to fuse, and one that is compiled looks after itself.
            if (
                not any(map(self._size, child.children()))
                or is_torch_compiled(child)
                or OWN_ATTRIBUTE in vars(child)
            ):
                continue
            inner = self._entering(child, name, visit)
            if type(child).forward is nn.Module.forward:  # a container, which is never called
                yield from self._parts(child, inner)
            elif slot := innermost_slot(child, self._role.places_of_forward(child)):
                yield slot, functools.partial(self._run_region, child, inner), self._size(child)
            else:
                yield (
                    outermost_slot(child),
                    functools.partial(self._run_patched, child, inner),
                    self._size(child),
                )

    def _entering(self, layer: nn.Module, name: str, visit: _Visit) -> _Visit:
        occasion, moves = visit.occasion, self._role.moves_weights(layer)
        if moves.is_at_each_call:
            occasion = replace(occasion, terms=FRUGAL)
        path = f"{visit.path}.{name}" if visit.path else name
        doubts_weights = visit.doubts_weights or has_custom_wrapper(layer)
        lets_go = visit.lets_go or moves is Moves.REPLACED_EACH_CALL
        return _Visit(occasion, visit.tally, doubts_weights, lets_go, path)

    def _run_patched(
        self, module: nn.Module, visit: _Visit, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Its own `forward` is out of reach, if it runs at all."""
        visit.tally.refused[visit.path] = "its forward is replaced"
        return self._split(module, functools.partial(forward, *args, **kwargs), visit)

    def _run_region(
        self, module: nn.Module, visit: _Visit, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        original, tally = Original(functools.partial(forward, *args, **kwargs)), visit.tally
        if runs_in_eager():
            return original()
        engine = self._engine(module, visit.path)
        try:
            try:
                require_plain_inference(())
                if visit.doubts_weights:
                    visit.occasion.branch.doubt(engine.owner)
                result = engine.run(
                    module, describe_call(args, kwargs), original, replace(visit.occasion, owner=engine.owner)
                )
            except Exception as error:
                refusal = refusal_of(error, original)
            else:
                tally.fused += self._size(module)
                tally.regions.append(visit.path)
                return result
            tally.refused[visit.path] = refusal.reason
            tally.failure = tally.failure or (refusal if refusal.is_failure else None)
            if refusal.is_lasting:
                engine.release()
            if refusal.may_split and not original.has_run:
                return self._split(module, original, visit)
            tally.in_python += self._size(module)
            return original()
        finally:
            engine.examiner.after_call(module, visit.lets_go)

    def _engine(self, module: nn.Module, path: str) -> FusedEngine:
        if module not in self._engines:
            examiner = Examiner(self._role, self._rules, self._surroundings, is_region=True)
            self._engines[module] = FusedEngine(self._role, examiner, self._runner, self._counters, path)
        return self._engines[module]

    def _size(self, module: nn.Module) -> int:
        if module not in self._sizes:
            self._sizes[module] = sum(w.numel() for w in module.parameters() if not is_lazy(w))
        return self._sizes[module]
