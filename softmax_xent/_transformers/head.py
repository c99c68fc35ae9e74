"""Finds the linear layers of a model's head, and lets them defer their logits within a call."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from softmax_xent._linear.checks import gemm_dtype
from softmax_xent._runtime import torch_private
from softmax_xent._transformers import deferred, sharding
from softmax_xent._transformers.call import Call, running
from softmax_xent._transformers.source import may_defer


class _Head(nn.Linear):
    __module__ = "softmax_xent.hf"  # pickled models name it there

    def forward(self, input: Tensor) -> Tensor:
        call = running.calls[-1] if running.calls else None
        if call is None or not any(head is self for head in call.heads):
            return super().forward(input)
        layer = input, self.weight, self.bias
        if obstacle := _obstacle(call, *layer):
            call.obstacle = obstacle
            return super().forward(input)
        source = call.source_for(input)
        return deferred.stand_in_for(source, source.linear(layer, call.copies_weight))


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
    linears = [part for part in parts if _is_plain_linear(part) and part.out_features == classes]
    if not linears:
        call.obstacle = f"its head has the type {type(head).__name__}, and is no plain nn.Linear"
    elif any(is_watched(module) for module in (head, *linears)):
        call.obstacle = "its head has a hook or a forward of its own, as device_map gives it"
    else:
        call.heads = linears
        call.sharded = list(filter(sharding.is_sharded, (*_between(outer, head), *parts)))
        call.copies_weight = bool(call.sharded)


def class_count(head: Any) -> int | None:
    return getattr(head, "out_features", None)


def is_watched(module: nn.Module) -> bool:
    """Whatever wraps or hooks a head may change its output, or free its weight after the call."""
    return "forward" in vars(module) or has_foreign_hooks(module)


def has_foreign_hooks(module: nn.Module) -> bool:
    return not all(map(sharding.is_hook_of_fsdp, torch_private.hooks_of(module)))


def _is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    if kind is nn.Linear or issubclass(kind, _Head):
        return True
    return sharding.is_sharded(module) and kind.__bases__[-1] is nn.Linear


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


def convert_heads(call: Call) -> None:
    """Gives the call's heads a class that defers, which a compiler cannot do."""
    for head in call.heads:
        if isinstance(head, _Head):
            continue
        if torch.compiler.is_compiling():
            call.obstacle = "the compiler met its head before hf.patch or an eager call did"
        else:
            base: Any = type(head)
            head.__class__ = _Head if base is nn.Linear else _sharded_head(base)


@contextlib.contextmanager
def converted_heads(call: Call) -> Iterator[None]:
    plain = [head for head in call.heads if not isinstance(head, _Head)]
    convert_heads(call)
    try:
        yield
    finally:
        for head in plain:
            _restore(head)


@functools.cache
def _sharded_head(base: type) -> type:
    return type(base.__name__, (base, _Head), {"_softmax_xent_base": base})


def _restore(module: Any) -> None:
    if type(module) is _Head:
        vars(module).pop("defers", None)  # which the heads of release 0.3.0 have
        module.__class__ = nn.Linear  # type: ignore[assignment]
    elif isinstance(module, _Head):
        module.__class__ = vars(type(module)).get("_softmax_xent_base", type(module))


def restore_heads(model: nn.Module) -> None:
    for module in model.modules():
        _restore(module)
