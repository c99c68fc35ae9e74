"""Puts our functions in the place of TRL's private ones, once those are seen to be as expected."""

import importlib
import inspect
import warnings
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from softmax_xent._transformers import trl_functions

_LOG_PROBS = "trl.trainer.utils", "_ChunkedLogProbFunction"
# Not the autograd.Function within it, whose unreduced result would cost two more GEMMs.
_DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"

# Each module, name and value of TRL's that ours has replaced.
replaced: list[tuple[ModuleType, str, Any]] = []


class _Differs(Exception):
    """Says how the installed TRL differs from what we know."""


def install() -> None:
    if replaced:
        return
    try:
        found = [_find(*place) for place in (_LOG_PROBS, _DIVERGENCE)]
        log_probs, divergence = (value for *_, value in found)
        _check_parameters(log_probs.forward, trl_functions.log_probs, skipped=1)
        _check_parameters(divergence, trl_functions.divergence, skipped=0)
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            _check_results(log_probs.apply, divergence)
    except Exception as error:  # whatever another TRL raises, training must go on without us
        version = importlib.import_module("trl").__version__
        warnings.warn(
            f"softmax_xent.trl.enable() changed nothing, since TRL {version} differs from 1.20 "
            f"({type(error).__name__.lstrip('_')}: {error})",
            stacklevel=3,
        )
        return
    ours = (
        SimpleNamespace(apply=_with_fallback(trl_functions.log_probs, log_probs.apply)),
        _with_fallback(trl_functions.divergence, divergence),
    )
    for (module, name, _), value in zip(found, ours, strict=True):
        setattr(module, name, value)
    replaced.extend(found)


def remove() -> None:
    while replaced:
        setattr(*replaced.pop())


def _with_fallback(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    reported: set[str] = set()

    def function(*arguments: Any, **keywords: Any) -> Any:
        try:
            return ours(*arguments, **keywords)
        except trl_functions.Unserved as cause:
            if str(cause) not in reported:
                reported.add(str(cause))
                message = f"softmax_xent leaves a call to TRL's own function, since {cause}"
                warnings.warn(message, stacklevel=2)
        return theirs(*arguments, **keywords)

    return function


def _find(module_name: str, name: str) -> tuple[ModuleType, str, Any]:
    module = importlib.import_module(module_name)
    value = getattr(module, name)
    # Its definition or import is one mention. Without a call too, ours would be passed by.
    call = f"{name}.apply(" if inspect.isclass(value) else f"= {name}("
    if call not in inspect.getsource(module):
        raise _Differs(f"{module_name} does not call {name}")
    return module, name, value


def _check_parameters(theirs: Callable[..., Any], ours: Callable[..., Any], skipped: int) -> None:
    found, expected = (
        [(p.name, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (theirs, ours)
    )
    if found[skipped:] != expected:
        raise _Differs(f"{theirs.__qualname__} takes {[name for name, _ in found[skipped:]]}")


def _check_results(log_probs: Callable[..., Any], divergence: Callable[..., Any]) -> None:
    """Runs both sides on a tiny layer, since a convention can change under the same names."""
    numbers = torch.arange(68, dtype=torch.float32).square().sin() * 2  # draws no random number
    hidden, weight, bias, teacher = numbers.split([12, 28, 7, 21])
    hidden, weight, teacher = hidden.view(3, 4), weight.view(7, 4), teacher.view(7, 3)
    targets, ids = torch.tensor([1, 6, 3]), torch.tensor([[1, 2, -1], [0, 6, 5], [3, 3, 4]])
    mask = torch.tensor([[1, 0, 1]])
    outputs = "log_probs", *trl_functions.OPTIONAL_OUTPUTS
    scoring = hidden, weight, bias, targets, 0.7, 4, 3.0, 1.3, outputs
    layers = hidden[None], hidden[None, :, :3], weight, teacher
    distilling = *layers, mask, 0.3, 5, bias, None, 1.3, 0.8, 3.0, None, 1.5
    calls: list[tuple[Any, Any, tuple[Any, ...]]] = [
        (log_probs, trl_functions.log_probs, (*scoring, None, None)),
        (log_probs, trl_functions.log_probs, (*scoring, ids, ids.flip(1))),
        (divergence, trl_functions.divergence, distilling),
    ]
    for theirs, ours, arguments in calls:
        pairs = zip(theirs(*arguments), ours(*arguments), strict=True)
        if not all(_are_close(*pair) for pair in pairs):
            raise _Differs(f"its {ours.__name__} has other values")


def _are_close(theirs: Tensor | None, ours: Tensor | None) -> bool:
    if theirs is None or ours is None:
        return theirs is ours
    return theirs.shape == ours.shape and torch.allclose(theirs.float(), ours.float(), atol=1e-2)
