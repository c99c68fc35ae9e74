"""Each implementation as a step: forward, and backward through autograd."""

import itertools
import sys
import types
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks.cases import Case, Inputs

Loss = Callable[..., Any]
Step = Callable[[], object]

OURS = "softmax_xent"


class Unsupported(Exception):
    """The implementation has no such feature."""


def prepare_trl() -> None:
    if not find_spec("trl"):
        raise Unsupported
    if not find_spec("datasets"):
        # TRL's kernels take one helper for sharded weights from a module that needs this package.
        helpers = types.ModuleType("trl.trainer.utils")
        vars(helpers)["maybe_gather_lm_head_ctx"] = lambda *_: nullcontext()
        sys.modules.setdefault(helpers.__name__, helpers)


def torch_loss(
    logits: Tensor,
    target: Tensor,
    *,
    reduction: str,
    sample_weight: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_stats: bool = False,
    **options: Any,
) -> Any:
    """What a user of torch writes for the options that it lacks, where every row counts alike."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    z = z if logit_scale == 1 else z * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    rows = functional.cross_entropy(z, target, reduction="none", **options)
    rows = rows + z_loss * z.logsumexp(1).square() if z_loss else rows
    rows = rows if sample_weight is None else rows * sample_weight
    loss = rows.mean() if reduction == "mean" else rows
    if not return_stats:
        return loss
    z = z.detach()
    logsumexp = z.logsumexp(1)
    return loss, (logsumexp, logsumexp - (z.softmax(1) * z).sum(1), z.argmax(1))


def training_step(
    loss_function: Loss, case: Case, inputs: Inputs
) -> Callable[[], tuple[Tensor, Tensor | None]]:
    logits, target, options = inputs
    upstreams = itertools.cycle(case.upstreams)
    if case.autocast:
        loss_function = torch.autocast(logits.device.type, case.dtype)(loss_function)

    def step() -> tuple[Tensor, Tensor | None]:
        leaf = _Intermediate.apply(logits) if case.inplace else logits
        result = loss_function(leaf, target, **options)
        loss = scaled = result[0] if isinstance(result, tuple) else result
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
    if case.extras or case.sample_weighted:
        raise Unsupported
    if not logits.is_cuda or logits.dim() != 2 or case.target_dtype or not logits.is_contiguous():
        raise Unsupported


def _ours(case: Case, inputs: Inputs) -> list[Loss]:
    if case.inplace:
        return [partial(softmax_xent.cross_entropy, inplace_backward=True)]
    return [
        compile_for_each_shape(softmax_xent.cross_entropy)
        if case.compiled
        else softmax_xent.cross_entropy
    ]


def _torch(case: Case, inputs: Inputs) -> list[Loss]:
    return [torch_loss if case.extras or case.sample_weighted else functional.cross_entropy]


def _compiled(case: Case, inputs: Inputs) -> list[Loss]:
    return [compile_for_each_shape(*_torch(case, inputs))]


def compile_for_each_shape(loss: Loss) -> Loss:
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


def _quack_in_one_pass(case: Case, inputs: Inputs) -> list[Loss]:
    """Its gradient is that of the sum of the losses. The time of scaling it is left out."""
    _needs_plain_rows(case, inputs)
    if case.smoothing or case.weighted or case.reduction != "mean":
        raise Unsupported
    if case.upstreams or not case.gradient:
        raise Unsupported
    from quack.cross_entropy import cross_entropy_fwd

    class OnePass(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, logits: Tensor, target: Tensor) -> Any:
            call = partial(cross_entropy_fwd, return_dx=True, inplace_backward=case.inplace)
            losses, ctx.grad = call(logits.detach(), target)
            return losses.mean()

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
            return ctx.grad, None

    return [lambda logits, target, reduction: OnePass.apply(logits, target)]


def installed() -> dict[str, Callable[[Case, Inputs], list[Loss]]]:
    """Each name gives the settings to try, of which the fastest counts."""
    contenders: dict[str, Callable[[Case, Inputs], list[Loss]]] = {
        OURS: _ours,
        "torch": _torch,
        "torch.compile": _compiled,
    }
    if find_spec("liger_kernel"):
        contenders["Liger"] = _liger
    if find_spec("quack"):
        contenders |= {"quack": _quack, "quack-one-pass": _quack_in_one_pass}
    return contenders
