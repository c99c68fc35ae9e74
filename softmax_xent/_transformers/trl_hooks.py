"""Puts our functions in the place of TRL's private ones, once those are seen to be as expected."""

import importlib
import inspect
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from softmax_xent._transformers import trl_functions

_LOG_PROBS = "trl.trainer.utils", "_ChunkedLogProbFunction"
# We replace this function and not the autograd.Function inside it. That one is unreduced, which
# would cost two more GEMMs.
_DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"

# Each module, name and value of TRL's that ours has replaced.
replaced: list[tuple[ModuleType, str, Any]] = []


class _Differs(Exception):
    """Says how the installed TRL differs from what we know."""


class _Replacement:
    """Stands in for one of TRL's functions. TRL adds keywords over time, so this binds each call by
    name. A call goes to TRL's own function if it sets a keyword that ours lacks."""

    def __init__(
        self, ours: Callable[..., Any], theirs: Callable[..., Any], signature: inspect.Signature
    ) -> None:
        self.ours, self.theirs, self.signature = ours, theirs, signature
        known = inspect.signature(ours).parameters
        self._unknown = [p for p in signature.parameters.values() if p.name not in known]
        self._reported: set[str] = set()
        for each in self._unknown:
            if each.default is each.empty:
                raise _Differs(f"its {ours.__name__} has a new parameter, {each}")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self.serve(*arguments, **keywords)
        except trl_functions.Unserved as cause:
            if str(cause) not in self._reported:
                self._reported.add(str(cause))
                message = f"softmax_xent leaves a call to TRL's own function, since {cause}"
                warnings.warn(message, stacklevel=2)
        return self.theirs(*arguments, **keywords)

    apply = __call__  # as TRL calls an autograd.Function

    def serve(self, *arguments: Any, **keywords: Any) -> Any:
        call = self.signature.bind(*arguments, **keywords)
        call.apply_defaults()
        for each in self._unknown:
            value = call.arguments.pop(each.name)
            if type(value) is not type(each.default) or value != each.default:
                raise trl_functions.Unserved(f"it sets {each.name}, which we do not know")
        return self.ours(**call.arguments)

    def in_order(self, **values: Any) -> list[Any]:
        """Returns TRL's positional arguments, from those of `values` that it takes."""
        positional = (p for p in self.signature.parameters.values() if p.kind is not p.KEYWORD_ONLY)
        return [values.get(each.name, each.default) for each in positional]


def install(**options: Any) -> None:
    if not replaced:
        trl_functions.options.clear()  # the check runs without them
        _replace()
    trl_functions.options.update(options)


def _replace() -> None:
    try:
        found = [_find(*place) for place in (_LOG_PROBS, _DIVERGENCE)]
        log_probs, divergence = (value for *_, value in found)
        _, *parameters = inspect.signature(log_probs.forward).parameters.values()  # less its ctx
        ours = (
            _Replacement(trl_functions.log_probs, log_probs.apply, inspect.Signature(parameters)),
            _Replacement(trl_functions.divergence, divergence, inspect.signature(divergence)),
        )
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            _check_results(*ours)
    except Exception as error:  # whatever another TRL raises, training must go on without us
        version = importlib.import_module("trl").__version__
        warnings.warn(
            f"softmax_xent.trl.enable() changed nothing, since TRL {version} differs from the "
            f"releases that we know ({type(error).__name__.lstrip('_')}: {error})",
            stacklevel=4,
        )
        return
    for (module, name, _), value in zip(found, ours, strict=True):
        setattr(module, name, value)
    replaced.extend(found)


def remove() -> None:
    while replaced:
        setattr(*replaced.pop())


def _find(module_name: str, name: str) -> tuple[ModuleType, str, Any]:
    module = importlib.import_module(module_name)
    value = getattr(module, name)
    # The module must still call the name, or our replacement would go unused.
    call = f"{name}.apply(" if inspect.isclass(value) else f"= {name}("
    if call not in inspect.getsource(module):
        raise _Differs(f"{module_name} does not call {name}")
    return module, name, value


def _check_results(log_probs: _Replacement, divergence: _Replacement) -> None:
    """Runs both sides on a tiny layer, since a convention can change under the same names."""
    numbers = torch.arange(68, dtype=torch.float32).square().sin() * 2  # draws no random number
    hidden, weight, bias, teacher = numbers.split([12, 28, 7, 21])
    hidden, weight, teacher = hidden.view(3, 4), weight.view(7, 4), teacher.view(7, 3)
    targets, ids = torch.tensor([1, 5, 3]), torch.tensor([[1, 2, -1], [0, 4, 5], [3, 3, 4]])
    scoring: dict[str, Any] = {
        "hidden": hidden, "weight": weight, "bias": bias, "targets": targets, "temperature": 0.7,
        "chunk_size": 4, "final_logit_softcapping": 3.0, "logit_scale": 1.3,
        "outputs": ("log_probs", *trl_functions.OPTIONAL_OUTPUTS),
    }  # fmt: skip
    with_ids = log_probs.in_order(**scoring, support_ids=ids, score_ids=ids.flip(1), vocab_size=6)
    distilling = divergence.in_order(
        student_hidden_states=hidden[None], teacher_hidden_states=hidden[None, :, :3],
        student_lm_head_weight=weight, teacher_lm_head_weight=teacher,
        completion_mask=torch.tensor([[1, 0, 1]]), beta=0.3, num_items_in_batch=5,
        student_lm_head_bias=bias, student_logit_scale=1.3, teacher_logit_scale=0.8,
        student_final_logit_softcapping=3.0, temperature=1.5, vocab_size=6,
    )  # fmt: skip
    calls = (log_probs, log_probs.in_order(**scoring)), (log_probs, with_ids)
    for function, arguments in *calls, (divergence, distilling):
        pairs = zip(function.theirs(*arguments), function.serve(*arguments), strict=True)
        if not all(_are_close(*pair) for pair in pairs):
            raise _Differs(f"its {function.ours.__name__} has other values")


def _are_close(theirs: Tensor | None, ours: Tensor | None) -> bool:
    if theirs is None or ours is None:
        return theirs is ours
    return theirs.shape == ours.shape and torch.allclose(theirs.float(), ours.float(), atol=1e-2)
