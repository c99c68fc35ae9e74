"""Runs a model that need not be patched, and hands its logits, still deferred, to a function.

That function runs within the forward that DDP and FSDP wrap. They then see its results as the
model's output, and the head's weight is still gathered.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._deferred import sharding
from softmax_xent._deferred.tracing import warn
from softmax_xent._runtime import torch_private
from softmax_xent._transformers import head
from softmax_xent._transformers.call import Call, running
from softmax_xent._transformers.forward import run_within

Reader = Callable[[Tensor], Sequence[Tensor]]
_lock = threading.Lock()


def read_logits(
    wrapper: nn.Module,
    model: Any,
    inputs: dict[str, Any],
    reader: Reader,
    function_name: str,
    keeps_weight: bool = False,
) -> Sequence[Tensor]:
    """Returns `reader(wrapper(**inputs).logits)`, where `wrapper` is or holds `model`.

    `keeps_weight` says that the reader uses the head's weight after the model has returned.
    """
    inner, is_sharded = _within_parallelism(wrapper)
    call = Call()
    results: list[Sequence[Tensor]] = []
    call.read_model = model
    head.find_heads(call, model, inner)
    # A hook on `inner` may change the logits, and a replica would run the original's forward.
    from_outside = (
        torch.compiler.is_compiling()
        or head.has_foreign_hooks(inner)
        or isinstance(inner, nn.DataParallel)
    )
    call.copies_weight |= is_sharded and (keeps_weight or from_outside)
    read = functools.partial(_run_and_read, call, reader, results)
    with head.hooked_heads(call):
        if from_outside:
            output = read(lambda: wrapper(**inputs))
        else:
            with _around_next_forward(inner, read):
                output = wrapper(**inputs)
    chosen = _as_returned(output, results.pop()) if results else reader(_logits_in(output))
    call.close()

    cause = call.why_logits_were_made()
    what = f"made its logits, since {cause}" if cause else "skipped its logits"
    if (loss := getattr(model, "_softmax_xent_loss", None)) is not None:
        loss.explanation = f"In {function_name}, this {type(model).__name__} {what}."
    if cause:
        warn(f"In softmax_xent.{function_name}, this {type(model).__name__} {what}.")
    return chosen


def _within_parallelism(module: nn.Module) -> tuple[nn.Module, bool]:
    """Unwraps DDP, FSDP, DeepSpeed and `torch.compile`, which return the output as it is. Also
    returns whether FSDP was among them."""
    is_sharded = False
    while True:
        module = torch_private.without_compiler(module)
        is_sharded |= sharding.is_fsdp_module(module)
        is_wrapper = head.is_fsdp1(module) or type(module).__name__ == "DeepSpeedEngine"
        if not is_wrapper and not isinstance(module, nn.parallel.DistributedDataParallel):
            return module, is_sharded
        module = module.module  # type: ignore[assignment]


def _run_and_read(
    call: Call, reader: Reader, results: list[Sequence[Tensor]], forward: Callable[[], Any]
) -> tuple[Tensor, ...]:
    results.append(reader(_logits_in(run_within(call, forward))))
    return tuple(results[0])


@contextlib.contextmanager
def _around_next_forward(module: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Only this thread's call goes through `around`. Other threads may be using the module."""
    attributes = vars(module)
    with _lock:
        own = attributes.get("forward")
        installs = getattr(own, "func", None) is not _forward_or_read
        if installs:
            attributes["forward"] = functools.partial(_forward_or_read, module.forward)
    running.around_forward = around
    try:
        yield
    finally:
        running.around_forward = None
        if installs and own is None:
            del attributes["forward"]
        elif installs:
            attributes["forward"] = own


def _forward_or_read(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    around, running.around_forward = running.around_forward, None
    if around is None:
        return forward(*arguments, **keywords)
    return around(lambda: forward(*arguments, **keywords))


def _as_returned(output: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """Returns the results as the wrapper returned them, since DDP may need their gradient to pass
    through its output. Where FSDP has cast one to another dtype, it returns the original."""
    pairs = zip(output, results, strict=True)
    return [returned if returned.dtype == own.dtype else own for returned, own in pairs]


def _logits_in(output: Any) -> Tensor:
    if isinstance(output, dict):
        logits = output.get("logits", output.get("prediction_logits"))
    else:  # a loss may come first
        values = output if isinstance(output, tuple) else (output,)
        logits = next((v for v in values[:2] if isinstance(v, Tensor) and v.dim()), None)
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"the model returned a {type(output).__name__} without logits; it needs a language "
            "model's head"
        )
    return logits
