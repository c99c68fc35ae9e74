"""NVRTC and the cache on disk. Only the last tests need a GPU."""

import ctypes
import importlib.metadata
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from compiling import as_module, compiled
from oracle import FLOATS
from user_losses import each_operation, huber

import softmax_xent
from softmax_xent import pointwise_loss
from softmax_xent._user_loss import cache, compiling, nvrtc, source
from softmax_xent._user_loss.graph import ROUNDINGS, parse


@pytest.fixture
def compiler():
    """torch's, or beside a CPU build of torch that of the package nvidia-cuda-nvrtc."""
    if torch.version.cuda:
        return nvrtc.Compiler(nvrtc.library_name())
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs NVRTC")
    builtins, library = (
        next(str(file.locate()) for file in files if file.match(pattern))
        for pattern in ("libnvrtc-builtins.so.*", "libnvrtc.so.*")
    )
    ctypes.CDLL(builtins)  # as a CUDA build of torch does
    return nvrtc.Compiler(library)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTMAX_XENT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def kernels_of(function, dtype=torch.float64, variables=(0,)):
    loss = pointwise_loss(function)
    loss.source()
    return source.kernels(parse(loss._graph), dtype, variables)


@pytest.mark.parametrize(
    ("dtype", "architecture"), list(zip(FLOATS, [80, 75, 90, 89], strict=True))
)
def test_every_operation_compiles_from_the_shipped_headers(compiler, dtype, architecture):
    def everything(x, t, *, k):
        return sum(operation(x, t, k=k) for operation in each_operation()[::2]) * k

    text = kernels_of(everything if dtype is torch.float64 else huber, dtype, (0, 1))
    cubin = compiler.compile(text, nvrtc.headers(), nvrtc.options(architecture))
    assert cubin.startswith(b"\x7fELF")
    assert b"xent_points" in cubin
    assert b"xent_plain_points" in cubin


def test_the_roundings_of_a_comparison_compile(compiler):
    loss = pointwise_loss(lambda x, a, b, c: x * (a == 0.1) * (b == 0.1) * (c == 0.1))
    loss(*(torch.ones(1, dtype=dtype) for dtype in FLOATS[::-1]))
    assert all(f"dual::{name}" in loss.source() for name in ROUNDINGS)
    text = source.kernels(parse(loss._graph), torch.float64, (0,))
    assert compiler.compile(text, nvrtc.headers(), nvrtc.options(90)).startswith(b"\x7fELF")


def test_a_failure_has_the_compilers_words(compiler):
    with pytest.raises(RuntimeError, match=r"(?s)could not compile.*undefined"):
        compiler.compile("int x = y;", {}, nvrtc.options(90))


def test_the_key_covers_the_source_the_headers_the_compiler_and_the_architecture(
    compiler, folder, monkeypatch
):
    def compiles(text="__global__ void a() {}", architecture=90):
        with mock.patch.object(compiler, "compile", wraps=compiler.compile) as spy:
            assert compiling.cubin(compiler, text, architecture).startswith(b"\x7fELF")
        return spy.called

    assert [compiles(), compiles()] == [True, False]
    assert compiles(text="__global__ void b() {}")
    assert compiles(architecture=80)
    compiler.version += ".1"
    assert compiles()
    monkeypatch.setitem(nvrtc.headers(), "core/dual.h", b"// another release's")
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another_entry", "a_folder"])
def test_a_damaged_entry_is_built_again(folder, damage):
    cache.load_or_build([b"other"], lambda: b"other cubin")
    (other,) = folder.iterdir()
    cache.load_or_build([b"key"], lambda: b"cubin")
    (entry,) = set(folder.iterdir()) - {other}
    stored = entry.read_bytes()
    if damage == "a_folder":
        entry.unlink(), entry.mkdir()
    else:
        contents = {"empty": b"", "cut": stored[:-1], "flipped": stored[:-1] + b"N"}
        entry.write_bytes(contents.get(damage, other.read_bytes()))
    assert cache.load_or_build([b"key"], lambda: b"new") == b"new"
    assert set(folder.iterdir()) == {entry, other}
    if damage != "a_folder":
        assert cache.load_or_build([b"key"], pytest.fail) == b"new"


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file stands in its place")
    assert [cache.load_or_build([b"key"], lambda: b"cubin") for _ in range(2)] == [b"cubin"] * 2


@pytest.mark.parametrize("opened", ["to the group", "to all", "another's"])
def test_a_folder_that_other_users_can_write_is_not_used(folder, opened, monkeypatch):
    cache.load_or_build([b"key"], lambda: b"planted")
    (entry,) = folder.iterdir()
    if opened != "another's":
        folder.chmod(0o770 if opened == "to the group" else 0o1777)
    elif os.geteuid() == 0:
        os.chown(folder, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    for key in b"key", b"new":
        with pytest.warns(UserWarning, match="other users can write there"):
            assert cache.load_or_build([key], lambda: b"built") == b"built"
    assert list(folder.iterdir()) == [entry]


def test_an_entry_that_other_users_can_write_is_built_again(folder):
    mask = os.umask(0)
    try:
        cache.load_or_build([b"key"], lambda: b"planted")
        (entry,) = folder.iterdir()
        entry.chmod(0o666)
        assert cache.load_or_build([b"key"], lambda: b"built") == b"built"
        assert cache.load_or_build([b"key"], pytest.fail) == b"built"
    finally:
        os.umask(mask)


def test_many_may_fill_an_entry_at_once(folder):
    cubin, all_have_missed = os.urandom(1 << 22), threading.Barrier(8, timeout=60)

    def build():
        all_have_missed.wait()
        return cubin

    def fill_and_read(_):
        return cache.load_or_build([b"key"], build), cache.load_or_build([b"key"], bytes)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fill_and_read, range(8))) == [(cubin, cubin)] * 8
    assert len(list(folder.iterdir())) == 1


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("SOFTMAX_XENT_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.folder() == tmp_path / ".cache" / "softmax_xent"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "softmax_xent"


@pytest.fixture
def without_nvrtc(monkeypatch):
    monkeypatch.setattr(nvrtc, "library_name", lambda: "libnvrtc.so.0")
    compiling.compiler_for.cache_clear()
    yield
    compiling.compiler_for.cache_clear()


def test_a_missing_compiler_warns_once(without_nvrtc):
    with pytest.warns(UserWarning, match="NVRTC could not be loaded") as caught:
        assert [compiling.compiler_for(90), compiling.compiler_for(90)] == [None, None]
    assert len(caught) == 1


@pytest.mark.cuda
def test_without_a_compiler_the_function_runs_in_torch(without_nvrtc):
    def step(function):
        x = torch.tensor([3.0], device="cuda", requires_grad=True)
        value = function(x)
        return [value.item(), torch.autograd.grad(value, x)[0].item()]

    loss = pointwise_loss(lambda x: x * x)
    with pytest.warns(UserWarning, match="runs in torch operations") as caught:
        assert [step(loss), step(compiled(lambda x: loss(x)))] == [[9, 6]] * 2
    assert sum("NVRTC" in str(each.message) for each in caught) == 1


@pytest.mark.cuda
def test_new_numbers_compile_nothing():
    loss, x = pointwise_loss(huber), torch.full((3,), 5.0, device="cuda")
    loss(x, x, delta=1)
    with mock.patch.object(compiling, "cubin", pytest.fail):
        assert [loss(x, 0 * x, delta=delta).item() for delta in (1, 2)] == [4.5, 8]


IN_A_NEW_PROCESS = """
import sys, torch, softmax_xent
if sys.argv[1] == "from_the_cache":
    del softmax_xent._user_loss.nvrtc.Compiler.compile
assert softmax_xent.pointwise_loss(lambda x: x * x)(torch.full((3,), 3.0, device="cuda")) == 9
"""


@pytest.mark.cuda
def test_two_processes_fill_the_cache_and_a_third_compiles_nothing(folder):
    def start(mode):
        root = Path(softmax_xent.__file__).parents[1]
        return subprocess.Popen([sys.executable, "-c", IN_A_NEW_PROCESS, mode], cwd=root)

    assert [process.wait() for process in (start("compiling"), start("compiling"))] == [0, 0]
    assert start("from_the_cache").wait() == 0
    assert len(list(folder.iterdir())) == 1


def test_a_loss_that_export_is_the_first_to_trace():
    @pointwise_loss
    def loss(x, t):
        return (x - t).abs() * t

    tensors = torch.randn(3, 4), torch.rand(3, 4, dtype=torch.float64)
    program = torch.export.export(as_module(loss), tensors, strict=False)
    torch.testing.assert_close(compiled(program.module())(*tensors), loss(*tensors))
