"""Supports heads whose weight FSDP or DeepSpeed's ZeRO-3 frees after their forward.

The fused loss gets a copy of such a weight. Both libraries also put a backward hook on each
module's output, to gather its weight again. We put that hook on the head's operands instead, since
every gradient of the logits passes through them.
"""

import functools
from typing import Any

from torch import nn

from softmax_xent._runtime import torch_private

_FSDP = "torch.distributed.fsdp"  # by name, since importing it takes most of a second


def is_fsdp_module(module: nn.Module) -> bool:
    return any(base.__module__.startswith(_FSDP) for base in type(module).__mro__)


def is_hook_of_fsdp(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_FSDP)


def is_hook_of_deepspeed(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.")


def is_in_zero3(module: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in module.parameters())


def may_free_weight(head: nn.Module) -> bool:
    return torch_private.is_managed_by_fsdp(head) or is_in_zero3(head)
