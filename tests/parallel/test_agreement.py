"""Whatever happens to one rank, the others follow, and none waits for ever."""

import os
import time
from contextlib import nullcontext

import pytest
import torch

import compilefast
from compilefast import Parallel
from compilefast.errors import FallbackError, ParallelError
from compilefast.parallel.wire import Wire
from compilefast.pipelines.reports import component_reports
from compilefast.runtime import runner
from compilefast.runtime.execution import Execution
from tests.parallel.models import Attention, drawn
from tests.parallel.pipelines import image, tiny
from tests.parallel.ranks import DIED, on_ranks

pytestmark = pytest.mark.slow

INPUTS = drawn(0, (2, 11, 8), (2, 3, 8))


def split(model=None, **options):
    return compilefast.compile(model or Attention(), **{"parallel": "auto", "trust": [Attention]} | options)


@torch.no_grad()
def is_fast(model):
    """It has to be right either way."""
    before = compilefast.stats(model).fast_calls
    torch.testing.assert_close(model(*INPUTS), Attention()(*INPUTS))
    return compilefast.stats(model).fast_calls > before


def fail_in_second_exchange(patch, fail):
    trade, calls = Wire.trade, []
    patch.setattr(Wire, "trade", lambda *args: fail() if calls.append(0) or len(calls) == 2 else trade(*args))


def raising(error):
    def fail(*_):
        raise error

    return fail


@torch.no_grad()
def mistakes(rank):
    with pytest.raises(ValueError, match="takes 4 ranks, not 3"):
        split(parallel=Parallel(sequence=4))
    with pytest.raises(ParallelError, match="the option max_graphs: rank 0 has 4, rank 2 has 5"):
        split(max_graphs=4 + rank // 2)
    with pytest.raises(ParallelError, match="the op cumsum is not known to keep tokens apart"):
        split(Attention(then="cumsum"))(*INPUTS)
    with pytest.raises(ParallelError, match="patches=3: it has nothing that works on rows"):
        split(parallel=Parallel(patches=3))(*INPUTS)
    with pytest.raises(ParallelError, match="differ in their weights"):
        split(Attention(heads=5 + rank))(*INPUTS)
    model = split()
    with pytest.raises(
        ParallelError, match=r"differ in text: rank 0 has .*\(2, 3, 8\).*rank 1 has .*\(2, 2, 8\)"
    ):
        model(INPUTS[0], INPUTS[1][:, : 3 - rank])
    assert is_fast(model)
    with model.q.register_forward_hook(raising(KeyError("mine"))) if rank == 1 else nullcontext():  # noqa: SIM117
        with pytest.raises(KeyError) if rank == 1 else nullcontext():
            assert not is_fast(model)
    return is_fast(model)


def test_mistakes_are_errors_on_every_rank_and_leave_it_usable():
    assert on_ranks(3, mistakes) == [True] * 3


def two_calls_a_step(rank):
    pipe = compilefast.compile(tiny("wan"), parallel=Parallel(guidance=2))
    with pytest.raises(ParallelError) as raised:
        image(pipe, "wan")
    return str(raised.value)


def test_guidance_says_why_it_cannot_split_a_pipeline():
    assert all("a call of its own for each prompt" in message for message in on_ranks(2, two_calls_a_step))


def troubles(rank):
    model, verdicts = split(), []
    with model.q.register_forward_hook(lambda *_: None) if rank == 2 else nullcontext():
        verdicts.append(is_fast(model))
    assert any(note.startswith("every rank computes all") for note in component_reports(model)[0].notes)
    verdicts.append(is_fast(model))
    for error in (torch.OutOfMemoryError("full"), RuntimeError("a kernel failed")):
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                fail_in_second_exchange(patch, raising(error))
            verdicts.append(is_fast(model))
        verdicts.append(is_fast(model))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        if rank == 1:
            fail_in_second_exchange(patch, raising(TimeoutError("the caller's alarm")))
        with pytest.raises(TimeoutError if rank == 1 else ParallelError, match="the caller's alarm"):
            model(*INPUTS)
    verdicts.append(is_fast(model))
    strict = split(strict=True)
    with torch.set_grad_enabled(rank == 0), pytest.raises(FallbackError, match="gradients are needed"):
        strict(*INPUTS)
    return verdicts, " ".join(compilefast.stats(model).fallbacks)


def test_a_rank_that_falls_back_or_runs_out_of_memory_takes_the_others_with_it():
    outcomes = on_ranks(3, troubles)
    assert [verdicts for verdicts, _ in outcomes] == [[False, True, False, True, False, True, True]] * 3
    for cause in (
        "custom Python code",
        "(on rank 2)",
        "rank 1 ran out of memory",
        "a kernel failed (on rank 1)",
    ):
        assert cause in outcomes[0][1]


def with_mock_graphs(rank):
    replays, failures, shortages, wires, in_use = [], [], [], [], Wire.in_use

    class MockExecution(Execution):
        def __init__(self, *args):
            super().__init__(*args)
            self.wants_capture = True

        def run(self, *args):
            self.latest = args
            if shortages and shortages.pop():
                raise torch.OutOfMemoryError("before the step is launched")
            replays.append(bool(graphs := self.graphs))
            self.graphs = {}
            outputs, self.graphs = super().run(*args), graphs
            return outputs

        def replay_last_segment(self):
            with wires[-1].in_use():
                self.run(*self.latest)

    def capture(self, execution, *_):
        execution.graphs, execution.wants_capture = {} if failures else {"step": None}, False

    runner.Execution, runner.Runner._capture = MockExecution, capture
    Wire.in_use = lambda wire: wires.append(wire) or in_use(wire)
    model = split()
    assert is_fast(model) and is_fast(model)
    shortages.append(rank == 1)
    assert not is_fast(model)
    for fails in (False, True):
        if rank == 1:  # as when it makes room for another model
            (user,) = compilefast.parallel.mesh.current_mesh().users
            user.release()
            failures += [True] * fails
        assert is_fast(model) and is_fast(model)
    return replays


def test_cuda_graphs_are_replayed_by_all_ranks_or_by_none():
    assert on_ranks(2, with_mock_graphs) == [[False, True, True, False, True, False, False]] * 2


def without_rank_1(rank, how):
    model = split()
    assert is_fast(model)
    if rank == 1:
        leave = (lambda: os._exit(1)) if how == "dies" else lambda: (time.sleep(4), os._exit(1))
        fail_in_second_exchange(pytest.MonkeyPatch(), leave)
    started = time.monotonic()
    for _ in range(2):
        with pytest.raises(ParallelError, match="lost touch"):
            is_fast(model)
    return time.monotonic() - started


def test_a_rank_that_dies_ends_the_others():
    first, second, third = on_ranks(3, without_rank_1, "dies", timeout=60)
    assert second is DIED
    assert max(first, third) < 30


@pytest.mark.exhaustive
def test_a_rank_that_stalls_ends_the_others_within_the_groups_timeout():
    first, _, third = on_ranks(3, without_rank_1, "stalls", timeout=2)
    assert max(first, third) < 3.5
