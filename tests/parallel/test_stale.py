"""`stale_after`, against the algorithm written out for one process and whole maps."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import compilefast
from compilefast import Parallel
from tests.parallel.pipelines import distance, image, tiny
from tests.parallel.ranks import on_ranks

pytestmark = pytest.mark.slow


class DisplacedPatches(TorchFunctionMode):
    """Each patch sees itself as it is, and the others as they were a step ago."""

    def __init__(self, patches, exact_steps):
        super().__init__()
        self.patches, self.exact_steps = patches, exact_steps
        self.step, self.now, self.negative_variances = -1, [], 0

    def next_step(self):
        self.step, self.before, self.now = self.step + 1, self.now, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_self_attention = function is F.scaled_dot_product_attention and args[0].shape == args[1].shape
        if function not in (F.conv2d, F.group_norm) and not is_self_attention:
            return function(*args, **kwargs)
        self.now.append(args)
        if self.step < self.exact_steps or len(self.now) == 1:  # every rank has all of the latents
            return function(*args, **kwargs)
        old, results = self.before[len(self.now) - 1], []
        for patch in range(self.patches):
            if function is F.group_norm:
                results.append(self.norm(patch, old[0], *args, **kwargs))
            else:
                mixed = (1, 2) if is_self_attention else (0,)
                seen = [self.seen(patch, old[i], x) if i in mixed else x for i, x in enumerate(args)]
                results.append(function(*seen, **kwargs).chunk(self.patches, 2)[patch])
        return torch.cat(results, 2)

    def seen(self, patch, old, new):
        parts = list(old.chunk(self.patches, 2))
        parts[patch] = new.chunk(self.patches, 2)[patch]
        return torch.cat(parts, 2)

    def norm(self, patch, old, new, groups, weight, bias, eps):
        def moments(x):
            by_group = x.reshape(len(x), groups, -1)
            return torch.stack([by_group.mean(2, keepdim=True), by_group.square().mean(2, keepdim=True)])

        own = new.chunk(self.patches, 2)[patch]
        mean, square = moments(old) + moments(own) - moments(old.chunk(self.patches, 2)[patch])
        variance, (own_mean, own_square) = square - mean**2, moments(own)
        self.negative_variances += int((variance < 0).sum())
        variance = torch.where(variance < 0, own_square - own_mean**2, variance)
        normal = (own.reshape(len(own), groups, -1) - mean) / (variance + eps).sqrt()
        return normal.reshape(own.shape) * weight[:, None, None] + bias[:, None, None]


@torch.no_grad()
def two_loops(rank, parallel, device):
    unet, found, expected, exact = tiny("sd15", device, torch.float64).unet, [], [], []
    torch.manual_seed(0)
    prompt = torch.randn(2, 7, unet.config.cross_attention_dim, dtype=torch.float64)
    loops = torch.randn(2, 4, 2, 4, 4 * parallel.patches, 4, dtype=torch.float64)
    loops[:, 2, :, :, :4] *= 30  # at the next step, the first patch's variance falls by more than all have
    prompt, loops, negative_variances = prompt.to(device), loops.to(device), 0
    for samples in loops:
        with DisplacedPatches(parallel.patches, parallel.stale_after) as plain:
            for sample, timestep in zip(samples, torch.arange(4, device=device), strict=True):
                plain.next_step()
                expected.append(unet(sample, timestep, prompt).sample)
        negative_variances += plain.negative_variances
        exact += [
            unet(sample, t, prompt).sample
            for sample, t in zip(samples, torch.arange(4, device=device), strict=True)
        ]
    compilefast.compile(unet, parallel=parallel, strict=True)
    for samples in loops + rank:
        found += [
            unet(sample, t, prompt).sample
            for sample, t in zip(samples, torch.arange(4, device=device), strict=True)
        ]
    errors, effects = list(map(distance, found, expected)), list(map(distance, found, exact))
    return errors, effects, negative_variances, compilefast.stats(unet)


@pytest.mark.parametrize(
    "parallel",
    [
        Parallel(patches=3, stale_after=2),
        pytest.param(Parallel(guidance=2, patches=2, stale_after=1), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_stale_steps_follow_the_algorithm_and_each_loop_starts_exact(parallel, device):
    outcomes = on_ranks(parallel.ranks, two_loops, parallel, device, device=device)
    for errors, effects, negative_variances, stats in outcomes:
        assert max(errors) < 1e-9
        assert [effect > 1e-9 for effect in effects] == 2 * [
            step >= parallel.stale_after for step in range(4)
        ]
        assert negative_variances
        assert (stats.compiles, stats.captures) == (1, 2 if device == "cuda" else 0)


def around_an_abandoned_image(rank):
    def abandon(pipe, step, timestep, tensors):
        if step == 2:
            raise KeyError("enough")
        return tensors

    pipe = tiny("sdxl")
    exact = image(pipe, "sdxl", steps=4)
    compilefast.compile(pipe, parallel=Parallel(patches=2, stale_after=1), strict=True)
    first = image(pipe, "sdxl", seed=rank, steps=4)
    with pytest.raises(KeyError):
        image(pipe, "sdxl", seed=9, steps=4, prompt="another", extra={"callback_on_step_end": abandon})
    return torch.equal(first, image(pipe, "sdxl", seed=rank, steps=4)), distance(first, exact)


@pytest.mark.exhaustive
def test_nothing_stale_survives_an_image():
    for is_same, effect in on_ranks(2, around_an_abandoned_image):
        assert is_same
        assert effect > 1e-3
