"""The on-disk cache of the numba kernels."""

import errno
import importlib
import os
import subprocess
import sys

import numba
import pytest

from usip_core.errors import warn_once
from usip_core.jit import kernel
from usip_core.ops import simd

SOURCES = {
    "example_constants": "OFFSET = 1",
    "example_inner": """
from usip_core.jit import subroutine
@subroutine
def get_term(): return 10
""",
    "example_outer": """
from example_inner import get_term
from usip_core.jit import subroutine
@subroutine
def add_term(value): return value + get_term()
""",
    "example_kernel": """
from example_constants import OFFSET
from example_outer import add_term
from usip_core.jit import kernel
@kernel
def add_all(value): return add_term(value) + OFFSET
""",
}


def add_one(value):
    return value + 1


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    warn_once.cache_clear()
    return tmp_path / "cache"


def test_only_first_run_logs_compilation(tmp_path):
    script = "from usip_core import ops; import numpy; ops.crop_by_range(numpy.ones((1, 3)), 0, 2)"
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, check=True
        )
        for _ in range(2)
    )
    assert (b"compiling" in first.stderr, second.stderr) == (True, b"")


def test_cache_key_covers_imported_constants_and_subroutines(
    tmp_path, monkeypatch, cache_directory
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_kernel(**changed_sources):
        for name, source in changed_sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        compiled = importlib.import_module("example_kernel").add_all
        result = compiled(0), compiled.stats.cache_hits.total()
        for name in SOURCES:
            del sys.modules[name]
        return result

    assert run_kernel(**SOURCES) == (11, 0)
    assert run_kernel() == (11, 1)
    assert run_kernel(example_constants="OFFSET = 2") == (12, 0)
    assert run_kernel(example_inner=SOURCES["example_inner"].replace("10", "20")) == (22, 0)


def test_cache_key_covers_simd_source(tmp_path, monkeypatch, cache_directory):
    original_name = kernel(add_one).py_func.__qualname__
    (tmp_path / "simd.py").write_text("# another version")
    monkeypatch.setattr(simd, "__file__", str(tmp_path / "simd.py"))
    assert kernel(add_one).py_func.__qualname__ != original_name


@pytest.mark.parametrize(("pattern", "size"), [("*.nbi", 0), ("*.nbc", 100)])
def test_truncated_cache_file_is_rewritten(cache_directory, pattern, size):
    kernel(add_one)(1)
    (path,) = cache_directory.rglob(pattern)
    path.write_bytes(path.read_bytes()[:size])
    for hit_count in (0, 1):
        compiled = kernel(add_one)
        assert (compiled(1), compiled.stats.cache_hits.total()) == (2, hit_count)


@pytest.mark.parametrize(
    ("failing_call", "code"), [("os.makedirs", errno.EROFS), ("os.replace", errno.ENOSPC)]
)
def test_kernel_runs_without_writable_cache(
    cache_directory, monkeypatch, caplog, failing_call, code
):
    def raise_error(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(failing_call, raise_error)
        assert kernel(add_one)(1) == 2
    assert "set NUMBA_CACHE_DIR" in caplog.text
