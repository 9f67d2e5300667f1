import functools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import compilefast
from compilefast.ops import dispatch
from compilefast.runtime import program

CUDA = torch.device("cuda", 0)


def reason(capability=(9, 0), failure=None):
    card, launch = mock.Mock(return_value=dispatch.Card(capability, 132)), mock.Mock(side_effect=failure)
    with mock.patch.multiple(dispatch, card=card, launch=launch, IMPORT_FAILURE=None, _probed={}):
        return dispatch.why_no_kernels(CUDA)


def test_each_obstacle_is_named():
    assert reason() is None
    assert "too old" in reason(capability=(7, 5))
    assert "cache folder" in reason(failure=PermissionError("read-only"))
    assert "no C compiler" in reason(failure=RuntimeError("no C compiler"))
    assert "meta" in dispatch.why_no_kernels(torch.device("meta"))


def test_an_exception_from_a_signal_handler_arrives_and_is_not_remembered():
    def handler(number, frame):
        raise RuntimeError("the caller's")

    card = mock.Mock(return_value=dispatch.Card((9, 0), 132))
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with mock.patch.multiple(dispatch, card=card, IMPORT_FAILURE=None, _probed={}):
            interrupted = mock.patch.object(
                dispatch, "launch", lambda *_: signal.raise_signal(signal.SIGUSR1)
            )
            with interrupted, pytest.raises(RuntimeError, match="the caller's"):
                dispatch.why_no_kernels(CUDA)
            with mock.patch.object(dispatch, "launch"):
                assert dispatch.why_no_kernels(CUDA) is None
    finally:
        signal.signal(signal.SIGUSR1, previous)


def abilities(card):
    return [card.has_async_copies, card.has_fp8, card.has_warpgroup_mma, card.launches_dependents]


@pytest.mark.parametrize(
    ("capability", "count"), [((7, 5), 0), ((8, 0), 1), ((8, 9), 2), ((9, 0), 4), ((10, 0), 2), ((12, 0), 2)]
)
def test_what_each_generation_can_do(capability, count):
    assert abilities(dispatch.Card(capability, 100)) == [True] * count + [False] * (4 - count)


def test_a_card_that_is_not_listed_has_the_least_shared_memory():
    sizes = [dispatch.Card(each, 100).shared_memory for each in [(8, 0), (8, 6), (9, 0), (12, 0), (13, 0)]]
    assert sizes == [166912, 101376, 232448, 101376, 101376]


@pytest.mark.parametrize("device", ["cpu", "meta", "mps", "cuda:0"])
def test_only_an_nvidia_gpu_is_a_card(device, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")  # Its "cuda" devices report capabilities such as 9.4.
    card = dispatch.card(torch.device(device))
    assert not card.is_nvidia and not any(abilities(card))


def test_a_bare_cuda_is_whichever_gpu_is_current(monkeypatch):
    properties = [SimpleNamespace(major=major, minor=0, multi_processor_count=9) for major in (8, 9)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties[device.index])
    monkeypatch.setattr(dispatch, "_nvidia_card", functools.cache(dispatch._nvidia_card.__wrapped__))
    for index, major in enumerate((8, 9)):
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        assert dispatch.card(torch.device("cuda")).capability == (major, 0)
        assert dispatch.card(CUDA).capability == (8, 0)


@pytest.mark.parametrize(("real", "taken"), [((9, 0), (8, 9)), ((8, 6), (8, 6)), ((12, 0), (12, 0))])
def test_without_hopper_kernels_only_a_hopper_changes(real, taken, monkeypatch):
    monkeypatch.setattr(dispatch, "_nvidia_card", lambda _: dispatch.Card(real, 132))
    with dispatch.hopper_kernels(allowed=False):
        assert dispatch.card(CUDA) == (taken, 132)
        assert not dispatch.launch_options(CUDA)["launch_pdl"]
    assert dispatch.card(CUDA) == (real, 132)


def test_each_module_has_its_own_card_in_any_thread(monkeypatch):
    seen = []

    def watched(function):
        def call(*args):
            seen.append((function.__name__, dispatch.card(CUDA).has_warpgroup_mma))
            return function(*args)

        return call

    def cards_of(module):
        seen.clear()
        with torch.no_grad():
            module(torch.ones(2, 64, 8, 8))
        return set(seen)

    monkeypatch.setattr(dispatch, "_nvidia_card", lambda _: dispatch.Card((9, 0), 132))
    monkeypatch.setattr(program, "run_passes", watched(program.run_passes))
    monkeypatch.setattr(dispatch, "runs_kernel", watched(dispatch.runs_kernel))
    layers = torch.nn.Conv2d(64, 64, 3), torch.nn.GroupNorm(8, 64)
    modules = {
        is_hopper: compilefast.compile(torch.nn.Sequential(*layers), disable=disable, strict=True)
        for is_hopper, disable in ((True, []), (False, ["hopper_kernels"]))
    }
    for is_hopper, module in modules.items():
        assert cards_of(module) == {("run_passes", is_hopper), ("runs_kernel", is_hopper)}
    with ThreadPoolExecutor(1) as pool:
        for is_hopper, module in modules.items():
            assert pool.submit(cards_of, module).result() == {("runs_kernel", is_hopper)}


def test_a_launch_goes_to_the_device_that_it_names(monkeypatch):
    second, events = torch.device("cuda", 1), mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device", events.device)
    monkeypatch.setattr(dispatch, "card", {second: dispatch.Card((9, 0), 132)}.get)
    dispatch.launch({(3,): events.kernel}, (3,), second, 7)
    assert [call[0] for call in events.mock_calls] == [
        "device",
        "device().__enter__",
        "kernel",
        "device().__exit__",
    ]
    events.device.assert_called_once_with(second)


def test_the_probe_compiles():
    offline = pytest.importorskip("tests.ops.offline")
    probe = dispatch._probe
    with offline.compiling_for(90) as kernels:
        assert probe(CUDA) is None
    assert len(kernels) == 1


def test_references_only_ends_with_its_block():
    x = torch.ones(4)
    with mock.patch.object(dispatch, "why_no_kernels", return_value=None):
        with pytest.raises(KeyError), dispatch.references_only():
            assert not dispatch.runs_kernel(x)
            raise KeyError
        assert dispatch.runs_kernel(x)


def test_kernels_decline_what_they_would_get_wrong():
    x = torch.ones(2, 4)
    with mock.patch.object(dispatch, "why_no_kernels", return_value=None):
        assert dispatch.runs_kernel(x, (x[0], (4,)), (None, (4,)))
        assert not dispatch.runs_kernel(x, (x[:1], x.shape))
        assert not dispatch.runs_kernel(x, (x.half(), x.shape))
        assert not dispatch.runs_kernel(x, (x.to("meta"), x.shape))
        assert not dispatch.runs_kernel(x.double())
        assert not dispatch.runs_kernel(x[:0])


@pytest.mark.slow
def test_ops_work_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import torch
import compilefast.passes  # and with them every op
from compilefast.ops import dispatch
from compilefast.ops.linear import linear_geglu
assert linear_geglu.linear_geglu(torch.ones(2, 8), torch.ones(16, 8), None).shape == (2, 8)
print(dispatch.why_no_kernels(torch.device("cuda", 0)))
"""
    assert "Triton cannot be imported" in subprocess.check_output([sys.executable, "-c", script], text=True)
