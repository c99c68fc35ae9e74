"""Log-probabilities over sharded classes: each rank's checks, and the call."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from softmax_xent._cross_entropy.linear_checks import Operands
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear import checks as linear_checks
from softmax_xent._linear import layer as linear
from softmax_xent._log_probs import functional
from softmax_xent._log_probs.checks import check_arguments
from softmax_xent._log_probs.op import Settings
from softmax_xent._log_probs.temperature import check_values
from softmax_xent._parallel import agreement, op
from softmax_xent._parallel.bad_labels import warning_of_bad_ids
from softmax_xent._runtime import checks
from softmax_xent._runtime.op import Op
from softmax_xent._runtime.padding import with_classes
from softmax_xent._runtime.shard import Shard
from softmax_xent._stats import with_stats

_SIGNATURE = inspect.signature(functional.log_probs)
_LINEAR_SIGNATURE = inspect.signature(functional.linear_log_probs)
_OF_HEAD = "memory_limit", "skip_ignored", "fp8_backward", "accumulate_main_grad"


def of_logits(
    input: Tensor,
    target: Tensor,
    classes: int,
    offset: int | None,
    group: Any,
    given: dict[str, Any],
) -> Any:
    support = given.get("support")

    def check() -> tuple[tuple[Settings, Tensor | None], agreement.Call]:
        keywords = _with_defaults(_SIGNATURE, input, target, **given)
        checks.check_tensor("input", input, input)
        dim = checks.class_axis(checks.as_integer("dim", keywords["dim"]), input.dim())
        shard = Shard.of(input.shape[dim], classes, offset, group)
        whole = with_classes(checks.metadata("input", input), dim, shard.all_classes)
        options, temperature = check_arguments(input, whole, target, **keywords)
        _check_temperature(temperature, target, options)
        op.check_plain(input, target, temperature, support)
        call = agreement.Call(
            shard, input, target, None, options, temperature=temperature, support=support
        )
        return (Settings(op.for_shard(options, input, shard), shard), temperature), call

    settings, temperature = agreement.check_on_all_ranks(check, group, input)
    logits = functional.with_adjacent_classes(input, settings.options.dim)

    def run(ids: Tensor) -> Sequence[Tensor]:
        sharded: Op[Settings] = op.sharded_form_of(functional.op_for(settings.options))
        return sharded.run_eager(settings, (logits, ids, temperature))

    return _results(run, input, target, classes, settings.options, given)


def of_layer(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    classes: int,
    offset: int | None,
    group: Any,
    reduce_input_grad: bool,
    given: dict[str, Any],
) -> Any:
    bias, support = given.get("linear_bias"), given.get("support")

    def check() -> tuple[tuple[linear.Settings, Tensor | None], agreement.Call]:
        keywords = _with_defaults(_LINEAR_SIGNATURE, input, weight, target, **given)
        logits = linear_checks.check_layer(input, weight, keywords.pop("linear_bias"))
        of_head = {name: keywords.pop(name) for name in _OF_HEAD}
        shard = Shard.of(len(weight), classes, offset, group)
        whole = with_classes(logits, input.dim() - 1, shard.all_classes)
        options, temperature = check_arguments(input, whole, target, -1, **keywords)
        _check_temperature(temperature, target, options)
        op.check_plain(input, weight, bias, target, temperature, support)
        settings = linear_checks.check_settings(
            weight, whole, options, **of_head, shard=shard, reduce_input_grad=reduce_input_grad
        )
        ids = functional.all_ids(target, support, input.dim(), options)
        call = op.describe_linear_call(
            Operands(input, weight, bias, ids, None, None, None), settings
        )
        call = call._replace(target=target, temperature=temperature, support=support)
        return (settings, temperature), call

    settings, temperature = agreement.check_on_all_ranks(check, group, input)

    def run(ids: Tensor) -> Sequence[Tensor]:
        sharded: Op[linear.Settings] = op.sharded_form_of(
            functional.linear_op_for(settings.options)
        )
        return sharded.run_eager(settings, (input, weight, bias, ids, temperature))

    return _results(run, input, target, classes, settings.options, given)


def _check_temperature(temperature: Tensor | None, target: Tensor, options: Options) -> None:
    """Checks the temperature early, since the Op's own check would leave other ranks waiting."""
    if temperature is not None:
        has_ids = target.dim() > temperature.dim()
        check_values(
            temperature.unsqueeze(options.dim) if has_ids else temperature,
            target,
            options.ignore_index,
        )


def _with_defaults(signature: inspect.Signature, *tensors: Any, **given: Any) -> dict[str, Any]:
    call = signature.bind(*tensors, **given)
    call.apply_defaults()
    return call.kwargs


def _results(
    run: Callable[[Tensor], Sequence[Tensor]],
    input: Tensor,
    target: Tensor,
    classes: int,
    options: Options,
    given: dict[str, Any],
) -> Any:
    results = functional.with_ids_last(
        lambda ids: warning_of_bad_ids(run, ids, classes, options),
        target, given.get("support"), input.dim(), options,
    )  # fmt: skip
    return with_stats(results) if given.get("return_stats") else results[0]
