"""Functions that a compiler runs as it traces, and leaves out of the graph."""

import warnings

import torch

from softmax_xent._runtime import torch_private


@torch_private.constant_when_compiled
def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@torch_private.constant_when_compiled
def is_exporting() -> bool:
    """In code that it traces, torch 2.11's compiler always claims to be exporting."""
    return torch.compiler.is_exporting()


@torch_private.constant_when_compiled
def must_be_one_graph() -> bool:
    return torch_private.is_graph_break_an_error()
