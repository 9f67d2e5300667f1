"""What depends on the weights or the prompt is computed once an image, and kept no longer."""

import gc
import sys
import threading
import weakref
from collections import Counter

import numpy as np
import pytest
import torch

import compilefast
from compilefast.engines.loops import LoopFinder
from compilefast.engines.role import Role
from compilefast.graph.nodes import Stage
from compilefast.guard.arguments import describe_call
from compilefast.runtime.execution import Execution
from compilefast.runtime.loop import Branch
from tests.pipelines.transformers import FAMILIES, distance, latents
from tests.pipelines.twins import TOLERANCE, VISIBLE, image, tiny


@pytest.fixture
def runs(monkeypatch):
    """How often each kept segment was run, by its label."""
    counts, fill = Counter(), Execution._fill

    def counted(self, segment, *args):
        counts[segment.label] += 1
        fill(self, segment, *args)

    monkeypatch.setattr(Execution, "_fill", counted)
    return counts


def of_stage(runs, stage):
    return sorted(count for label, count in runs.items() if label.stage is stage)


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_conditioning_is_computed_once_for_each_prompt_of_an_image(model, device_with_graphs, runs):
    eager, fast = tiny(model, device_with_graphs), compilefast.compile(tiny(model, device_with_graphs))
    latents(fast, model)
    for prompt in ("a tram", "a lighthouse"):
        runs.clear()
        assert distance(latents(fast, model, 5, prompt), latents(eager, model, 5, prompt)) < TOLERANCE
        branches = 2 if model in ("wan", "qwen-image") else 1
        assert 0 < max(of_stage(runs, Stage.CONDITIONING)) <= branches
        assert max(runs.values()) <= branches


def test_an_argument_that_changes_at_each_step_leaves_the_others_hoisted(device_with_graphs, runs):
    def run(pipe):
        def swap_pooled(module, args, kwargs):
            return args, kwargs | {"pooled_projections": kwargs["pooled_projections"] * kwargs["timestep"]}

        call = pipe.transformer

        class Outside:  # not a hook, after which nothing is taken on trust
            def __getattr__(self, name):
                return getattr(call, name)

            def __call__(self, **kwargs):
                return call(**swap_pooled(call, (), kwargs)[1])

        vars(pipe)["transformer"] = Outside()
        return latents(pipe, "flux")

    expected = run(tiny("flux", device_with_graphs))
    assert distance(run(compilefast.compile(tiny("flux", device_with_graphs))), expected) < TOLERANCE
    counts = of_stage(runs, Stage.CONDITIONING)
    assert set(counts) == {1, 4} and counts.count(4) == 1


@pytest.mark.parametrize("write", ["replaced", "in place"])
def test_a_callback_that_changes_the_prompt_is_followed(device_with_graphs, write):
    def callback(pipe, step, timestep, values):
        embeds = values["prompt_embeds"]
        return {"prompt_embeds": -embeds if write == "replaced" else embeds.neg_()} if step == 1 else {}

    def run(pipe):
        inputs = {"callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
        return latents(pipe, "wan", callback_on_step_end=callback, **inputs)

    eager, fast = tiny("wan", device_with_graphs), compilefast.compile(tiny("wan", device_with_graphs))
    assert distance(run(eager), latents(eager, "wan")) > VISIBLE
    assert distance(run(fast), run(eager)) < TOLERANCE


def test_an_uncounted_write_takes_effect_at_the_next_image(device_with_graphs):
    eager, fast = tiny("flux", device_with_graphs), compilefast.compile(tiny("flux", device_with_graphs))
    first = latents(fast, "flux")
    for pipe in (eager, fast):
        pipe.transformer.context_embedder.weight.data.neg_()
        pipe.transformer.transformer_blocks[0].attn.to_q.weight.data.neg_()
    assert distance(latents(eager, "flux"), first) > VISIBLE
    assert distance(latents(fast, "flux"), latents(eager, "flux")) < TOLERANCE


def test_a_hook_on_the_denoiser_may_write_to_its_weights_in_any_way(device_with_graphs):
    def flip(module, args):
        module.down_blocks[0].resnets[0].conv1.weight.data.neg_()

    eager, fast = tiny("sd15", device_with_graphs), compilefast.compile(tiny("sd15", device_with_graphs))
    for pipe in (eager, fast):
        pipe.unet.register_forward_pre_hook(flip)
    assert distance(image(fast), image(eager)) < TOLERANCE
    assert compilefast.stats(fast.unet).fast_calls == 3


class Caller(Role):
    def is_pipeline(self, target):
        return isinstance(target, Pipeline)

    def timesteps_of(self, pipeline):
        return vars(pipeline).get("timesteps")


class Pipeline:
    def __init__(self):
        self.finder = LoopFinder(Caller())

    def __call__(self, body):
        return body(lambda sample, timestep: self.finder.advance(sys._getframe(1), sample, timestep))


def places(branches):
    return [(branch.number, branch.step) for branch in branches]


def test_a_branch_is_a_place_in_the_code_or_a_repeat_within_a_step():
    def two_places(model):
        for _ in range(2):
            yield places([model(torch.ones(1), torch.ones(1))])
            yield places([model(torch.ones(1), torch.ones(1))])

    def tiles(model):
        for timestep in torch.arange(2):
            yield from (places([model(torch.ones(1), timestep)]) for _ in range(2))

    for body in (two_places, tiles):
        assert Pipeline()(lambda model, body=body: list(body(model))) == [
            [(0, 0)],
            [(1, 0)],
            [(0, 1)],
            [(1, 1)],
        ]


@pytest.mark.parametrize("sets_them_again", [False, True])
def test_a_call_that_denoises_twice_has_two_loops(sets_them_again):
    pipe = Pipeline()
    pipe.timesteps = torch.arange(2)

    def twice(model):
        for _ in range(2):
            pipe.timesteps = torch.arange(2) if sets_them_again else pipe.timesteps
            yield from (model(None, t * 1 if sets_them_again else t).step for t in pipe.timesteps)

    assert pipe(lambda model: list(twice(model))) == [0, 1, 0, 1]


def test_another_tensor_on_the_same_memory_is_other_conditioning():
    memory, branch = np.zeros(3), Branch()
    calls = [describe_call((torch.from_numpy(memory),), {}, ["prompt"], ["prompt"]) for _ in range(2)]
    first, again, other = (branch.mark_conditioning(call) for call in (calls[0], *calls))
    assert first == again != other


def test_a_loop_is_its_own_threads_and_goes_with_its_call():
    pipe, seen = Pipeline(), []

    def inner():
        seen.append(pipe(lambda model: model(None, None)).step)

    def failing(model):
        for _ in range(2):
            branch = model(None, None)
            seen.append(weakref.ref(branch))
            thread = threading.Thread(target=inner)
            thread.start()
            thread.join()
        assert branch.step == 1
        raise KeyError

    with pytest.raises(KeyError):
        pipe(failing)
    gc.collect()
    assert [each() if callable(each) else each for each in seen] == [None, 0, None, 0]


def test_without_a_pipeline_only_a_later_timestep_continues_a_loop():
    finder, timesteps = LoopFinder(Role()), torch.arange(3)
    given = [timesteps[0], timesteps[1], timesteps[1], timesteps[2], timesteps[0], 7, 8]
    assert [finder.advance(None, None, each).step for each in given] == [0, 1, 0, 1, 0, 0, 0]
