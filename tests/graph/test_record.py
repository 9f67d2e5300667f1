import numpy as np
import pytest
import torch
import torch.nn.functional as F

from compilefast.errors import Unsupported
from compilefast.graph.record import record
from tests.passes.helpers import compiled, randn

OUTSIDE = torch.nn.Parameter(torch.ones(4), requires_grad=False)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda w, x: x * x.sum().item(), "read on the host"),
        (lambda w, x: x + 1 if (x * w).sum() > 0 else x - 1, "read on the host"),
        (lambda w, x: x * x.tolist()[0][0], "read on the host"),
        (lambda w, x: x * float(np.asarray(x).sum()), "read on the host"),
        (lambda w, x: x * torch.tensor([x[0, 0]]), "read on the host"),
        (lambda w, x: x * w.data_ptr(), "read on the host"),
        (lambda w, x: x[x > 0], "depends on tensor values"),
        (lambda w, x: torch.where(x > 0), "depends on tensor values"),
        (lambda w, x: x + torch.randn_like(x), "random numbers"),
        (lambda w, x: F.dropout(x, 0.5, training=True), "random numbers"),
        (lambda w, x: x + OUTSIDE, "neither an argument nor a weight"),
        (lambda w, x: x.view(torch.int32), "as other numbers"),
        (lambda w, x: x + w.mul_(2), "written to"),
        (lambda w, x: F.batch_norm(x, w, w, training=True), "training mode"),
        (lambda w, x: (x + 1).as_strided((2,), (2,)), "memory layout"),
        (lambda w, x: (x + 1, lambda: x), "the result holds"),
    ],
)
def test_refusals_leave_no_trace(function, reason):
    weight, x = torch.rand(4), torch.rand(2, 4)
    before = weight.clone(), x.clone(), torch.get_rng_state()
    with pytest.raises(Unsupported, match=reason):
        record(lambda x: function(weight, x), [weight], [x])
    torch.testing.assert_close((weight, x, torch.get_rng_state()), before, rtol=0, atol=0)


def test_a_whole_number_read_on_the_host_becomes_a_condition():
    mask = torch.tensor([1, 1, 0])
    recording = record(lambda mask: mask[: int(mask.sum())] * 2, [], [mask])
    (holds,) = recording.conditions
    assert holds([torch.tensor([0, 1, 1])]) and not holds([torch.tensor([1, 1, 1])])


def test_a_tensor_from_elsewhere_counts_while_it_lives():
    cache = [torch.ones(4)]
    recording = record(lambda x: x + cache[0], [], [torch.rand(4)])
    (holds,) = recording.conditions
    assert holds([])
    cache[0] = torch.zeros(4)
    assert not holds([])


def test_a_write_shows_through_every_view_but_not_in_earlier_results():
    def function(x):
        y = x * 2
        before, row, (left, right) = y + 1, y[0], y.t().chunk(2)
        left.zero_()
        y[1, 2:] = 0.5
        right.add_(row.sum())
        return before, row * 1, y + 0

    assert compiled(function, [], randn((3, 4))).stages.step_ops["updated"] == 3


def test_one_tensor_passed_twice_is_two_inputs():
    (x,) = randn((3, 4))
    assert compiled(lambda a, b: a - 2 * b, [], [x, x]).stages.step_ops == {"mul": 1, "sub": 1}


def test_constants_are_folded_and_may_be_read():
    def function(x):
        table = torch.arange(4).exp() * torch.tensor([1.0, 2, 3, 4])
        return x * table if table.sum() > 0 else x

    assert compiled(function, [], randn((3, 4))).stages.step_ops == {"mul": 1}
