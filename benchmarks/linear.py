"""The linear layer with its loss: the implementations, the check of our result, and the timing."""

import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks import timing
from benchmarks.cases import LinearCase, Suite
from benchmarks.contenders import OURS, Loss, Unsupported, compile_for_each_shape
from benchmarks.measure import Result

LIMIT_MIB = 256
OURS_WITH_LIMIT = f"{OURS}, {LIMIT_MIB} MiB"
# A GPU's clock sinks as it heats up, so the implementations take turns.
TURNS = 3


def _unfused(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(input, weight).float(), labels)


def _torchs_chunked(case: LinearCase) -> Loss:
    options = vars(torch.nn)["LinearCrossEntropyOptions"]()
    return partial(vars(functional)["linear_cross_entropy"], options=options)


def _liger(case: LinearCase) -> Loss:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return partial(liger_fused_linear_cross_entropy)


def _cce(case: LinearCase) -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, filter_eps=None)


def _quack(case: LinearCase) -> Loss:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return partial(chunked_linear_cross_entropy, chunk_size=case.quack_chunk, tuned=False)


_GPU_PEERS = {
    "Liger": ("liger_kernel", _liger),
    "CCE": ("cut_cross_entropy", _cce),
    "quack": ("quack", _quack),
}


def installed() -> dict[str, Callable[[LinearCase], Loss]]:
    contenders: dict[str, Callable[[LinearCase], Loss]] = {
        OURS: lambda case: softmax_xent.linear_cross_entropy,
        OURS_WITH_LIMIT: lambda case: partial(
            softmax_xent.linear_cross_entropy, memory_limit=LIMIT_MIB << 20
        ),
        "torch": lambda case: _unfused,
        "torch.compile": lambda case: compile_for_each_shape(_unfused),
    }
    if hasattr(functional, "linear_cross_entropy"):
        contenders["F.linear_cross_entropy"] = _torchs_chunked
    return contenders | {name: make for name, (of, make) in _GPU_PEERS.items() if find_spec(of)}


def _step(loss_function: Loss, input: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    loss = loss_function(input, weight, labels)
    return [loss.detach(), *torch.autograd.grad(loss, (input, weight))]


def _in_float64(input: Tensor, weight: Tensor, labels: Tensor) -> list[Tensor]:
    input, weight = (tensor.detach().double().requires_grad_() for tensor in (input, weight))
    total = input.new_zeros(())
    for part, its_labels in zip(input.split(1024), labels.split(1024), strict=True):
        loss = functional.cross_entropy(part @ weight.T, its_labels, reduction="sum")
        loss = loss / (labels >= 0).sum()
        loss.backward()
        total += loss.detach()
    assert input.grad is not None
    assert weight.grad is not None
    return [total, input.grad, weight.grad]


def verify(case: LinearCase, *inputs: Tensor) -> None:
    """Norm-wise against float64, each gradient may be 1.1 times as far off as unfused torch's."""
    exact = _in_float64(*inputs)

    def errors(loss_function: Loss) -> list[float]:
        pairs = zip(_step(loss_function, *inputs), exact, strict=True)
        return [float((actual - wanted).norm() / wanted.norm()) for actual, wanted in pairs]

    _, *of_torch = errors(_unfused)
    allowed = [torch.finfo(case.dtype).eps, *(1.1 * error for error in of_torch)]
    for name in (OURS, OURS_WITH_LIMIT):
        ours = errors(installed()[name](case))
        if not all(error <= most + 1e-5 for error, most in zip(ours, allowed, strict=True)):
            raise AssertionError(f"{name}: the errors {ours} exceed {allowed}, so it was not timed")


def _bare_gemms(input: Tensor, weight: Tensor, labels: Tensor) -> Callable[[], object]:
    """On the rows that count, and on a number of classes that cuBLAS is quick at."""
    input, weight = input.detach()[labels >= 0], weight.detach()[: len(weight) // 8 * 8]

    def step() -> object:
        logits = input @ weight.T
        return logits @ weight, logits.T @ input

    return step


def measure(suite: Suite, case: LinearCase, names: list[str]) -> Result:
    inputs = case.make_inputs(suite.device)
    verify(case, *inputs)
    shape = f"{case.tokens}×{case.hidden}×{case.classes} {str(case.dtype).removeprefix('torch.')}"
    result = Result(case.name, shape, 0.0, floor="GEMMs")
    steps = {result.floor: _bare_gemms(*inputs)}
    for name, make in installed().items():
        with result.trying(name):
            wanted = name in names or name == OURS_WITH_LIMIT
            if not wanted or (name in _GPU_PEERS and suite.device != "cuda"):
                raise Unsupported
            step = partial(_step, make(case), *inputs)
            step()
            if suite.device == "cuda":
                result.extra_bytes[name] = timing.extra_memory(step)
            steps[name] = step

    if suite.device == "cuda":
        turns = [
            [timing.by_events_under_load(step) for step in steps.values()] for _ in range(TURNS)
        ]
        times = [statistics.median(own) for own in zip(*turns, strict=True)]
    else:
        times = timing.by_host_in_turns(list(steps.values()), TURNS)
    result.ms = dict(zip(steps, times, strict=True))
    result.floor_ms = result.ms.pop(result.floor)
    return result
