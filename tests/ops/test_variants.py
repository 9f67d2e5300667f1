"""How many kernels a first image compiles. The docs give these counts."""

import pytest

pytest.importorskip("triton")

from compilefast.ops import dispatch
from tests.ops import models
from tests.ops.offline import variants_for

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("architecture", "model", "count"),
    [(90, "sd15", 34), (90, "sdxl", 31), (89, "sd15", 25), (89, "sdxl", 22)],
)
def test_the_first_image_compiles_so_many_and_other_sizes_none(architecture, model, count):
    with variants_for(architecture) as first, dispatch.launches_diverted(print):
        models.run_image(model)
    assert len(first) == count
    with variants_for(architecture) as later:
        for side in (256, 512, 840, 1024):
            models.run_image(model, side)
    assert later and later <= first
