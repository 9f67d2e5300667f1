"""The harness needs nothing that Windows lacks. These tests take it away here; they do not run on Windows."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

import compilefast.bench
from compilefast.bench import results
from compilefast.bench.running import process
from compilefast.bench.worker import session

PACKAGE = Path(compilefast.bench.__file__).parent
POSIX_ONLY = {
    os: ["fork", "killpg", "setsid", "setpgid", "getpgid", "getuid", "mkfifo", "sysconf", "uname"],
    signal: ["SIGKILL", "SIGALRM", "SIGHUP", "SIGPIPE", "SIGUSR1", "alarm", "setitimer"],
}


def test_the_source_names_no_such_call_and_reads_no_text_in_the_locales_encoding():
    names = [rf"\b{module.__name__}\.{name}\b" for module, own in POSIX_ONLY.items() for name in own]
    others = [
        "pass_fds",
        "preexec_fn",
        "AF_UNIX",
        r"^import (fcntl|resource|pwd|termios)",
        r"\.read_text\(\)",
    ]
    pattern = re.compile("|".join(names + others), re.MULTILINE)
    found = {file.name: pattern.search(file.read_text("utf-8")) for file in PACKAGE.rglob("*.py")}
    assert "process.py" in found and not {name: match[0] for name, match in found.items() if match}


def test_the_package_holds_no_symbolic_link():
    assert (PACKAGE / "suites" / "quick.toml").is_file()
    assert not [path for path in PACKAGE.rglob("*") if path.is_symlink()]


@pytest.mark.slow
def test_a_run_starts_and_ends_its_workers_without_them(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(PACKAGE.parents[1])
    monkeypatch.setattr(process, "MODULE", "tests.bench.light_worker")
    for name in POSIX_ONLY[os]:
        monkeypatch.delattr(os, name, raising=False)
    assert bench("--quick", "--device", "cpu", "--variants", "eager", "-o", "a.json")[0] == 0
    assert results.read("a.json").rows[0].status == "ok"


def test_the_peak_memory_needs_no_resource_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    assert session._peak_resident_bytes() > 2**20
