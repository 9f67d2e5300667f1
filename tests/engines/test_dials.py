"""Whatever a module does with a scale, a later call with another scale gives eager's result."""

import math

import pytest
import torch

from compilefast.engines.dials import Dials
from compilefast.graph.record import record
from compilefast.runtime.scales import Scale, Scales, filled_with

FREE = {
    "on the right": lambda x, s: x * s,
    "on the left": lambda x, s: s * x,
    "by name": lambda x, s: torch.mul(x, s),
    "skipped at zero": lambda x, s: x if s == 0 else x * s,
    "asked for its type": lambda x, s: x * s if isinstance(s, float) else x,
}
PINNED = {
    "added": lambda x, s: x + s,
    "divided by": lambda x, s: x / s,
    "squared": lambda x, s: x * s**2,
    "times a number": lambda x, s: x * (2 * s),
    "in place": lambda x, s: x.clone().mul_(s),
    "as alpha": lambda x, s: torch.add(x, x, alpha=s),
    "compared": lambda x, s: x * s if s > 0.4 else x,
    "not one": lambda x, s: x * s if s != 1 else x,
    "as a truth": lambda x, s: x * s if s else x,
    "by math": lambda x, s: x * math.sqrt(s),
    "by a method": lambda x, s: x * s.real,
    "times whole numbers": lambda x, s: x.long() * s,
    "times float64": lambda x, s: x.double() * s,
    "times one half-precision number": lambda x, s: x.sum().half() * s,
}


@pytest.mark.parametrize("name", FREE | PINNED)
def test_a_dial_gives_the_numbers_result_and_pins_unless_it_only_multiplies(name):
    use, table, x, results = (FREE | PINNED)[name], [0.7], torch.arange(4.0), []
    dials = Dials(Scales([Scale(table, 0, is_switch=True)]), 1.0, torch.device("cpu"))

    def forward(x):
        results.append(use(x, table[0]))
        return results[-1]

    record(dials.in_place()(forward), [dials.tensor], [x])
    torch.testing.assert_close(results[0], use(x, 0.7), rtol=0, atol=0)
    assert dials.is_pinned == (name in PINNED)
    assert type(table[0]) is float


CHANGES = {
    "a longer list": lambda table: table.append(1.0),
    "a shorter one": lambda table: table.pop(),
    "another inner list": lambda table: table.__setitem__(1, [0.2]),
    "a tensor": lambda table: table.__setitem__(0, torch.tensor(0.5)),
    "a switch turned off": lambda table: table[1].__setitem__(0, 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_scales_notice_any_change_but_of_a_number(name):
    table = [0.5, [0.2]]
    scales = Scales([Scale(table, 0, follows_call=True), Scale(table[1], 0, is_switch=True)], [(table, 1)])
    table[0], table[1][0] = 3, 0.25
    assert scales.read(0.5) == [1.5, 0.25]
    CHANGES[name](table)
    assert scales.read() is None


def test_scales_for_a_callers_graph_are_made_without_a_copy():
    values = [1, 1, 0.5, 1, 0.25, 0.25]
    assert filled_with(values, torch.device("cpu")).tolist() == values
