"""Prints the build, checks each device against the reference, and times one case beside torch."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import softmax_xent
from softmax_xent import _C
from softmax_xent._cross_entropy import reference
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear import gemm_hopper
from softmax_xent._runtime.rows import MEAN

# Long rows, short rows and an inner class axis, which each take another kernel.
_SHAPES = [(8, 50257), (300, 10), (2, 19, 33, 17)]


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.machine())
    return f"{name}, {_C.instruction_sets()[-1]}, {torch.get_num_threads()} threads"


def _labels_for(logits: Tensor) -> Tensor:
    return torch.randint(logits.shape[1], logits.shape[:1] + logits.shape[2:], device=logits.device)


def _agrees(logits: Tensor, target: Tensor) -> bool:
    wide = logits.detach().double().requires_grad_()
    options = Options(1, -100, 0.0, MEAN, True, wide.dtype)
    (exact,) = reference.cross_entropy(options, wide, target, None, None, None)
    loss = softmax_xent.cross_entropy(logits.requires_grad_(), target)
    (grad,), (exact_grad,) = torch.autograd.grad(loss, logits), torch.autograd.grad(exact, wide)
    # The tolerance is relative to each element, since most probabilities are tiny.
    info = torch.finfo(logits.dtype)
    cancelled = wide.softmax(1) * logits.shape[1] / logits.numel()
    allowed = info.eps * (exact_grad.abs() + info.tiny) + 1e-5 * (2 * cancelled + exact_grad.abs())
    loss_is_right = (loss - exact).abs() <= (info.eps + 1e-5) * exact
    return bool(loss_is_right and ((grad - exact_grad).abs() <= allowed).all())


def _linear_form_agrees(device: str, fp8_backward: bool = False) -> bool:
    """In bfloat16, and large enough to take our own GEMM where there is one."""
    shapes = (300, 72), (8200, 72)
    leaves = [torch.randn(shape, device=device).div(2).bfloat16() for shape in shapes]
    wide = [leaf.double().requires_grad_() for leaf in leaves]
    logits = torch.nn.functional.linear(*wide)
    labels = _labels_for(logits)
    exact = torch.nn.functional.cross_entropy(logits, labels)
    input, weight = (leaf.requires_grad_() for leaf in leaves)
    loss = softmax_xent.linear_cross_entropy(input, weight, labels, fp8_backward=fp8_backward)
    ours = loss.detach(), *torch.autograd.grad(loss, leaves)
    pairs = zip(ours, (exact.detach(), *torch.autograd.grad(exact, wide)), strict=True)
    return all((own - right).norm() <= 2**-7 * right.norm() for own, right in pairs)


def _find_mismatches(device: str) -> list[str]:
    mismatches = []
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for shape in _SHAPES:
            logits = 3 * torch.randn(shape, dtype=dtype, device=device)
            targets = {"labels": _labels_for(logits), "probabilities": logits.flip(1).softmax(1)}
            for kind, target in targets.items():
                if not _agrees(logits, target):
                    mismatches.append(f"{shape} {dtype} with {kind}")
    if gemm_hopper.runs_on(torch.device(device)) and not _linear_form_agrees(device, True):
        mismatches.append("the linear form with fp8_backward")
    if not _linear_form_agrees(device):
        mismatches.append("the linear form")
    return mismatches


def _milliseconds(function: Callable[[Tensor, Tensor], Tensor], logits: Tensor) -> float:
    labels = _labels_for(logits)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(5):
            torch.autograd.grad(function(logits, labels), logits)
        if logits.is_cuda:
            torch.cuda.synchronize(logits.device)
        times.append((time.perf_counter() - start) / 5)
    return 1e3 * statistics.median(times)


def _check_device(device: str) -> bool:
    print(f"{device}: {hardware(device)}")
    try:
        mismatches = _find_mismatches(device)
    except RuntimeError as error:
        print(f"  FAILED: {error}")
        return False
    if mismatches:
        print(f"  FAILED: differs from the reference on {'; '.join(mismatches)}")
        return False
    print("  loss and gradient agree with the reference")
    if gemm_hopper.runs_on(torch.device(device)):
        print(f"  the linear form takes our own GEMM in bfloat16: {_C.last_gemm_plan()}")
        print("  fp8_backward runs here, and agrees with the reference")
    else:
        print("  the linear form takes torch's GEMM")
        print("  fp8_backward does not run here: it needs an H100 or H200, and a build for them")
    rows, dtype = (128, torch.float32) if device == "cpu" else (4096, torch.bfloat16)
    logits = (3 * torch.randn(rows, 32000, dtype=dtype, device=device)).requires_grad_()
    ours = _milliseconds(softmax_xent.cross_entropy, logits)
    theirs = _milliseconds(torch.nn.functional.cross_entropy, logits)
    print(f"  {rows} x 32000 {dtype}, forward and backward: {ours:.2f} ms, torch {theirs:.2f} ms")
    return True


def main() -> int:
    argparse.ArgumentParser(prog="python -m softmax_xent", description=__doc__).parse_args()
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    print(f"softmax_xent {softmax_xent.__version__}, {versions}")
    print(f"GPU kernels: {_C.CUDA_BUILD or 'not built'}")
    print(f"GEMM for sm_90a: {'built' if _C.HAS_GEMM else 'not built'}")
    print(f"CPU instruction sets: {', '.join(_C.instruction_sets())}")
    torch.manual_seed(0)
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    passed = [_check_device(device) for device in devices]
    return 0 if all(passed) else 1
