"""Takes deferred logits past the hooks with which DeepSpeed's ZeRO-3 surrounds every module.

One hook passes a module's output through an autograd.Function, whose backward gathers the module's
weights. That would make the logits. So it gets an empty tensor, and the first gradient of the
head's operands runs its backward.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._deferred.tensor import Deferred
from softmax_xent._runtime import torch_private
from softmax_xent._transformers import head
from softmax_xent._transformers.call import Call, running


@contextlib.contextmanager
def hidden_from_hooks(call: Call) -> Iterator[None]:
    hidden: list[Deferred] = []

    def hide(module: nn.Module, inputs: Any, output: Any) -> Any:
        is_this_call = running.calls and running.calls[-1] is call
        if not is_this_call or not isinstance(output, Deferred) or output.source.is_real:
            return None
        hidden.append(output)
        return output.state.plain.new_empty(0, requires_grad=output.requires_grad)

    def reveal(module: nn.Module, inputs: Any, output: Any) -> Any:
        if not (running.calls and running.calls[-1] is call and hidden):
            return None
        logits = hidden.pop()
        if output.grad_fn is not None:
            torch.autograd.graph.register_multi_grad_hook(
                logits.operands(), functools.partial(_run_backward_of, output), mode="any"
            )
        return logits

    with contextlib.ExitStack() as stack:
        for module in call.in_zero3:
            stack.enter_context(module.register_forward_hook(hide, prepend=True))
            stack.enter_context(module.register_forward_hook(reveal))
        for linear in call.heads:
            vars(linear)["forward"] = functools.partial(_forward, linear)
            stack.callback(vars(linear).pop, "forward")
        yield


def _run_backward_of(output: Any, _: object) -> None:
    output.grad_fn.apply(torch.empty_like(output))


def _forward(linear: Any, input: Tensor) -> Tensor:
    """Defers a head's logits directly. Marking its input does not work here: ZeRO-3's pre-hooks
    would undo the mark, and it may have replaced `F.linear`."""
    marked = head.marked_for_call(linear, input)
    if marked is None:
        return nn.Linear.forward(linear, input)
    logits: Tensor = torch_private.linear(marked, linear.weight, linear.bias)
    return logits
