import pytest

from compilefast.engines.examiner import Examiner


@pytest.fixture
def watched(monkeypatch):
    """The classes of the modules whose calls were watched in eager."""
    found, watch = [], Examiner.watch

    def noted(examiner, module, *args):
        found.append(type(module).__name__)
        return watch(examiner, module, *args)

    monkeypatch.setattr(Examiner, "watch", noted)
    return found
