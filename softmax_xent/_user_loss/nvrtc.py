"""NVRTC, the compiler that every CUDA build of torch brings, through its C interface."""

import ctypes
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

HEADERS_FOLDER = Path(__file__).parents[1] / "_include"
_STANDARD_LIBRARY = b'#include "cuda/nvrtc/standard_library.cuh"'


class Compiler:
    """A loaded NVRTC. The constructor raises OSError if `library` cannot be loaded."""

    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.architectures = list(architectures)  # such as 90

    def compile(self, source: str, headers: Mapping[str, bytes], options: Sequence[str]) -> bytes:
        """Returns the cubin. The compiler reads no file: it has only `headers`, by their names."""
        program = ctypes.c_void_p()
        contents, names = _strings(*headers.values()), _strings(*map(str.encode, headers))
        unit = source.encode(), b"loss.cu", len(headers), contents, names
        self._call("nvrtcCreateProgram", ctypes.byref(program), *unit)
        try:
            flags = _strings(*map(str.encode, options))
            if self._library.nvrtcCompileProgram(program, len(options), flags) != 0:
                log = self._read("nvrtcGetProgramLog", program).rstrip(b"\0")
                raise RuntimeError(
                    f"NVRTC {self.version} could not compile a pointwise loss:\n"
                    + log.decode(errors="replace")
                )
            return self._read("nvrtcGetCUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            cause = self._library.nvrtcGetErrorString(status).decode()
            raise RuntimeError(f"{name} failed: {cause}")

    def _read(self, getter: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"{getter}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(getter, program, buffer)
        return buffer.raw


def library_name() -> str:
    """Returns the name of torch's NVRTC. torch has loaded it, so it needs no path."""
    return f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}"


def options(architecture: int) -> list[str]:
    # Our headers are for the host too, so not every function in them is marked for the device.
    return [f"--gpu-architecture=sm_{architecture}", "--std=c++17", "-default-device"]


@functools.cache
def headers() -> dict[str, bytes]:
    """Returns our headers, and a stand-in for each standard header that they include."""
    files = sorted(file for file in HEADERS_FOLDER.rglob("*") if file.is_file())
    own = {file.relative_to(HEADERS_FOLDER).as_posix(): file.read_bytes() for file in files}
    standard = re.findall(rb"#include <(\w+)>", b"".join(own.values()))
    return own | {name.decode(): _STANDARD_LIBRARY for name in standard}


def _strings(*strings: bytes) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(strings))(*strings)
