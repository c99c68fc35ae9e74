"""The linear layer with its loss: the check of our result, and the timing."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks import linear_contenders, sharing, timing
from benchmarks.cases import LinearCase, Suite
from benchmarks.contenders import OURS, Step, Unsupported
from benchmarks.linear_contenders import Inputs, Objective
from benchmarks.measure import Result

# A GPU's clock sinks as it heats up, so the implementations take turns.
TURNS = 2
HOST_TURNS = 7  # a host's speed drifts more
# The check takes this many logits at a time, since all of them in float64 may not fit.
CHECKED_LOGITS = 1 << 28
FP8_ERROR = 6e-3


def make_inputs(case: LinearCase, device: str) -> Inputs:
    input, weight, labels = case.make_inputs(device)
    bias = torch.randn_like(weight[:, 0]).requires_grad_() if case.option == "bias" else None
    if case.ids > 1:
        labels = torch.randint(case.classes, (case.tokens, case.ids), device=device)
    with torch.no_grad():
        log_probs = softmax_xent.linear_log_probs(
            input, weight, **linear_contenders.ids_of(case, labels)
        )
    # A third of the ratios lie beyond the clip, and none so near it that a rounding decides.
    offsets = (torch.randint_like(log_probs, 3) - 1) * 0.5
    policy = log_probs + offsets, torch.randn_like(log_probs)
    if not case.teacher_hidden:
        return Inputs(input, weight, bias, labels, *policy)
    teacher = replace(case, hidden=case.teacher_hidden, gradients=0).make_inputs(device)
    return Inputs(input, weight, bias, labels, *policy, teacher[:2])


def _step(case: LinearCase, objective: Objective, inputs: Inputs) -> list[Tensor]:
    with torch.autocast(inputs.input.device.type, case.dtype) if case.autocast else nullcontext():
        loss = objective(inputs)
    scaled = loss if case.loss_scale == 1 else loss * case.loss_scale
    leaves = [tensor for tensor in inputs[:3] if tensor is not None and tensor.requires_grad]
    return [loss.detach(), *(torch.autograd.grad(scaled, leaves) if leaves else [])]


def _in_parts(case: LinearCase, inputs: Inputs, dtype: torch.dtype) -> list[Tensor]:
    """Runs torch's objective in `dtype`, and adds up the parts in float64."""

    def leaf(tensor: Tensor) -> Tensor:  # with the values that the GEMMs see under autocast
        return tensor.detach().to(case.dtype).to(dtype).requires_grad_(tensor.requires_grad)

    input, weight = leaf(inputs.input), leaf(inputs.weight)
    bias = None if inputs.bias is None else leaf(inputs.bias)
    teacher = [tensor.to(dtype) for tensor in inputs.teacher]
    totals: list[Tensor] = []
    count = max(CHECKED_LOGITS // case.classes, 1)
    for first in range(0, case.tokens, count):
        rows = slice(first, first + count)

        def share(_: Inputs, rows: slice = rows) -> Tensor:
            labels, old, advantages = (tensor[rows] for tensor in inputs[3:6])
            own_teacher = (teacher[0][rows], teacher[1]) if teacher else ()
            part = Inputs(input[rows], weight, bias, labels, old, advantages, own_teacher)
            counted = (part.labels >= 0).sum().double() / (inputs.labels >= 0).sum()
            return linear_contenders.in_torch(case)(part) * counted

        leaves = Inputs(input, weight, bias, *inputs[3:])
        results = _step(replace(case, autocast=False), share, leaves)
        totals = totals or [torch.zeros_like(each, dtype=torch.float64) for each in results]
        for total, result in zip(totals, results, strict=True):
            total += result
    return totals


def verify(case: LinearCase, inputs: Inputs) -> None:
    """Norm-wise against float64, each gradient may be 1.1 times as far off as unfused torch's.
    In bfloat16 it may also be off by the three roundings of our own GEMM, which are 3e-3.
    With FP8 the bar is `FP8_ERROR`."""
    exact = _in_parts(case, inputs, torch.float64)

    def errors(results: list[Tensor]) -> list[float]:
        pairs = zip(results, exact, strict=True)
        return [float((actual - wanted).norm() / wanted.norm()) for actual, wanted in pairs]

    _, *of_torch = errors(_in_parts(case, inputs, case.dtype))
    least = 3e-3 if case.dtype == torch.bfloat16 else 0
    allowed = [torch.finfo(case.dtype).eps, *(max(1.1 * error, least) for error in of_torch)]
    for name, make in (
        {OURS: linear_contenders.ours} | linear_contenders.our_variants(case)
    ).items():
        ours = errors(_step(case, make(case), inputs))
        is_fp8 = name.startswith(linear_contenders.OURS_IN_FP8)
        bars = [allowed[0], *[FP8_ERROR] * len(of_torch)] if is_fp8 else allowed
        if not all(error <= most + 1e-5 for error, most in zip(ours, bars, strict=True)):
            raise AssertionError(f"{name}: the errors {ours} exceed {bars}, so it was not timed")


def _bare_gemms(case: LinearCase, inputs: Inputs) -> Callable[[], object]:
    """On the rows that count, and on sizes that cuBLAS is quick at."""
    classes, hidden = case.classes // 8 * 8, case.hidden // 8 * 8
    counts = inputs.labels.view(case.tokens, -1)[:, 0] >= 0
    input = inputs.input.detach()[counts, :hidden].to(case.dtype)
    weight = inputs.weight.detach()[:classes, :hidden].to(case.dtype).contiguous()

    def step() -> object:
        if inputs.teacher:
            functional.linear(*inputs.teacher)
        logits = input @ weight.T
        return case.gradients > 0 and logits @ weight, case.gradients > 1 and logits.T @ input

    return step


def measure(suite: Suite, case: LinearCase, names: list[str]) -> Result:
    inputs = make_inputs(case, suite.device)
    verify(case, inputs)
    shape = f"{case.tokens}×{case.hidden}×{case.classes} {str(case.dtype).removeprefix('torch.')}"
    result = Result(case.name, shape, 0.0, floor="GEMMs")
    steps = {result.floor: _bare_gemms(case, inputs)}
    wanted = {name: make for name, make in linear_contenders.installed().items() if name in names}
    limited = linear_contenders.our_variants(case)
    for name, make in ({OURS: wanted[OURS]} | limited | wanted).items():
        with result.trying(name):
            if name in linear_contenders.GPU_PEERS and suite.device != "cuda":
                raise Unsupported
            step = partial(_step, case, make(case), inputs)
            step()
            if suite.device == "cuda":
                result.extra_bytes[name] = timing.extra_memory(step)
            steps[name] = step

    if suite.device == "cuda":
        clocks: dict[str, Callable[[Step], float]] = {
            "events": timing.by_events_under_load,
            "host": timing.by_wall_clock,
            "shared": partial(sharing.by_events_beside_a_kernel, held_sms=case.held_sms),
        }
        clock, count = clocks[suite.clock], HOST_TURNS if suite.clock == "host" else TURNS
        turns = [[clock(step) for step in steps.values()] for _ in range(count)]
        times = [statistics.median(own) for own in zip(*turns, strict=True)]
    else:
        times = timing.by_host_in_turns(list(steps.values()), TURNS)
    result.ms = dict(zip(steps, times, strict=True))
    result.floor_ms = result.ms.pop(result.floor)
    return result
