"""Gets the kernels for a graph: from this process, from the disk, or from NVRTC."""

import functools
import warnings

import torch

from softmax_xent import _C
from softmax_xent._user_loss import cache, nvrtc, source
from softmax_xent._user_loss.graph import parse


@functools.cache
def compiler_for(architecture: int) -> nvrtc.Compiler | None:
    """Returns NVRTC for this architecture, or None with one warning."""
    try:
        compiler = nvrtc.Compiler(nvrtc.library_name())
    except OSError as error:
        cause = f"NVRTC could not be loaded ({error})"
    else:
        if architecture in compiler.architectures:
            return compiler
        cause = f"torch's NVRTC {compiler.version} cannot compile for sm_{architecture}"
    warnings.warn(
        f"softmax_xent: {cause}, so a pointwise_loss runs in torch operations, which is slower. "
        "A recent CUDA build of torch from pip brings an NVRTC that works.",
        stacklevel=2,
    )
    return None


@functools.cache
def architecture_of(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def cubin(compiler: nvrtc.Compiler, text: str, architecture: int) -> bytes:
    headers, options = nvrtc.headers(), nvrtc.options(architecture)
    words = text, compiler.version, *options, *headers
    parts = *map(str.encode, words), *headers.values()
    return cache.load_or_build(parts, lambda: compiler.compile(text, headers, options))


@functools.cache
def kernels_for(
    graph: str, dtype: torch.dtype, variables: tuple[int, ...], device: int
) -> _C.UserKernels:
    architecture = architecture_of(device)
    compiler = compiler_for(architecture)
    assert compiler is not None, "without one, the Op has no kernels"
    text = source.kernels(parse(graph), dtype, variables)
    return _C.UserKernels(cubin(compiler, text, architecture), device)
