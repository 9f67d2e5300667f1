"""A compiled pipeline gives its eager twin's output, and accounts for every module that it holds."""

import inspect

import numpy as np
import pytest
from PIL import Image

import compilefast
from compilefast.api import component_reports
from tests.conformance.building import make, modules_of, moved
from tests.conformance.contract import (
    assert_honest,
    assert_speed,
    assert_telling,
    from_seed,
    parameter_record,
)
from tests.conformance.likeness import OURS, differences
from tests.conformance.pipelines import with_transformers, with_unets
from tests.conformance.pipelines.parts import PROMPTS
from tests.conformance.tiers import tiered

every_pipeline = pytest.mark.parametrize("case", tiered(with_unets.CASES + with_transformers.CASES))


def pipeline(case, device):
    pipe = make(case.pipeline, device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def request(pipe, case, number):
    """Each number has its own prompt, pictures and noise."""
    height, width = case.size or (None, None)
    prompt = None if "prompt_embeds" in case.settings else PROMPTS[number]
    offered = {"prompt": prompt, "height": height, "width": width}
    accepted = inspect.signature(pipe.__call__).parameters
    arguments = {name: value for name, value in offered.items() if value and name in accepted}
    nets = getattr(getattr(pipe, "controlnet", None), "nets", None)
    random = np.random.default_rng(number)
    for name in case.pictures:
        picture = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
        arguments[name] = [picture] * len(nets) if nets else picture
    arguments |= moved(case.settings, pipe.device)
    return from_seed(number, pipe, **arguments, num_inference_steps=4, output_type="np")


def our_attributes(pipe):
    layers = [layer for module in modules_of(pipe).values() for layer in module.modules()]
    holders = [pipe, *vars(pipe).values(), *layers]
    return [name for holder in holders for name in getattr(holder, "__dict__", ()) if name.startswith(OURS)]


@every_pipeline
def test_pipeline_is_like_its_eager_twin(case, device, monkeypatch):
    # Or a transposed convolution gives other bits at each run.
    monkeypatch.setattr("torch.backends.cudnn.deterministic", True)
    eager, fast = pipeline(case, device), pipeline(case, device)
    parameters = {name: parameter_record(module) for name, module in modules_of(fast).items()}
    compilefast.compile(fast)

    expected = [request(eager, case, number) for number in (0, 1)]
    assert_telling(expected[0][0], expected[1][0])
    for number in (0, 1):
        assert not differences(request(fast, case, number), expected[number]), f"request {number}"
    assert not differences(modules_of(fast), modules_of(eager))
    after = {name: parameter_record(module) for name, module in modules_of(fast).items()}
    assert not differences(after, parameters, tolerance=0)

    stats = compilefast.stats(fast)
    assert_honest(stats)
    assert stats.components.keys() >= modules_of(fast).keys()
    for name in case.denoisers:
        denoiser = stats.components[name]
        if case.falls_back:
            assert any(case.falls_back in reason for reason in denoiser.fallbacks), denoiser
        else:
            assert denoiser.fast_calls > 0, denoiser

    compilefast.restore(fast)
    assert not our_attributes(fast)
    # Not the twin's first image: a scheduler may move its tables to the GPU, and then rounds otherwise.
    assert not differences(request(fast, case, 0), request(eager, case, 0), tolerance=0)


@every_pipeline
def test_warmup_leaves_nothing_to_record(case, device):
    pipe = compilefast.compile(pipeline(case, device))
    compilefast.warmup(pipe, sizes=case.size and [case.size], **moved(case.settings, device))
    before = compilefast.stats(pipe)
    request(pipe, case, 0)
    after = compilefast.stats(pipe)

    for name, component in after.components.items():
        assert component.compiles == before.components[name].compiles, component_reports(pipe)
    for name in case.denoisers:
        assert_speed(before.components[name], after.components[name], case.falls_back)
