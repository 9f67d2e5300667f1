"""The default engine: record the call, rewrite it with fused ops, replay it from a CUDA graph."""

import functools
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from compilefast.components import Role, xformers_read_as_attention
from compilefast.counters import Counters
from compilefast.engines.watch import Watch
from compilefast.errors import Unsupported
from compilefast.graph.record import Recording, record
from compilefast.options import Options
from compilefast.runtime.call import Call, require_plain_inference
from compilefast.runtime.guard import Snapshot
from compilefast.runtime.overlap import leave_mark
from compilefast.runtime.runner import Runner
from compilefast.runtime.weights import Weights
from compilefast.torch_internals import call_original


class FusedEngine:
    def __init__(self, role: Role, options: Options, counters: Counters) -> None:
        self._watch = Watch(channels_last="channels_last" not in options.disable)
        self._leaves_marks = role.feeds_unet and "overlap_controlnet" not in options.disable
        self._runner = Runner(
            options,
            counters,
            in_loop=role.timestep is not None,
            # A VAE's kernels outlast their launches, and a graph would hold its gigabytes for good.
            use_graphs=not role.is_vae_half,
            output_layout=role.output_layout,
        )

    def run(self, module: nn.Module, call: Call, timestep: Any) -> Any:
        if self._leaves_marks and any(tensor.is_cuda for tensor in call.tensors):
            leave_mark(call.tensors)
        # The GPU may be idle until this launch, so the guard runs behind it.
        latest = self._watch.latest
        if (
            latest
            and not torch.is_grad_enabled()
            and self._runner.can_replay(latest.structure, latest.weights, call)
        ):
            result = self._run(module, latest, call, timestep)
            # Within a loop, a weight that changed its form in place has also changed its version.
            if latest.has_same_objects(module) and (
                self._runner.reused_weights or latest.weights.have_their_form()
            ):
                return result
        return self._run(module, self._watch.current(module), call, timestep)

    def release(self) -> None:
        """All its memory goes with the last reference."""

    def _run(self, module: nn.Module, snapshot: Snapshot, call: Call, timestep: Any) -> Any:
        require_plain_inference(chain(snapshot.weights.tensors, call.tensors))
        recorder = functools.partial(self._record, module, snapshot, call)
        return self._runner.run(recorder, snapshot.structure, snapshot.weights, call, timestep)

    def _record(self, module: nn.Module, before: Snapshot, call: Call) -> tuple[Recording, bytes, Weights]:
        def forward(*tensors: Tensor) -> Any:
            args, kwargs = call.with_tensors(tensors)
            return call_original(module, *args, **kwargs)

        # A replay changes nothing in the module, so it stands only for a call that changed nothing.
        # A first call may: transformers installs hooks then, and a LoRA scale of 0 resets the adapters'.
        for _ in range(2):
            with xformers_read_as_attention(module, before.classes):
                recording = record(forward, before.weights.tensors, call.tensors)
            after = self._watch.current(module)
            if after.structure == before.structure:
                return recording, after.structure, after.weights
            before = after
        raise Unsupported("each call changes the module's own attributes")
