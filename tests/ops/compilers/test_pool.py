"""Helpers fill the cache with the very kernels that a launch looks for, and nothing depends on them."""

import os
import pickle
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from compilefast.ops import dispatch, precompile
from compilefast.ops.compilers import cores, ledger, pool
from compilefast.ops.compilers.helper import Cache
from compilefast.ops.compilers.sources import settle_key
from compilefast.ops.compilers.variant import Variant
from compilefast.ops.conv.conv_gemm import conv_gemm
from compilefast.ops.linear.bias_residual import bias_residual
from compilefast.ops.norm import normalize
from tests.ops import models
from tests.ops.offline import CARDS, compiling_for

GPU = torch.device("cuda", 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one, for a Hopper that meta tensors stand for, with a pool that may have one helper."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    monkeypatch.setattr(dispatch, "_nvidia_card", lambda device: CARDS[90])
    monkeypatch.setattr(pool, "_pools", {})
    monkeypatch.setattr(pool, "size", lambda: 1)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.3)
    with dispatch.meta_standing_for(GPU):
        yield precompile.cache_for(GPU)


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16, device="meta")


def add_bias():
    bias_residual(empty(4, 64), empty(64), None)


def convolve():
    conv_gemm(empty(2, 64, 64, 320), empty(320, 3, 3, 320), empty(320), *[None] * 6)


def launches_of(call):
    found = {}

    def note(kernel, device, args, options):
        variant = Variant.of(kernel, args, options)
        found[variant.name] = variant, args

    with dispatch.launches_diverted(note):
        call()
    return list(found.values())


def compiled_by_a_helper(cache, launches):
    helpers, variants = pool.current(), [variant for variant, _ in launches]
    helpers.start(1)
    helpers.offer(cache, variants)
    for variant in variants:
        helpers.wait_for(cache, variant)


def cache_hits(launches):
    """As a launch finds them, with its own arguments."""
    hits = {}

    def listen(src, cache_hit, **_):
        hits[src.name, len(hits)] = cache_hit

    with (
        compiling_for(90),
        mock.patch("triton.runtime.jit.driver.active.get_current_device", return_value=object()),
        mock.patch("triton.knobs.compilation.listener", listen),
    ):
        for variant, args in launches:
            variant.kernel.run(*args, grid=(1,), warmup=True, **variant.options)
    return hits


def join_helpers():
    for thread in threading.enumerate():
        if thread.name == "compilefast helper":
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.slow
def test_a_launch_finds_what_a_helper_compiled_and_the_helper_leaves_nothing(cache, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os._exit(1)")  # ends a helper that imports it
    monkeypatch.syspath_prepend(tmp_path)
    launches = launches_of(add_bias)
    compiled_by_a_helper(cache, launches)
    assert list(cache_hits(launches).values()) == [True]
    join_helpers()
    assert not pool.current().is_running and not os.listdir(tmp_path / "scratch")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model", "precision"), [("sd15", "native"), ("flux", "fp8")])
def test_that_holds_for_every_kernel_of_an_image(model, precision, cache):
    with mock.patch("compilefast.ops.fp8.why_unfit", return_value=None):
        launches = launches_of(lambda: models.run_image(model, precision=precision))
    compiled_by_a_helper(cache, launches)
    hits = cache_hits(launches)
    assert len(hits) == len(launches) and [name for name, is_hit in hits.items() if not is_hit] == []


@pytest.mark.exhaustive
def test_no_kernel_makes_a_helper_import_torch(cache):
    def images():
        with mock.patch("compilefast.ops.fp8.why_unfit", return_value=None):
            for model in ("sdxl", "flux"):
                for precision in ("native", "fp8"):
                    models.run_image(model, precision=precision)

    launches = launches_of(images)
    with dispatch.hopper_kernels(allowed=False):
        launches += launches_of(images)
    program = (
        "import pickle, sys, compilefast.ops.compilers.helper;"
        "names = [pickle.loads(each).kernel.cache_key for each in pickle.load(sys.stdin.buffer)];"
        "assert 'torch' not in sys.modules"
    )
    packed = pickle.dumps([variant.packed() for variant, _ in launches])
    subprocess.run([sys.executable, "-c", program], input=packed, check=True)


def test_a_kernels_key_does_not_depend_on_what_was_launched_before(cache):
    packed = Variant(normalize._group_norm_apply_kernel, [], {}).packed()
    first, later = (pickle.loads(packed).kernel for _ in range(2))
    for value in later.fn.__globals__.values():
        settle_key(value)
    settle_key(first)
    settle_key(later)
    assert first.cache_key == later.cache_key


@pytest.mark.parametrize("program", ["raise SystemExit(1)", "print('no answer')"])
def test_without_working_helpers_all_is_compiled_here(program, cache, monkeypatch):
    monkeypatch.setattr(pool, "_PROGRAM", program)
    monkeypatch.setattr(precompile, "FEWEST_FOR_HELPERS", 1)
    monkeypatch.setattr(precompile, "_compile", compiler := mock.Mock())
    precompile.compile_kernels([convolve])
    assert compiler.call_count == len(launches_of(convolve)) and not pool.current().is_running


def test_an_idle_helper_begins_with_the_longest_source(cache, monkeypatch):
    def one_by_one():
        for variant in variants:
            yield variant
            time.sleep(0.01)

    def run(self, process, key, job):
        begun.append(len(job.packed))

    variants, begun = [variant for call in (add_bias, convolve) for variant, _ in launches_of(call)], []
    monkeypatch.setattr(pool, "_spawn", mock.MagicMock())
    monkeypatch.setattr(pool.Pool, "_run", run)
    pool.current().start(1)
    pool.current().offer(cache, one_by_one())
    join_helpers()
    assert len(begun) == len(variants) and begun == sorted(begun, reverse=True)


def test_a_warm_cache_starts_no_helper(cache, monkeypatch):
    monkeypatch.setattr(precompile, "FEWEST_FOR_HELPERS", 1)
    monkeypatch.setattr(precompile, "_compile", compiler := mock.Mock())
    monkeypatch.setattr(pool.Pool, "start", start := mock.Mock())
    precompile.compile_kernels([convolve], again=[convolve])
    precompile.compile_kernels([convolve], again=[convolve])
    assert start.call_count == 1 and compiler.call_count == 2 * len(launches_of(convolve))
    assert not ledger.has(Cache(cache.folder, 89), launches_of(convolve)[0][0].name)


def test_other_sizes_variants_are_left_to_the_helpers(cache, monkeypatch):
    monkeypatch.setattr(precompile, "_compile", compiler := mock.Mock())
    monkeypatch.setattr(pool, "current", mock.Mock(return_value=mock.Mock(is_running=True)))
    precompile.compile_kernels([convolve], again=[convolve])
    offered = {variant.name for call in pool.current().offer.call_args_list for variant in call.args[1]}
    assert offered == {variant.name for variant, _ in launches_of(convolve)}
    awaited = sorted(call.args[0].kernel.__name__ for call in compiler.call_args_list)
    assert awaited == ["_conv_taps_kernel", "conv_kernel"]


@pytest.mark.slow
def test_a_helper_ends_when_its_input_does(cache, tmp_path):
    with pool._spawn() as process:
        deadline = time.monotonic() + 30
        while not os.listdir(tmp_path / "scratch"):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        process.stdin.close()
        assert process.wait(30) == 0
    assert not os.listdir(tmp_path / "scratch")


@pytest.mark.parametrize(
    ("quota", "ranks", "executable", "helpers"),
    [
        ("max 100000", "", "python3", 12),
        ("600000 100000", "", "python.exe", 6),
        ("200000 100000", "", "python3", 0),
        ("-1 100000", "8", "python3", 4),
        ("max 100000", "", "blender", 0),
    ],
)
def test_the_number_of_helpers(quota, ranks, executable, helpers, tmp_path, monkeypatch):
    (tmp_path / "quota").write_text(quota)
    monkeypatch.setattr(cores, "_QUOTAS", [[tmp_path / "quota"], [tmp_path / "absent"]])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(pool, "MOST_HELPERS", 12)
    assert pool.size() == helpers


@pytest.mark.gpu
def test_on_a_gpu_nothing_is_compiled_here_after_the_helpers(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pool, "size", lambda: 1)
    monkeypatch.setattr(precompile, "FEWEST_FOR_HELPERS", 1)
    assert dispatch.why_no_kernels(GPU) is None
    x, bias = (torch.ones(shape, dtype=torch.bfloat16, device=GPU) for shape in ((4, 6), 6))
    (variant, _), *_ = launches_of(lambda: bias_residual(x, bias, None))
    variant.kernel.device_caches.clear()
    with mock.patch("triton.knobs.compilation.listener") as listener:
        precompile.compile_kernels([lambda: bias_residual(x, bias, None)])
        assert torch.equal(bias_residual(x, bias, None), x + bias)
    assert [call.kwargs["cache_hit"] for call in listener.call_args_list] == [True]
