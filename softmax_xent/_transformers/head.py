"""Finds the linear layers of a model's head, and lets them defer their logits within a call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._deferred import marking, sharding
from softmax_xent._deferred.fusion import Fusion
from softmax_xent._runtime import torch_private
from softmax_xent._transformers.call import Call, running


def _mark_input(head: Any, arguments: tuple[Any, ...]) -> tuple[Tensor] | None:
    if len(arguments) != 1 or (running.calls and running.calls[-1].in_zero3):
        return None
    marked = marked_for_call(head, arguments[0])
    return None if marked is None else (marked,)


_mark_input.__module__ = "softmax_xent.hf"  # pickled models name it there


def marked_for_call(head: Any, input: Tensor) -> Tensor | None:
    """Marks a head's input. Returns None outside a call, or if a quantiser has copied the hook to
    another module."""
    call = running.calls[-1] if running.calls else None
    if call is None or not any(own is head for own in call.heads):
        return None
    input = marking.unmarked(input)  # `fuse` may have marked it already
    if not call.is_in_own_grad_mode():
        call.obstacle = "its head ran in another grad mode, as under a reentrant checkpoint"
    elif obstacle := marking.obstacle(input, head.weight, head.bias):
        call.obstacle = obstacle
    else:
        return marking.mark(input, call)
    return None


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
    parts = list(head.modules()) if is_adapter or is_fsdp1(head) else [head]
    classes = class_count(head)
    linears = [part for part in parts if _is_plain_linear(part) and _width(part) == classes]
    if not linears:
        call.obstacle = f"its head has the type {type(head).__name__}, and is no plain nn.Linear"
    elif any(is_watched(module) for module in (head, *linears)):
        call.obstacle = "its head has a hook or a forward of its own, as device_map gives it"
    else:
        call.heads = linears
        around = [*_between(outer, head), *parts]
        call.in_zero3 = around if sharding.is_in_zero3(head) else []
        call.copies_weight = bool(call.in_zero3) or any(map(sharding.is_fsdp_module, around))


def is_fsdp1(module: nn.Module) -> bool:
    """Whether `module` is FSDP1's wrapper. FSDP2 has none."""
    return type(module).__name__ == "FullyShardedDataParallel"


def class_count(head: Any) -> int | None:
    """Returns the head's class count. In an adapter, the first linear layer is the adapted one."""
    linears = [] if head is None else [m for m in head.modules() if isinstance(m, nn.Linear)]
    return _width(linears[0] if linears else head)


def _width(layer: Any) -> int | None:
    """Returns a layer's output size. The weight's shape comes first, since `out_features` is stale
    once the weight is replaced. A packed or sharded weight has another shape, and is not used."""
    weight = getattr(layer, "weight", None)
    is_whole = isinstance(weight, Tensor) and weight.dim() == 2 and weight.shape[1] > 1
    if isinstance(layer, nn.Linear) and is_whole and layer.weight.is_floating_point():
        return layer.weight.shape[0]
    return getattr(layer, "out_features", None)


def is_watched(module: nn.Module) -> bool:
    """Whether something wraps or hooks the module. That may change its output, or free its weight
    after the call."""
    return "forward" in vars(module) or has_foreign_hooks(module)


def has_foreign_hooks(module: nn.Module) -> bool:
    return not all(
        hook is _mark_input
        or isinstance(hook, Fusion)
        or sharding.is_hook_of_fsdp(hook)
        or sharding.is_hook_of_deepspeed(hook)
        for hook in torch_private.hooks_of(module)
    )


def _is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    is_sharded = sharding.is_fsdp_module(module) and kind.__bases__[-1] is nn.Linear
    return kind is nn.Linear or is_sharded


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
    """Adds our pre-hook to the heads, which compiled code cannot. Returns those that lacked it."""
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
