"""The caller cannot tell a compiled model from its eager twin."""

import pytest
import torch

import compilefast
from tests.conformance.building import make, moved
from tests.conformance.contract import (
    assert_honest,
    assert_speed,
    assert_telling,
    from_seed,
    parameter_record,
)
from tests.conformance.inputs import Draw
from tests.conformance.likeness import differences
from tests.conformance.models import (
    autoencoders,
    controls,
    encoders,
    image_transformers,
    unets,
    video_transformers,
)
from tests.conformance.tiers import tiered

FAMILIES = image_transformers, video_transformers, unets, controls, autoencoders, encoders
USUAL, OTHER = Draw(), Draw(side=6, scale=0.5, padding=1)
# A first call may fill a cache and the second be recorded. The third then meets a mask unlike theirs.
CALLS = USUAL, USUAL, Draw(padding=2), OTHER, OTHER, USUAL, USUAL


def prepared(case, device):
    model = make(case.model, device)
    if case.prepare:
        case.prepare(model)
    return model


def drawn(case, draw, seed, device):
    torch.manual_seed(seed)
    return moved(case.arguments(draw), device)


def outcome(model, case, arguments):
    args, kwargs = arguments
    result, generators = from_seed(0, getattr(model, case.method), *args, **kwargs)
    return {"result": result, "arguments": arguments, "generators": generators}


@pytest.mark.parametrize("case", tiered(case for family in FAMILIES for case in family.CASES))
def test_model_is_like_its_eager_twin(case, device):
    eager, fast = prepared(case, device), prepared(case, device)
    parameters = parameter_record(fast)
    compilefast.compile(fast)

    actual, expected = [], []
    for index, draw in enumerate(CALLS):
        before = compilefast.stats(fast)
        expected.append(outcome(eager, case, drawn(case, draw, index, device)))
        actual.append(outcome(fast, case, drawn(case, draw, index, device)))
        assert not differences(actual[-1], expected[-1]), f"call {index}"
        assert not differences(fast, eager), f"state after call {index}"

    assert_telling(expected[-1]["result"], expected[-2]["result"])
    assert not differences(actual, expected), "a later call wrote to what an earlier one took or gave"
    assert not differences(parameter_record(fast), parameters, tolerance=0)
    assert_honest(compilefast.stats(fast))
    assert_speed(before, compilefast.stats(fast), case.falls_back)
