"""Finds the linear layers of a model's head, and lets them defer their logits within a call.

A head keeps its class, on which quantisers and adapters match. A forward pre-hook marks its input,
and `F.linear` then returns the deferred tensor.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from softmax_xent._linear.checks import gemm_dtype
from softmax_xent._runtime import torch_private
from softmax_xent._transformers import deferred, sharding
from softmax_xent._transformers.call import Call, running
from softmax_xent._transformers.source import may_defer


class _MarkedInput(Tensor):
    plain: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is linear and running.calls:
            (marked, weight, bias), call = arguments, running.calls[-1]
            source, layer = call.source_for(marked.plain), (marked.plain, weight, bias)
            return deferred.stand_in_for(source, source.linear(layer, call.copies_weight))
        # Only a global hook gets here.
        arguments, keywords = torch_private.tree_map_only(
            _MarkedInput, lambda marked: marked.plain, (arguments, keywords or {})
        )
        return function(*arguments, **keywords)


def _mark_input(head: Any, arguments: tuple[Any, ...]) -> tuple[Tensor] | None:
    """It does nothing outside a call, or on a module to which a quantiser has copied it."""
    call = running.calls[-1] if running.calls else None
    if call is None or len(arguments) != 1 or not any(own is head for own in call.heads):
        return None
    if obstacle := _obstacle(call, arguments[0], head.weight, head.bias):
        call.obstacle = obstacle
        return None
    marked: _MarkedInput = arguments[0].as_subclass(_MarkedInput)
    marked.plain = arguments[0]
    return (marked,)


_mark_input.__module__ = "softmax_xent.hf"  # pickled models name it there


def _obstacle(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    if not call.is_in_own_grad_mode():
        return "its head ran in another grad mode, as under a reentrant checkpoint"
    if not may_defer(input, weight, bias):
        return (
            "its head ran under saved-tensor hooks, a transform or a tracer, on a tensor subclass, "
            "or on a device other than the CPU and CUDA"
        )
    # Operands that do not fit each other go to `F.linear`, which raises as it would unpatched.
    others, dtype = [weight] if bias is None else [weight, bias], gemm_dtype(input)
    fits = input.dim() >= 2 and input.shape[-1] == weight.shape[1]
    if fits and all(t.device == input.device and gemm_dtype(t) == dtype for t in others):
        return ""
    return "its head got no batch of hidden states that fit its weight"


def find_heads(call: Call, model: Any, outer: nn.Module) -> None:
    """Fills in the call's heads, or its obstacle. `outer` is or holds the transformers `model`.

    It runs at each call, since resizing the embedding or adding an adapter replaces the head.
    """
    head = model.get_output_embeddings()
    if head is None:
        call.obstacle = "get_output_embeddings() gives no head"
        return
    # PEFT's layers only call the modules within them, and combine the results.
    is_adapter = any(base.__module__.startswith("peft.") for base in type(head).__mro__)
    parts = list(head.modules()) if is_adapter else [head]
    classes = class_count(head)
    linears = [part for part in parts if _is_plain_linear(part) and _width(part) == classes]
    if not linears:
        call.obstacle = f"its head has the type {type(head).__name__}, and is no plain nn.Linear"
    elif any(is_watched(module) for module in (head, *linears)):
        call.obstacle = "its head has a hook or a forward of its own, as device_map gives it"
    else:
        call.heads = linears
        call.sharded = list(filter(sharding.is_sharded, (*_between(outer, head), *parts)))
        call.copies_weight = bool(call.sharded)


def class_count(head: Any) -> int | None:
    """An adapter's first linear layer is the one that it adapts."""
    linears = [] if head is None else [m for m in head.modules() if isinstance(m, nn.Linear)]
    return _width(linears[0] if linears else head)


def _width(layer: Any) -> int | None:
    """A new weight leaves `out_features` as it was. A packed or sharded one tells nothing."""
    weight = getattr(layer, "weight", None)
    is_whole = isinstance(weight, Tensor) and weight.dim() == 2 and weight.shape[1] > 1
    if isinstance(layer, nn.Linear) and is_whole and layer.weight.is_floating_point():
        return layer.weight.shape[0]
    return getattr(layer, "out_features", None)


def is_watched(module: nn.Module) -> bool:
    """Whatever wraps or hooks a head may change its output, or free its weight after the call."""
    return "forward" in vars(module) or has_foreign_hooks(module)


def has_foreign_hooks(module: nn.Module) -> bool:
    hooks = torch_private.hooks_of(module)
    return not all(hook is _mark_input or sharding.is_hook_of_fsdp(hook) for hook in hooks)


def _is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    return kind is nn.Linear or (sharding.is_sharded(module) and kind.__bases__[-1] is nn.Linear)


def _between(outer: nn.Module, head: nn.Module) -> list[nn.Module]:
    """Returns the modules below `outer` that hold `head`. A head lies near the top."""
    level: list[tuple[nn.Module, ...]] = [(outer,)]
    while level:
        deeper = []
        for path in level:
            for child in path[-1].children():
                if child is head:
                    return list(path[1:])
                if not isinstance(child, nn.ModuleList):
                    deeper.append((*path, child))
        level = deeper
    return []


def add_hook(head: nn.Module) -> None:
    head.register_forward_pre_hook(_mark_input)


def hook_heads(call: Call) -> list[nn.Module]:
    """Gives the call's heads the hook, which a compiler cannot do. Returns those that lacked it."""
    bare = [h for h in call.heads if not any(f is _mark_input for f in torch_private.hooks_of(h))]
    if bare and torch.compiler.is_compiling():
        call.obstacle = "the compiler met its head before hf.patch or an eager call did"
        return []
    for head in bare:
        add_hook(head)
    return bare


@contextlib.contextmanager
def hooked_heads(call: Call) -> Iterator[None]:
    bare = hook_heads(call)
    try:
        yield
    finally:
        for head in bare:
            unhook_heads(head)


def unhook_heads(model: nn.Module) -> None:
    for module in model.modules():
        torch_private.remove_forward_pre_hook(module, _mark_input)
