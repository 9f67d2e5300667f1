"""A compiled pipeline beside an eager twin. Whatever is done to one is done to both."""

import copy
import functools

import torch

import compilefast
from compilefast.bench.models import build, call_kwargs

# fp32 rounding stays near 1e-5 over these few steps, and each change under test moves far more.
TOLERANCE = 2e-4
VISIBLE = 10 * TOLERANCE


@functools.cache
def _built(model):
    return build(model, tiny=True)


def tiny(model, device="cpu"):
    return copy.deepcopy(_built(model)).to(device)


def image(pipe, model="sd15", **changes):
    arguments = call_kwargs(
        model, tiny=True, steps=3, **{k: changes[k] for k in ("height", "width") if k in changes}
    )
    return pipe(**arguments | {"output_type": "pt"} | changes).images


def distance(first, second):
    return (first.float() - second.float()).abs().max().item()


class Twins:
    def __init__(self, model, device, convert=lambda pipe: pipe, **options):
        self.model, self.device = model, torch.device(device)
        self.is_fused = options.get("engine", "fused") == "fused"
        self.eager = convert(tiny(model, device))
        self.fast = compilefast.compile(convert(tiny(model, device)), **options)

    @property
    def stats(self):
        return compilefast.stats(self.fast)

    def apply(self, change):
        for pipe in (self.eager, self.fast):
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.manual_seed(1)
                change(pipe)

    def check(self, falls_back=None, run=image, **changes):
        """Both give the same image, by the fast path or else for the given reason. Returns eager's."""
        before = self.stats
        expected = run(self.eager, self.model, **changes)
        assert distance(run(self.fast, self.model, **changes), expected) < TOLERANCE
        after = self.stats
        reasons = [
            reason for reason, calls in after.fallbacks.items() if calls > before.fallbacks.get(reason, 0)
        ]
        if falls_back:
            assert reasons and all(falls_back in reason for reason in reasons), reasons
        elif self.is_fused:
            assert not reasons
            assert after.fast_calls - before.fast_calls == after.calls - before.calls > 0
        return expected

    def check_changes(self, *changes, undo=None, falls_back=None, **arguments):
        """Each change moves the image and is followed; `undo` leads back to the first image."""
        first = previous = self.check(**arguments)
        for change in changes:
            if isinstance(change, dict):
                current = self.check(falls_back, **arguments | change)
            else:
                self.apply(change)
                current = self.check(falls_back, **arguments)
            assert current.shape != previous.shape or distance(current, previous) > VISIBLE
            previous = current
        if undo:
            self.apply(undo)
        assert distance(self.check(**arguments), first) < TOLERANCE

    def check_same(self, change, falls_back=None, **arguments):
        """The change is meant to leave the image as it is, and does."""
        first = self.check(**arguments)
        self.apply(change)
        assert distance(self.check(falls_back, **arguments), first) < TOLERANCE
