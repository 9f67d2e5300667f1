"""A kernel that has not run in this setting is checked first, and is off if it fails."""

import contextlib
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch, precompile, toolchain, trials
from compilefast.ops.attention import self_attention
from compilefast.ops.dispatch import GluonKernel, PlainKernel
from compilefast.ops.fp8 import fp8_linear, matmul
from tests.ops import plain_cases
from tests.ops.attention.cases import guided_attention_call, self_attention_call
from tests.ops.cases import Draw, check_kernel, exact_outputs, relative_error, watching_launches
from tests.ops.fp8.cases import fp8_feed_forward_call, fp8_projection_call

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)
ROWS = torch.ones(3, 4, dtype=torch.float64)
ATTENTION, MATMUL = GluonKernel.SELF_ATTENTION, GluonKernel.FP8_MATMUL


@pytest.fixture(autouse=True)
def untested_release(monkeypatch):
    monkeypatch.setattr(toolchain, "IS_TESTED_RELEASE", False)
    monkeypatch.setattr(trials, "_passed", set())
    monkeypatch.setattr(dispatch, "_turned_off", {})


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(dispatch, "card", lambda device: dispatch.Card((9, 0), 132))
    monkeypatch.setattr(dispatch, "_probed", {})
    monkeypatch.setattr(trials, "_is_capturing", lambda device: False)


def trial_that_finds(found):
    return mock.Mock(return_value=[trials.Outcome(ROWS, ROWS), trials.Outcome(found, ROWS)])


def with_one_value(value):
    return ROWS.index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(value, dtype=ROWS.dtype))


def test_each_variant_is_tried_once_on_each_device(hopper):
    trial, uses = trial_that_finds(ROWS * 1.001), [(FIRST, 40), (FIRST, 64), (SECOND, 40)]
    assert all(trials.admits(ATTENTION, device, trial, size) for device, size in uses * 2)
    assert [call.args for call in trial.call_args_list] == uses
    assert dispatch.kernels_off(FIRST) == {} and fp8_linear.why_slow(FIRST) is None


@pytest.mark.parametrize(
    ("trial", "reason"),
    [
        (trial_that_finds(with_one_value(1.1)), "off by 0.05"),
        (trial_that_finds(with_one_value(torch.nan)), "off by nan"),
        (mock.Mock(side_effect=RuntimeError("no such instruction")), "no such instruction"),
    ],
)
def test_a_failure_turns_off_that_kernel_on_that_device(trial, reason, hopper):
    good = trial_that_finds(ROWS)
    assert not trials.admits(MATMUL, FIRST, trial, 1) and not trials.admits(MATMUL, FIRST, good, 2)
    assert trials.admits(MATMUL, SECOND, good, 1) and trials.admits(ATTENTION, FIRST, good, 1)
    ((name, found),) = dispatch.kernels_off(FIRST).items()
    assert name == "FP8 matrix product" and reason in found and toolchain.RELEASE in found
    assert reason in fp8_linear.why_slow(FIRST)
    assert dispatch.kernels_off(SECOND) == {} and fp8_linear.why_slow(SECOND) is None


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt, torch.OutOfMemoryError])
def test_what_is_not_the_kernel_s_fault_is_raised_and_forgotten(error, hopper):
    with pytest.raises(error):
        trials.admits(ATTENTION, FIRST, mock.Mock(side_effect=error))
    assert trials.admits(ATTENTION, FIRST, trial_that_finds(ROWS))


def test_a_tested_release_tries_nothing(hopper, monkeypatch):
    monkeypatch.setattr(toolchain, "IS_TESTED_RELEASE", True)
    assert trials.admits(ATTENTION, FIRST, trial := mock.Mock()) and not trial.called


def test_a_capture_takes_only_what_has_passed(hopper):
    trial, capturing = trial_that_finds(ROWS), mock.patch.object(trials, "_is_capturing", return_value=True)
    with capturing:
        assert not trials.admits(ATTENTION, FIRST, trial) and not trial.called
    assert trials.admits(ATTENTION, FIRST, trial)
    with capturing:
        assert trials.admits(ATTENTION, FIRST, trial)


def test_precompiling_gives_no_verdict(hopper):
    unwritten = trial_that_finds(ROWS * 0)
    with dispatch.launches_diverted(print):
        assert trials.admits(ATTENTION, FIRST, unwritten)
    assert dispatch.kernels_off(FIRST) == {}
    assert not trials.admits(ATTENTION, FIRST, unwritten)


@pytest.mark.parametrize(
    ("kernel", "is_tested", "is_raised"),
    [(ATTENTION, False, False), (ATTENTION, True, True), (PlainKernel.GEGLU, True, False)],
)
def test_precompiling_leaves_a_compile_error_to_the_trial(kernel, is_tested, is_raised, hopper, monkeypatch):
    def launch(device):
        dispatch.launch(self_attention.self_attention_kernel, (1,), device)
        return []

    monkeypatch.setattr(toolchain, "IS_TESTED_RELEASE", is_tested)
    monkeypatch.setattr(precompile, "_compile", compiler := mock.Mock(side_effect=RuntimeError("renamed")))
    with pytest.raises(RuntimeError, match="renamed") if is_raised else contextlib.nullcontext():
        precompile.compile_kernels([lambda: trials.admits(kernel, FIRST, launch) and launch(FIRST)])
    assert compiler.call_count == 1
    with pytest.raises(RuntimeError, match="renamed"):  # A kernel with no trial.
        precompile.compile_kernels([lambda: launch(FIRST)])


@pytest.mark.parametrize("kernel", PlainKernel)
def test_a_plain_kernel_is_tried_on_any_release_and_needs_no_gluon(kernel, hopper, monkeypatch):
    monkeypatch.setattr(toolchain, "IS_TESTED_RELEASE", True)
    monkeypatch.setattr(dispatch, "GLUON_FAILURE", "no Gluon")
    monkeypatch.setattr(dispatch, "card", lambda device: dispatch.Card((12, 0), 48))
    assert trials.admits(kernel, FIRST, trial_that_finds(ROWS), 1)
    assert not trials.admits(kernel, FIRST, trial_that_finds(2 * ROWS), 2)
    assert list(dispatch.kernels_off(FIRST)) == [kernel]
    assert ("only emulated" in (fp8_linear.why_slow(FIRST) or "")) == ("FP8" in kernel)


def test_without_gluon_its_kernels_are_off_where_the_card_could_run_them(hopper, monkeypatch):
    monkeypatch.setattr(dispatch, "GLUON_FAILURE", "no Gluon")
    assert dispatch.kernels_off(FIRST) == {kernel.value: "no Gluon" for kernel in GluonKernel}
    assert "no Gluon" in fp8_linear.why_slow(FIRST)
    monkeypatch.setattr(dispatch, "card", lambda device: dispatch.Card((8, 9), 128))
    assert dispatch.kernels_off(FIRST) == {} and fp8_linear.why_slow(FIRST) is None


def test_a_failed_probe_is_listed_once_it_is_known(hopper, monkeypatch):
    monkeypatch.setattr(dispatch, "launch", launch := mock.Mock(side_effect=RuntimeError("no C compiler")))
    assert dispatch.kernels_off(FIRST) == {} and not launch.called
    reason = dispatch.why_no_kernels(FIRST)
    assert dispatch.kernels_off(FIRST) == {"every kernel": reason}
    assert "no C compiler" in fp8_linear.why_slow(FIRST)


def test_a_trial_s_operands_leave_the_default_generator_alone():
    state = torch.get_rng_state()
    assert torch.equal(*trials.random_operands((5,)), *trials.random_operands((5,)))
    assert torch.equal(state, torch.get_rng_state())


GPU_CALLS = {
    "attention-64": lambda draw: self_attention_call(draw, 2, 300, 5, 64),
    "attention-40": lambda draw: guided_attention_call(draw, 2, 300, 8, 40),
    "fp8_projection": lambda draw: fp8_projection_call(draw, (2, 300, 320), 960),
    "fp8_feed_forward": lambda draw: fp8_feed_forward_call(draw, (2, 300, 320)),
    "plain_conv": lambda draw: plain_cases.plain_conv_call(draw, (2, 30, 30, 128), 128, add="residual"),
    "plain_fp8_conv": lambda draw: plain_cases.plain_fp8_conv_call(draw, (2, 30, 30, 320), 320),
    "plain_geglu": lambda draw: plain_cases.plain_geglu_call(draw, (2, 300, 320)),
}


def launches_of(call):
    with watching_launches() as launched:
        call()
    return launched


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", GPU_CALLS)
def test_on_a_gpu_the_kernels_pass_and_stay_on(name, dtype):
    call = GPU_CALLS[name](Draw("cuda", dtype))
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    precompile.compile_kernels([call])
    assert not trials._passed
    with mock.patch("triton.knobs.runtime.jit_cache_hook", side_effect=AssertionError("compiled again")):
        first, second = launches_of(call), launches_of(call)
    assert dispatch.kernels_off(FIRST) == {}
    assert trials._passed and len(first) > len(second)
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    check_kernel(call)


@pytest.mark.gpu
def test_on_a_gpu_a_wrong_attention_is_turned_off_and_the_op_is_right(monkeypatch):
    scaling = self_attention._scaling
    monkeypatch.setattr(self_attention, "_scaling", lambda scale: scaling(1.1 * scale))
    call = GPU_CALLS["attention-64"](Draw("cuda", torch.float16))
    assert relative_error(*call(), *exact_outputs(call)) < torch.finfo(torch.float16).eps
    assert "off by" in dispatch.kernels_off(FIRST)["self-attention"]
    assert not launches_of(call) and fp8_linear.why_slow(FIRST) is None


@pytest.mark.gpu
def test_on_a_gpu_a_matmul_that_cannot_be_loaded_is_turned_off_and_the_op_is_right(monkeypatch):
    monkeypatch.setattr(fp8_linear, "TILES", [matmul.Tiles(128, 32, stages=12)])  # too much shared memory
    call = GPU_CALLS["fp8_projection"](Draw("cuda", torch.float16))
    precompile.compile_kernels([call])
    check_kernel(call._replace(kernel="fp8_linear"))
    assert list(dispatch.kernels_off(FIRST)) == ["FP8 matrix product"] and fp8_linear.why_slow(FIRST)


@pytest.mark.gpu
def test_on_a_gpu_nothing_is_tried_during_a_capture():
    call = GPU_CALLS["attention-64"](Draw("cuda", torch.float16))
    with dispatch.references_only():
        (expected,) = call()
    assert dispatch.why_no_kernels(FIRST) is None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (replayed,) = call()
    graph.replay()
    torch.testing.assert_close(replayed, expected)
    assert not trials._passed and dispatch.kernels_off(FIRST) == {}
