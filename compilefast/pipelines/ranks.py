"""What `compile` does for `parallel`: meet the other ranks, and say which components are split."""

from dataclasses import replace
from typing import Any

import torch

from compilefast.options import Options
from compilefast.parallel.agreement import Agreement
from compilefast.parallel.degrees import Parallel
from compilefast.parallel.mesh import current_mesh, will_start_group
from compilefast.pipelines.components import Part
from compilefast.pipelines.roles import role_of


def join_ranks(target: Any, parts: list[Part], options: Options) -> None:
    if options.parallel is None:
        return
    picks_device, mesh = will_start_group(), current_mesh()
    if mesh:  # first, so that an error below is every rank's
        named = vars(options) | {"trust": [each.__qualname__ for each in options.trust]}
        with mesh.lock():
            Agreement(mesh).vote({f"the option {name}": repr(value) for name, value in named.items()})
    ranks = mesh.ranks if mesh else 1
    if isinstance(options.parallel, Parallel) and options.parallel.ranks != ranks:
        wanted = options.parallel.ranks
        raise ValueError(
            f"{options.parallel!r} takes {wanted} ranks, not {ranks}: start it with "
            f"torchrun --nproc-per-node {wanted}, or pass parallel='auto'"
        )
    if picks_device:
        _move_to_own_gpu(target, parts)


def options_for(part: Part, options: Options, came_with_pipeline: bool) -> Options:
    """Denoisers and a VAE's decoder are split, and so is a lone model. Every rank runs all of the rest."""
    role = role_of(part)
    is_split = part.path != "encoder" if role.is_vae_half else role.timestep or not came_with_pipeline
    return options if is_split or not options.parallel else replace(options, parallel=None)


def _move_to_own_gpu(target: Any, parts: list[Part]) -> None:
    """Before there was a process group, "cuda" meant the first GPU on every rank."""
    devices = {weight.device for part in parts for weight in part.module.parameters()}
    if devices == {torch.device("cuda", 0)} and torch.cuda.current_device() != 0:
        target.to(torch.device("cuda", torch.cuda.current_device()))
        torch.cuda.empty_cache()
