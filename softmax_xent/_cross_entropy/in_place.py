"""Decides when `inplace_backward` may overwrite the logits with their gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softmax_xent._runtime import memory, torch_private


def may_overwrite(input: Tensor, *others: Tensor | None) -> bool:
    """Whether autograd's version check would catch anything that still needs the logits."""
    producer = torch_private.producer_of(input)
    # Autograd does not check the version of what was saved through hooks.
    if producer is None or torch_private.saved_through_hooks(producer):
        return False
    return not memory.may_overlap_itself(input) and not _overlaps(input, others)


def output_for(input: Tensor, is_allowed: bool, upstreams: Sequence[Tensor | None]) -> Tensor:
    """Returns the buffer for the gradient. That is the logits themselves, if `may_overwrite`
    allowed it and no later backward pass can read them."""
    if not is_allowed or torch_private.is_graph_retained() or _overlaps(input, upstreams):
        return torch.empty_like(input)
    torch.autograd.graph.increment_version(input)
    return input.detach()


def _overlaps(input: Tensor, others: Sequence[Tensor | None]) -> bool:
    return any(memory.may_overlap(input, other) for other in others if other is not None)
