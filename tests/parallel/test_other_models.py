"""Models that no split was written for: each is either split exactly, or refused with the reason."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import compilefast
from compilefast import Parallel
from compilefast.errors import ParallelError
from compilefast.parallel.mesh import current_mesh
from tests.conformance.inputs import Draw
from tests.conformance.models import controls, image_transformers, unets, video_transformers
from tests.conformance.test_models import drawn, prepared
from tests.parallel.pipelines import distance
from tests.parallel.ranks import on_ranks

pytestmark = pytest.mark.exhaustive

FAMILIES = {"images": image_transformers, "videos": video_transformers, "unets": unets, "controls": controls}
ROUND_TO_BF16 = {"Kandinsky5Transformer3DModel"}  # in the middle of a call in fp32


@torch.no_grad()
def verdicts(rank, family, parallel):
    found = {}
    for case in FAMILIES[family].CASES:
        model, (args, kwargs) = prepared(case, "cpu"), drawn(case, Draw(), 0, "cpu")
        if case.falls_back or case.method != "__call__":
            continue
        expected = tree_leaves(model(*args, **kwargs))
        compilefast.compile(model, parallel=parallel)
        current_mesh().traffic.clear()
        try:
            for _ in range(2):
                args, kwargs = drawn(case, Draw(), 0, "cpu")
                result = tree_leaves(model(*args, **kwargs))
                rounding = 1e-3 if case.name in ROUND_TO_BF16 else 2e-5
                assert max(map(distance, result, expected)) < rounding, case.name
        except ParallelError as error:
            found[case.name] = str(error)
        else:
            found[case.name] = "split" if current_mesh().traffic else "not replayed whole"
    return found


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("split", ["guidance", "sequence", "patches"])
def test_exact_or_refused(family, split):
    first, second = on_ranks(2, verdicts, family, Parallel(**{split: 2}))
    assert first == second
    assert all(v in ("split", "not replayed whole") or "cannot be split" in v for v in first.values())
