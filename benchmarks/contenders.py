"""Each implementation as a step: forward, and backward through autograd."""

import itertools
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks.cases import Case, Inputs

Loss = Callable[..., Tensor]
Step = Callable[[], object]

OURS = "softmax_xent"


class Unsupported(Exception):
    """The implementation has no such feature."""


def training_step(
    loss_function: Loss, case: Case, inputs: Inputs
) -> Callable[[], tuple[Tensor, Tensor | None]]:
    logits, target, options = inputs
    upstreams = itertools.cycle(case.upstreams)
    if case.autocast:
        loss_function = torch.autocast(logits.device.type, case.dtype)(loss_function)

    def step() -> tuple[Tensor, Tensor | None]:
        leaf = _Intermediate.apply(logits) if case.inplace else logits
        loss = scaled = loss_function(leaf, target, **options)
        if not case.gradient:
            return loss, None
        if case.reduction == "none":
            scaled = loss.sum()
        if case.upstreams:
            scaled = scaled * next(upstreams)
        return loss, torch.autograd.grad(scaled, leaf)[0]

    return step


class _Intermediate(torch.autograd.Function):
    """Makes the logits look like a layer's output, which may be overwritten, at no cost."""

    @staticmethod
    def forward(ctx: object, logits: Tensor) -> Tensor:
        return logits.detach()


def _needs_plain_rows(case: Case, inputs: Inputs) -> None:
    logits = inputs.logits
    if not logits.is_cuda or logits.dim() != 2 or case.target_dtype or not logits.is_contiguous():
        raise Unsupported


def _ours(case: Case, inputs: Inputs) -> list[Loss]:
    if case.inplace:
        return [partial(softmax_xent.cross_entropy, inplace_backward=True)]
    return [_compile(softmax_xent.cross_entropy) if case.compiled else softmax_xent.cross_entropy]


def _compiled(case: Case, inputs: Inputs) -> list[Loss]:
    return [_compile(functional.cross_entropy)]


def _compile(loss: Loss) -> Loss:
    # Every shape gets its own graph, and keeps it for the rest of the process.
    limits = torch._dynamo.config
    limits.recompile_limit = limits.accumulated_recompile_limit = 10_000
    return torch.compile(partial(loss), dynamic=False, fullgraph=True)


def _liger(case: Case, inputs: Inputs) -> list[Loss]:
    _needs_plain_rows(case, inputs)
    from liger_kernel.transformers.functional import liger_cross_entropy

    return [partial(liger_cross_entropy, in_place=in_place) for in_place in (False, True)]


def _quack(case: Case, inputs: Inputs) -> list[Loss]:
    _needs_plain_rows(case, inputs)
    if case.smoothing:
        raise Unsupported
    from quack.cross_entropy import cross_entropy

    return [partial(cross_entropy, inplace_backward=case.inplace)]


def installed() -> dict[str, Callable[[Case, Inputs], list[Loss]]]:
    """Each name gives the settings to try, of which the fastest counts."""
    contenders: dict[str, Callable[[Case, Inputs], list[Loss]]] = {
        OURS: _ours,
        "torch": lambda case, inputs: [functional.cross_entropy],
        "torch.compile": _compiled,
    }
    if find_spec("liger_kernel"):
        contenders["Liger"] = _liger
    if find_spec("quack"):
        contenders["quack"] = _quack
    return contenders
