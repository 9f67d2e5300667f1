"""One component's calls: each is replayed whole, or by regions, or runs as it is."""

import functools
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.counters import Counters
from compilefast.engines.examiner import Examiner
from compilefast.engines.fallback import (
    Original,
    Refusal,
    inner_modules_in_eager,
    run_or_fall_back,
    runs_in_eager,
)
from compilefast.engines.fused import FusedEngine
from compilefast.engines.inductor import InductorEngine
from compilefast.engines.interception import innermost_slot, intercepted
from compilefast.engines.loops import LoopFinder
from compilefast.engines.numbers import Numbers
from compilefast.engines.regions import Regions
from compilefast.engines.role import Moves, Role
from compilefast.engines.split import SplitEngine
from compilefast.errors import Obstructed, Unsettled, Unsupported
from compilefast.guard.arguments import describe_call
from compilefast.guard.modes import require_plain_inference
from compilefast.guard.rules import Rules, has_custom_wrapper
from compilefast.guard.snapshot import Snapshot
from compilefast.guard.surroundings import Surroundings
from compilefast.locks import ProcessLock
from compilefast.options import Options
from compilefast.parallel.mesh import current_mesh
from compilefast.runtime.capture import caller_is_capturing
from compilefast.runtime.loop import Branch
from compilefast.runtime.occasion import FRUGAL, Occasion, Terms
from compilefast.runtime.overlap import leave_mark
from compilefast.runtime.runner import Runner
from compilefast.torch_internals import call_original, is_bare

# Of a model that is offloaded after each image. Its user has no room to spare.
_DERIVED_SHARE_IF_OFFLOADED = 0.05
# Some guiders hook the model for one of each step's calls, so it may be whole and split in turn.
_CALLS_BEFORE_A_RELEASE = 4

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Component:
    """All of its memory goes with the last reference."""

    def __init__(
        self,
        role: Role,
        options: Options,
        counters: Counters,
        lock: ProcessLock,
        names: list[str],  # of `forward`'s arguments
        announce: Callable[[Any], None],  # is given the timestep, before the model is launched
    ) -> None:
        self._role, self._options, self._counters, self._lock = role, options, counters, lock
        self._names, self._announce = names, announce
        self._numbers = Numbers(role)
        self._loops = LoopFinder(role)
        self._engine: FusedEngine | InductorEngine
        self._regions: Regions | None = None
        self._was_whole, self._calls_alike = True, 0
        if options.engine == "fused":
            examiner = Examiner(
                role, Rules(role, options.trust, allows_holes=True, allows_views=True), Surroundings()
            )
            if mesh := options.parallel and current_mesh():
                self._engine = SplitEngine(role, examiner, options, counters, lock, mesh)
            else:
                self._engine = FusedEngine(role, examiner, Runner(options, counters, lock), counters)
            self._regions = Regions(role, options, counters, lock)
        else:
            self._engine = InductorEngine(role, options, counters)

    @property
    def snapshot(self) -> Snapshot | None:
        return self._engine.examiner.latest

    def release(self) -> None:
        self._engine.release()

    def call(self, module: nn.Module, args: Arguments, kwargs: Keywords, layout: Any) -> Any:
        """As `module(*args, **kwargs)`. Hooks and wrappers around its own `forward` run as they are."""
        whole = functools.partial(call_original, module)
        if is_bare(module):
            return self._forward(module, layout, whole, args, kwargs)
        with self._lock():
            if slot := innermost_slot(module, self._role.places_of_forward(module)):
                with intercepted([(slot, functools.partial(self._forward, module, None))]):
                    return whole(*args, **kwargs)
            reason = Rules(self._role).why_not_around(module, ()) or "its forward is replaced"
            return self._forward(module, None, whole, args, kwargs, reason)

    def _forward(
        self,
        module: nn.Module,
        layout: Any,
        forward: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        refusal: str | None = None,
    ) -> Any:
        # A hook that calls the model again finds the stand-ins of the call that it is a part of.
        if runs_in_eager() or (self._regions and self._regions.are_running_here):
            with inner_modules_in_eager():
                return forward(*args, **kwargs)
        if not refusal and len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            parts = self._role.passes(module, args[0])
            if len(parts) > 1 and self._is_plain(module, args[0]):
                return torch.cat([self._forward(module, layout, forward, (part,), {}) for part in parts])
        named = dict(zip(self._names, args, strict=False)) | kwargs
        moves = self._role.moves_weights(module)
        occasion = Occasion(self._terms(moves), self._branch(named), layout, self._engine.owner)
        original = Original(functools.partial(forward, *args, **kwargs))
        fast = functools.partial(self._whole, module, args, kwargs, named, original, occasion, refusal)
        if isinstance(self._engine, SplitEngine):
            fast = functools.partial(self._engine.together, fast, original)
        by_regions = (
            functools.partial(self._by_regions, module, original, occasion) if self._regions else None
        )
        try:
            return run_or_fall_back(fast, original, self._counters, by_regions)
        finally:
            self._engine.examiner.after_call(module, lets_go=moves is Moves.REPLACED_EACH_CALL)

    def _whole(
        self,
        module: nn.Module,
        args: Arguments,
        kwargs: Keywords,
        named: Keywords,
        original: Original,
        occasion: Occasion,
        refusal: str | None,
    ) -> Any:
        # First, since a mode would see what follows.
        require_plain_inference(module.parameters() if refusal else ())
        if refusal:
            raise Obstructed(refusal)
        if tensors := self._numbers.as_tensors(named, named.get(self._names[0]) if self._names else None):
            args = tuple(tensors.get(name, value) for name, value in zip(self._names, args, strict=False))
            kwargs = {name: tensors.get(name, value) for name, value in kwargs.items()}
        call = describe_call(
            args, kwargs, self._names, self._role.conditioning, self._role.late, self._role.timestep
        )
        with self._lock():
            self._announce(named.get(self._role.timestep or ""))
            if has_custom_wrapper(module):
                occasion.branch.doubt(occasion.owner)
            leaves_mark = (
                self._regions and self._role.feeds_unet and "overlap_controlnet" not in self._options.disable
            )
            if leaves_mark and call.tensors and call.tensors[0].is_cuda and not caller_is_capturing():
                leave_mark(call.tensors, call.tensors[0].device)
            result = self._engine.run(module, call, original, occasion)
            snapshot = self.snapshot
            self._ran(
                is_whole=True,
                is_frugal=occasion.terms is FRUGAL or bool(snapshot and snapshot.weights.layers),
            )
            return result

    def _by_regions(
        self, module: nn.Module, original: Original, occasion: Occasion, refusal: Refusal
    ) -> tuple[Any, Refusal | None]:
        assert self._regions
        with self._lock():
            self._ran(is_whole=False, is_frugal=occasion.terms is FRUGAL)
            if not self._regions.has_parts(module):
                return None, refusal
            if original.has_run:
                reason = f"{Unsettled.PREFIX} showed that it has to be split: {refusal.reason}"
                return None, Refusal(reason, Unsettled)
            return self._regions.run(module, original, replace(occasion, layout=None), refusal)

    def _ran(self, is_whole: bool, is_frugal: bool) -> None:
        """Release what the other way of running holds, and say which options this way does without."""
        if self._regions is None:
            return
        self._calls_alike = self._calls_alike + 1 if is_whole == self._was_whole else 1
        if is_whole and not self._was_whole:
            self._counters.note("regions", None)
        self._was_whole = is_whole
        if self._calls_alike == _CALLS_BEFORE_A_RELEASE:
            (self._regions if is_whole else self._engine).release()
        frugal = "while its weights are fetched, cast or unpacked at each call"
        if self._options.step_cache > 1 and self._role.is_unet:
            why = frugal if is_frugal else None if is_whole else "while the model is split"
            on = f"step_cache={self._options.step_cache} changes the image"
            self._counters.note("step cache", f"step_cache is off {why}" if why else on, warn=bool(why))
        if self._options.precision == "fp8" and self._role.timestep:
            self._counters.note(
                "no fp8", f"precision='fp8' is off {frugal}" if is_frugal else None, warn=True
            )

    def _terms(self, moves: Moves) -> Terms:
        if moves.is_at_each_call:
            return FRUGAL
        is_split = isinstance(self._engine, SplitEngine)  # A split has to see every op.
        in_loop, is_offloaded = self._role.timestep is not None, moves is Moves.EACH_IMAGE
        # A large decode's graph would hold gigabytes for good, and ranks have to choose alike. An offloaded
        # encoder would never replay one.
        is_vae_half = self._role.is_vae_half
        has_no_graphs = (is_offloaded and not in_loop) or (is_vae_half and is_split)
        return Terms(
            in_loop,
            derived_share=_DERIVED_SHARE_IF_OFFLOADED if is_offloaded else math.inf,
            graphs="never" if has_no_graphs else "if short" if is_vae_half else "always",
            step_cache=self._options.step_cache if self._role.is_unet else 1,
            shares_blocks=in_loop and not self._role.is_unet and not is_split,
        )

    def _branch(self, named: Keywords) -> Branch:
        if self._role.timestep is None:
            return Branch()
        return self._loops.advance(
            sys._getframe(2), named.get(self._names[0]), named.get(self._role.timestep)
        )

    def _is_plain(self, module: nn.Module, batch: Tensor) -> bool:
        """Whether nobody could notice that the batch is run in parts."""
        with self._lock():
            snapshot = self._engine.examiner.snapshot(module)
        try:
            require_plain_inference([batch, *snapshot.weights.tensors])
        except Unsupported:
            return False
        return not (
            snapshot.refusal or snapshot.has_custom_code or snapshot.weights.layers or module.training
        )
