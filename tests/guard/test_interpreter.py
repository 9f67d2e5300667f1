"""The shortcuts through CPython's insides, and their plain counterparts, give the same verdicts."""

import sys

import pytest

from compilefast.guard import interpreter, plain, references
from compilefast.guard.snapshot import Snapshot
from tests.guard.test_snapshot import CHANGES, model

NO_CHANGES = {
    "nothing": lambda m: None,
    "the same value again": lambda m: m.scaling.update(first=1),
    "an attribute that comes and goes": lambda m: (setattr(m, "scale", 2), delattr(m, "scale")),
}


@pytest.mark.skipif(not interpreter.is_known(), reason="this interpreter has only the plain way")
@pytest.mark.parametrize("name", CHANGES | NO_CHANGES)
def test_both_give_one_verdict(name, monkeypatch):
    verdicts = []
    for way in (interpreter, plain):
        monkeypatch.setattr(references, "shortcuts", lambda way=way: way)
        module = model(layers=1)
        snapshot = Snapshot(module)
        (CHANGES | NO_CHANGES)[name](module[-1])
        verdicts.append(snapshot.still_holds(module))
    assert verdicts == [name in NO_CHANGES] * 2


def test_an_unknown_interpreter_gets_the_plain_way(monkeypatch):
    monkeypatch.setattr("sys.version_info", (3, 99, 0))
    assert references.shortcuts.__wrapped__() is plain


@pytest.mark.skipif(not interpreter.is_known(), reason="this interpreter has only the plain way")
@pytest.mark.skipif(sys.version_info[:3] == (3, 13, 0), reason="it does not report writes to attributes")
def test_a_write_to_another_dict_does_not_move_the_stamp():
    own, other, unwatched = {"a": 1}, {"b": 1}, {"c": 1}
    writes, others = interpreter.DictWrites([own]), interpreter.DictWrites([other])
    before = writes.stamp(), others.stamp()
    other["b"] = unwatched["c"] = 2
    assert writes.stamp() == before[0] and others.stamp() != before[1]
    own["a"] = 2
    assert writes.stamp() != before[0]
