"""One reading of the modulation's weights serves many steps, and never a step that it was not made for."""

import pytest

import compilefast
from compilefast.graph.stages import Depth
from compilefast.passes import batch_modulation
from compilefast.runtime import table
from compilefast.runtime.execution import Execution
from tests.pipelines.transformers import FAMILIES, deepened, distance, latents
from tests.pipelines.twins import TOLERANCE, VISIBLE, tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def plain_runs(monkeypatch):
    """The steps that computed their own modulation. Tiny models count as worth a table."""
    found, launch = [], Execution._launch

    def counted(self, tensors, segment):
        found.extend([segment] if segment.label.depth is Depth.TABLED else [])
        return launch(self, tensors, segment)

    monkeypatch.setattr(Execution, "_launch", counted)
    monkeypatch.setattr(batch_modulation, "FEWEST_BYTES", 1)
    return found


@pytest.mark.parametrize("model", FAMILIES)
def test_every_step_finds_its_row(model, device_with_graphs, plain_runs, monkeypatch):
    monkeypatch.setattr(table, "_MOST_STEPS", 4)  # so that it takes two tables
    eager, fast = deepened(model, device_with_graphs, 3), deepened(model, device_with_graphs, 3)
    latents(compilefast.compile(fast), model, 1)
    plain_runs.clear()
    assert distance(latents(fast, model, 8, "a tram"), latents(eager, model, 8, "a tram")) < TOLERANCE
    assert compilefast.stats(fast).rewrites["batch_modulation"] and not plain_runs


def test_a_pipeline_with_timesteps_of_its_own_computes_each_step(plain_runs, monkeypatch):
    monkeypatch.setattr(table, "_FORMS", [lambda t, dtype: (t / 1000).square().to(dtype)])  # right at first
    assert (
        distance(latents(compilefast.compile(tiny("flux")), "flux", 5), latents(tiny("flux"), "flux", 5))
        < TOLERANCE
    )
    assert len(plain_runs) == 4


def test_a_change_of_the_weights_ends_the_table(plain_runs):
    def callback(pipe, step, timestep, values):
        pipe.transformer.transformer_blocks[0].norm1.linear.weight.mul_(-1 if step == 1 else 1)
        return {}

    expected = latents(tiny("flux"), "flux", 5, callback_on_step_end=callback)
    assert distance(expected, latents(tiny("flux"), "flux", 5)) > VISIBLE
    assert (
        distance(
            latents(compilefast.compile(tiny("flux")), "flux", 5, callback_on_step_end=callback), expected
        )
        < TOLERANCE
    )
    assert len(plain_runs) == 4


def test_a_small_model_is_left_alone():
    pipe = compilefast.compile(tiny("flux"))
    latents(pipe, "flux")
    assert "batch_modulation" not in compilefast.stats(pipe).rewrites
