"""`trust=` has the user's own code recorded, and followed like a library's."""

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0

import compilefast
from tests.engines.stories import attention, tell

X = torch.linspace(-2, 2, 24).reshape(1, 3, 8)
GAIN, OFFSETS, SEEN, COUNT = 2.0, [1.0], [], 0


def shifted(x):
    return x + OFFSETS[0]


class Scaled(AttnProcessor2_0):
    def __init__(self):
        self.strength = 1.0

    @torch.no_grad()
    def __call__(self, *args, **kwargs):
        return sum(self.finish(part) for part in [super().__call__(*args, **kwargs)])

    def finish(self, x):
        return shifted(x * self.strength * GAIN)


def with_processor(accelerate, kind, trust):
    layer = attention()
    layer.set_processor(kind())
    return accelerate(layer, trust=trust)


@pytest.mark.parametrize("trust", [[Scaled], Scaled, f"{__name__}:Scaled"])
def test_its_attributes_globals_and_helpers_are_followed(trust):
    def story(accelerate):
        layer = with_processor(accelerate, Scaled, trust)
        with pytest.MonkeyPatch.context() as patch:
            yield layer(X), layer(X)
            layer.processor.strength = 3.0
            yield layer(X)
            patch.setitem(globals(), "GAIN", 5.0)
            yield layer(X)
            patch.setitem(globals(), "OFFSETS", [2.0])
            yield layer(X)
            OFFSETS[0] = 7.0
            yield layer(X)

    stats = tell(story)
    assert (stats.fast_calls, stats.compiles) == (6, 5)


class Keeps(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        self.calls = getattr(self, "calls", 0) + 1
        return super().__call__(*args, **kwargs) * self.calls


class Appends(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        SEEN.append(1)
        return super().__call__(*args, **kwargs) * len(SEEN)


class Counts(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        global COUNT
        COUNT += 1
        return super().__call__(*args, **kwargs) * COUNT


class CountsOnItsClass(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        type(self).calls += 1
        return super().__call__(*args, **kwargs) * self.calls


class AppendsOnItsClass(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        self.seen.append(1)
        return super().__call__(*args, **kwargs) * len(self.seen)


@pytest.mark.parametrize("kind", [Keeps, Appends, Counts, CountsOnItsClass, AppendsOnItsClass])
def test_it_is_still_refused_if_it_changes_state(kind):
    def story(accelerate):
        globals().update(SEEN=[], COUNT=0)
        CountsOnItsClass.calls, AppendsOnItsClass.seen = 0, []
        layer = with_processor(accelerate, kind, [kind])
        yield [layer(X) for _ in range(4)]

    stats = tell(story)
    assert not stats.fast_calls and any("changes the module" in reason for reason in stats.fallbacks)


class Controller:
    def __call__(self):
        raise NotImplementedError


class Controlled(AttnProcessor2_0):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) * self.controller.strength + self.settings["shift"]


def test_state_in_a_callable_and_in_a_container_on_its_class_is_followed():
    def story(accelerate):
        layer, Controlled.settings = with_processor(accelerate, Controlled, [Controlled]), {}
        layer.processor.controller = controller = Controller()
        for controller.strength, Controlled.settings["shift"] in ((1, 0), (2, 0), (2, 1)):
            yield layer(X)

    assert tell(story).fast_calls == 3


class Louder(Scaled):
    def finish(self, x):
        return x * 2


def test_it_covers_neither_a_subclass_nor_its_neighbours_in_a_file():
    def story(accelerate):
        yield with_processor(accelerate, Louder, [Scaled])(X)

    (reason,) = tell(story).fallbacks
    assert "Louder.finish" in reason


@pytest.mark.parametrize(
    ("trust", "error", "words"),
    [([Scaled()], TypeError, "classes and functions"), ("no.such:Class", ValueError, "package.module:Name")],
)
def test_bad_values(trust, error, words):
    with pytest.raises(error, match=words):
        compilefast.compile(attention(), trust=trust)
