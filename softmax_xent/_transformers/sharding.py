"""Takes deferred logits past the hooks of a head that FSDP2 has sharded apart.

After a module's forward, FSDP2 may free its weight, and hooks its output so as to gather the weight
again for backward. A hook would make the logits. So the fused loss gets a copy of the weight, and
FSDP2 gets the head's operands for an output: every gradient of the logits passes through those.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from softmax_xent._transformers.call import Call, running
from softmax_xent._transformers.deferred import Deferred

_FSDP = "torch.distributed.fsdp"  # by name, since importing it takes most of a second


def is_sharded(module: nn.Module) -> bool:
    return any(base.__module__.startswith(_FSDP) for base in type(module).__mro__)


def is_hook_of_fsdp(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_FSDP)


@contextlib.contextmanager
def hidden_from_hooks(call: Call) -> Iterator[None]:
    hidden: list[Deferred] = []

    def hide(module: nn.Module, inputs: Any, output: Any) -> Any:
        is_this_call = running.calls and running.calls[-1] is call
        if not is_this_call or not isinstance(output, Deferred) or output.source.is_real:
            return None
        hidden.append(output)
        operands = [t for layer in output.source.layers for t in layer if t is not None]
        return [output.state.plain.new_empty(0), *operands]  # the first shows a cast of the output

    def reveal(module: nn.Module, inputs: Any, output: Any) -> Any:
        is_this_call = running.calls and running.calls[-1] is call
        return hidden.pop().to(output[0].dtype) if is_this_call and hidden else None

    with contextlib.ExitStack() as stack:
        for module in call.sharded:
            stack.enter_context(module.register_forward_hook(hide, prepend=True))
            stack.enter_context(module.register_forward_hook(reveal))
        yield
